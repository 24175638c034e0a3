"""`batch_norm_silu`: selects the kernels or PyTorch, and connects the kernels to autograd."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sa_yolo_kernels import backends
from sa_yolo_kernels.batch_norm_act.plan import MAX_ROW_COUNT
from sa_yolo_kernels.batch_norm_act.reference import batch_norm_silu_reference
from sa_yolo_kernels.layout import get_memory_format
from sa_yolo_kernels.tracing import has_storage


def batch_norm_silu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Compute `F.silu(norm(x))`, including the update of `norm`'s running statistics and `num_batches_tracked`.

    The Triton kernels run in training mode, on a CUDA device or in Triton's interpreter. Every case that they do not
    cover runs in PyTorch; docs/architecture.md lists these cases.

    Args:
        x: A tensor of shape (N, C, H, W).
        norm: The batch norm layer.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> batch_norm_silu(torch.randn(2, 16, 8, 8), nn.BatchNorm2d(16)).shape
        torch.Size([2, 16, 8, 8])
    """
    if not (_is_supported_input(x) and _is_supported_norm(norm, x)):
        return F.silu(norm(x))
    memory_format = get_memory_format(x)
    if x.data_ptr() % 16 or not x.is_contiguous(memory_format=memory_format):
        x = x.clone(memory_format=memory_format)
    return _BatchNormSiLU.apply(x, norm.weight, norm.bias, norm)


def _is_supported_input(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if not has_storage(x) or x.dim() != 4 or not x.shape[1] < x.numel() <= x.shape[1] * MAX_ROW_COUNT:
        return False
    return backends.find_unmet_requirement(x.device, x.dtype) is None


def _is_supported_norm(norm: nn.BatchNorm2d, x: Tensor) -> bool:
    """The kernels bypass `norm.__call__` and receive raw pointers, so this check replaces PyTorch's validation."""
    if type(norm) is not nn.BatchNorm2d or not norm.training or not norm.track_running_stats or norm.momentum is None:
        return False
    if norm._forward_hooks or norm._forward_pre_hooks or norm._backward_hooks or norm._backward_pre_hooks:
        return False
    device, shape = x.device, (x.shape[1],)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        if tensor is None or tensor.dtype != torch.float32 or tensor.device != device:
            return False
        if tensor.shape != shape or not tensor.is_contiguous():
            return False
    batch_count = norm.num_batches_tracked
    return batch_count is not None and batch_count.dtype == torch.int64 and batch_count.device == device


@cache
def _import_launcher() -> ModuleType:
    """Defers the import of Triton to the first launch."""
    return import_module("sa_yolo_kernels.batch_norm_act.launch")


class _BatchNormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        output, statistics = _import_launcher().run_forward(x, weight, bias, norm)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.eps = norm.eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        if not torch.is_grad_enabled():  # it is enabled only under create_graph=True
            return *_import_launcher().run_backward(grad, x, weight, bias, statistics), None
        inputs = [tensor for tensor in (x, weight, bias) if tensor.requires_grad]
        output = batch_norm_silu_reference(x, weight, bias, ctx.eps)
        gradients = iter(torch.autograd.grad(output, inputs, grad, create_graph=True))
        return tuple(next(gradients) if is_required else None for is_required in ctx.needs_input_grad)
