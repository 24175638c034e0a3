"""Batch norm with SiLU in PyTorch operators."""

from torch import Tensor
from torch.nn import functional as F


def batch_norm_silu_reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize `x` with its batch statistics and apply SiLU. Differentiable to any order; updates no buffer."""
    return F.silu(F.batch_norm(x, None, None, weight, bias, training=True, eps=eps))
