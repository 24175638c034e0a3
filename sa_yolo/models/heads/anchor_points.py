"""Helpers of both heads, which flatten a feature map to one row for each anchor point."""

from typing import cast

import torch
from torch import Tensor, nn


def apply_in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply an output layer, as (batch, points, channels). In half precision, scores tie and boxes shift by pixels."""
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.to(cast(Tensor, layer.weight).dtype)).permute(0, 2, 3, 1).flatten(1, 2)


def create_anchor_points(x: Tensor, stride: int) -> Tensor:
    """Return the x, y and stride of each anchor point of the feature map `x`."""
    rows, columns = ((torch.arange(size, device=x.device) + 0.5) * stride for size in x.shape[2:])
    centre_y, centre_x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([centre_x, centre_y, torch.full_like(centre_x, stride)], 2).flatten(0, 1)
