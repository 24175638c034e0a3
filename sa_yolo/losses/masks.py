"""The mask loss, on a fixed grid of points over each instance, so that no shape depends on an instance's size."""

import torch
from torch import Tensor
from torch.nn import functional

GRID_SIDE = 32
# The grid extends past the box by this fraction of its side, because a predicted box crops the mask only roughly.
GRID_MARGIN = 0.1
IGNORED_POINT = -1  # a point outside the image, or of an instance without a polygon
_PROTOTYPE_STRIDE = 4


def compute_mask_losses(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
    """Return cross-entropy plus Dice loss, as (batch, boxes, points per box). It is 0 for a box without a polygon.

    Args:
        prototypes: (batch, height, width, prototypes).
        coefficients: (batch, boxes, points per box, prototypes), of each box's assigned anchor points.
        boxes: (batch, boxes, 4) ground truth.
        targets: (batch, boxes, GRID_SIDE ** 2) in row-major order: 1 inside, 0 outside, or `IGNORED_POINT`.
    """
    logits = coefficients @ _sample_prototypes(prototypes, boxes).mT
    is_valid = (targets != IGNORED_POINT)[:, :, None]
    is_inside = (targets > 0)[:, :, None]
    cross_entropy = ((functional.softplus(logits) - logits * is_inside) * is_valid).sum(3) / is_valid.sum(3).clamp(
        min=1
    )
    probabilities = logits.sigmoid() * is_valid
    dice = (2 * (probabilities * is_inside).sum(3) + 1) / (probabilities.sum(3) + is_inside.sum(3) + 1)
    return cross_entropy + 1 - dice


def _sample_prototypes(prototypes: Tensor, boxes: Tensor) -> Tensor:
    """Interpolate bilinearly at each box's grid, as (batch, boxes, grid points, prototypes).

    It uses two matrix products, because the gradient of `grid_sample` is not deterministic on a GPU.
    """
    _, height, width, _ = prototypes.shape
    row_weights = _compute_interpolation_weights(boxes[..., 1], boxes[..., 3], height)
    column_weights = _compute_interpolation_weights(boxes[..., 0], boxes[..., 2], width)
    rows = torch.einsum("bnyh,bhwk->bnywk", row_weights, prototypes)
    return torch.einsum("bnxw,bnywk->bnyxk", column_weights, rows).flatten(2, 3)


def _compute_interpolation_weights(starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """Return (batch, boxes, GRID_SIDE, size) for one axis."""
    fractions = (torch.arange(GRID_SIDE, device=starts.device) + 0.5) * (
        (1 + 2 * GRID_MARGIN) / GRID_SIDE
    ) - GRID_MARGIN
    positions = (starts[..., None] + (ends - starts)[..., None] * fractions) / _PROTOTYPE_STRIDE - 0.5
    distances = positions.clamp(0, size - 1)[..., None] - torch.arange(size, device=starts.device)
    return (1 - distances.abs()).relu()
