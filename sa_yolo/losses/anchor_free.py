"""The loss of the anchor-free head."""

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.config.settings import LossGains
from sa_yolo.losses.assigner import assign_labels
from sa_yolo.losses.iou import BoxLoss
from sa_yolo.losses.masks import compute_mask_losses
from sa_yolo.losses.outputs import AnchorFreeOutput
from sa_yolo.losses.terms import LossTerms, Targets, apply_loss_weights

SMALL_BOX_MIN_OVERLAP = 0.2  # see `assign_labels`
_PUBLISHED_WEIGHTS = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "mask": 3.0}
_SMALL_BOX_WEIGHTS = _PUBLISHED_WEIGHTS | {"cls": 1.0}


def compute_anchor_free_loss(
    output: AnchorFreeOutput,
    ground_truth: Targets,
    box_loss: BoxLoss,
    loss_weights: LossGains,
    is_small_box_mode: bool = False,
) -> LossTerms:
    """Return the weighted terms `box`, `cls` and `dfl`, each divided by the sum of the batch's class targets.

    With a mask head and mask targets, there is also the term `mask`.

    Nothing here is read on the host, and no shape depends on a value, so it can be part of a CUDA graph.

    Args:
        output: The model's predictions.
        ground_truth: The batch's objects and ignored regions.
        box_loss: A result of `resolve_box_loss`.
        loss_weights: The user's weights for the terms.
        is_small_box_mode: Gives small boxes targets from the first step on, and doubles the class term.
    """
    boxes, labels, progress, masks = ground_truth
    point_indices, weights, ignored = assign_labels(
        output, boxes, labels, SMALL_BOX_MIN_OVERLAP if is_small_box_mode else 0.0
    )
    target_sum = weights.sum().clamp(min=1)

    targets = boxes[:, :, None]
    box_losses = box_loss(_gather_points(output.boxes, point_indices), targets, progress, weights > 0)
    centres = output.centres[point_indices]
    distances = torch.cat([centres - targets[..., :2], targets[..., 2:] - centres], 3) / output.strides[point_indices]
    side_losses = distribution_focal_loss(_gather_points(output.side_logits, point_indices), distances).mean(3)

    # Cross-entropy against target t is softplus(z) - t z, and t is zero outside the assigned anchor points.
    class_indices = labels.clamp(min=0)[..., None, None].expand(*point_indices.shape, 1)
    assigned_logits = _gather_points(output.class_logits, point_indices).gather(3, class_indices).squeeze(3)
    background_losses = functional.softplus(output.class_logits).masked_fill_(ignored, 0)
    class_sum = background_losses.sum() - (weights * assigned_logits).sum()

    sums = {"box": (weights * box_losses).sum(), "cls": class_sum, "dfl": (weights * side_losses).sum()}
    if masks is not None and output.prototypes is not None and output.coefficients is not None:
        coefficients = _gather_points(output.coefficients, point_indices)
        sums["mask"] = (weights * compute_mask_losses(output.prototypes, coefficients, boxes, masks)).sum()
    default_weights = _SMALL_BOX_WEIGHTS if is_small_box_mode else _PUBLISHED_WEIGHTS
    return {name: term / target_sum for name, term in apply_loss_weights(loss_weights, sums, default_weights).items()}


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy on the two bins adjacent to each distance, with linear interpolation weights."""
    bin_count = logits.shape[-1]
    gaps = distances.clamp(0, bin_count - 1.01)[..., None] - torch.arange(bin_count, device=logits.device)
    bin_weights = (1 - gaps.abs()).relu()
    return -(logits.log_softmax(-1) * bin_weights).sum(-1)


def _gather_points(values: Tensor, point_indices: Tensor) -> Tensor:
    """Gather from (batch, all points, ...) to (batch, boxes, points per box, ...)."""
    rows = values.flatten(2)
    # gather, because the gradient of advanced indexing is summed in no fixed order on a CPU
    gathered = rows.gather(1, point_indices.flatten(1)[..., None].expand(-1, -1, rows.shape[2]))
    return gathered.view(*point_indices.shape, *values.shape[2:])
