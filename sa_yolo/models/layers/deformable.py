"""DAM and EDAM, from the insulator paper: a modulated deformable 3x3 convolution."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.models.layers.blocks import build_batch_norm
from sa_yolo.models.layers.sampling import TAP_COUNT, deformable_convolution


def compute_edam_gate(x: Tensor, phi: float) -> Tensor:
    """Equation 3: zero up to x = 0, and then rising to 1."""
    return ((torch.tanh(x - phi) + math.tanh(phi)) / (1 + math.tanh(phi))).relu()


class DeformableAttention(nn.Module):
    """Equation 4. A `phi` of None gives DAM, whose gate is a sigmoid."""

    def __init__(self, channels: int, phi: float | None, nearest: bool) -> None:
        super().__init__()
        self.phi = phi
        self.nearest = nearest
        self.control = nn.Conv2d(
            channels, 3 * TAP_COUNT, 3, padding=1
        )  # for each tap dy and dx, and then each tap's gate
        assert self.control.bias is not None
        # It starts as a plain convolution, with its gates where they are steepest: a closed gate has no gradient.
        nn.init.zeros_(self.control.weight)
        nn.init.zeros_(self.control.bias)
        nn.init.constant_(self.control.bias[2 * TAP_COUNT :], phi or 0.0)
        self.conv = nn.Conv2d(channels, channels, 3, bias=False)  # only holds the weights
        self.norm = build_batch_norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        control = self.control(x)
        full_precision = control.to(torch.promote_types(control.dtype, torch.float32))
        offsets, logits = full_precision.split([2 * TAP_COUNT, TAP_COUNT], 1)
        gates = logits.sigmoid() if self.phi is None else compute_edam_gate(logits, self.phi)
        weight = self.conv.weight.to(control.dtype)
        sampled = deformable_convolution(x.to(control.dtype), weight, offsets, gates, self.nearest)
        return functional.silu(self.norm(sampled))
