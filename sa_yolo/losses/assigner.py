"""Task-aligned label assignment (TOOD, Feng et al., 2021): each box's anchor points and their class targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from sa_yolo.losses.ignored_regions import mask_ignored_classes, mask_points_in_boxes
from sa_yolo.losses.iou import complete_iou_loss
from sa_yolo.losses.outputs import AnchorFreeOutput

POINTS_PER_BOX = 10
# An anchor point's alignment with a box is score ** SCORE_POWER * overlap ** OVERLAP_POWER.
SCORE_POWER = 0.5
OVERLAP_POWER = 6
# Crowded batches are matched a few images at a time, to bound the memory of the box-by-point tensors.
_MAX_PAIRS = 1 << 23


class LabelAssignment(NamedTuple):
    """Each box's top-k anchor points, and the class scores that contribute no loss."""

    point_indices: Tensor  # (batch, boxes, POINTS_PER_BOX) indices
    weights: Tensor  # the same shape: the class target, or 0 where the point is not assigned to this box
    ignored: Tensor  # (batch, points, classes) bool


@torch.no_grad()
def assign_labels(output: AnchorFreeOutput, boxes: Tensor, labels: Tensor, min_overlap: float = 0.0) -> LabelAssignment:
    """Assign to each object the anchor points whose predictions align best with it. No shape is data-dependent.

    Args:
        output: The model's predictions.
        boxes: (batch, boxes, 4).
        labels: (batch, boxes), negative for padding and for ignored regions, which get no anchor points.
        min_overlap: Overlaps are rescaled to [min_overlap, 1], so that a poorly localized box gets targets too.
    """
    chunk_size = max(1, _MAX_PAIRS // (boxes.shape[1] * len(output.centres)))
    parts = []
    for start in range(0, len(boxes), chunk_size):
        images = slice(start, start + chunk_size)
        part = output._replace(boxes=output.boxes[images], class_logits=output.class_logits[images])
        parts.append(_assign_chunk(part, boxes[images], labels[images], min_overlap))
    return LabelAssignment(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _assign_chunk(output: AnchorFreeOutput, boxes: Tensor, labels: Tensor, min_overlap: float) -> LabelAssignment:
    # These tensors are (batch, boxes, points).
    inside = mask_points_in_boxes(output.centres, boxes)
    is_candidate = inside & (labels >= 0)[..., None]
    predicted = output.boxes.mT.contiguous().mT  # each coordinate is contiguous, which is faster
    overlap = (1 - complete_iou_loss(predicted[:, None], boxes[:, :, None])).relu_()
    overlap.mul_(1 - min_overlap).add_(min_overlap)
    images = torch.arange(len(labels), device=labels.device)[:, None]
    scores = output.class_logits.sigmoid().pow(SCORE_POWER).mT[images, labels.clamp(min=0)]
    alignment = torch.where(is_candidate, scores * overlap.square().pow(OVERLAP_POWER // 2), -1.0)

    alignment, point_indices = alignment.topk(min(POINTS_PER_BOX, len(output.centres)), 2)
    overlap = overlap.gather(2, point_indices)
    is_selected = alignment >= 0

    # An anchor point that several boxes selected is assigned to the one with the highest overlap.
    selected_overlaps = torch.full_like(scores, -1.0).scatter_(
        2, point_indices, torch.where(is_selected, overlap, -1.0)
    )
    box_indices = selected_overlaps.max(1).indices.gather(1, point_indices.flatten(1)).view_as(point_indices)
    is_selected &= box_indices == torch.arange(labels.shape[1], device=labels.device)[:, None]
    alignment = torch.where(is_selected, alignment, 0.0)
    overlap = torch.where(is_selected, overlap, 0.0)

    # Normalize the targets, so that a box's highest target equals its highest overlap.
    epsilon = 1e-30 if min_overlap else 1e-9  # the published 1e-9 would dominate a small box's initial alignments
    weights = alignment * overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + epsilon)

    # An object inside an ignored region of its class keeps its loss at its assigned anchor points.
    class_count = output.class_logits.shape[2]
    ignored = mask_ignored_classes(inside, labels, class_count)
    score_indices = point_indices * class_count + labels.clamp(min=0)[..., None]
    assignment_counts = overlap.new_zeros(len(labels), ignored[0].numel())
    assignment_counts.scatter_add_(1, score_indices.flatten(1), is_selected.flatten(1).to(assignment_counts.dtype))
    return LabelAssignment(point_indices, weights, ignored & (assignment_counts.view_as(ignored) == 0))
