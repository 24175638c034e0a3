"""Anchor-based label assignment: YOLOv5's shape matching, and YOLOv7's SimOTA among those candidates."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.losses.iou import compute_box_iou
from sa_yolo.losses.outputs import AnchorOutput

MAX_ANCHOR_RATIO = 4.0
_TOP_OVERLAP_COUNT = 10
_OVERLAP_COST = 3.0


class AnchorMatches(NamedTuple):
    """Parallel lists, with an entry for each pair of a box and an anchor. Padding entries hold valid indices."""

    images: Tensor
    boxes: Tensor  # the box's index in its image
    predictions: Tensor  # the anchor's index in the output
    is_match: Tensor  # False for padding, which gives the lists a length that does not depend on any value

    def drop_padding(self) -> "AnchorMatches":
        """Return only the real pairs. This reads values on the host."""
        return AnchorMatches(*(field[self.is_match] for field in self))


def compute_anchor_fit(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return (boxes, anchors): the smaller of the width and height ratios, from 0 to 1 for identical sizes."""
    ratios = sizes[:, None] / anchors
    return torch.minimum(ratios, 1 / ratios).amin(2)


@torch.no_grad()
def match_by_shape(output: AnchorOutput, boxes: Tensor, labels: Tensor) -> AnchorMatches:
    """Match each anchor within a factor of 4 on both sides, in the centre's grid cell and its 2 nearest neighbours."""
    starts, ends = boxes.flatten(0, 1).split(2, 1)
    is_object = labels.flatten() >= 0
    # The rows (0, 0), (1, 0) and (0, 1): the cell itself, and its neighbours along x and y.
    axes = torch.eye(3, dtype=boxes.dtype, device=boxes.device)[:, 1:]
    predictions = []
    is_match = []
    level_start = 0
    for (rows, columns, stride), anchors in zip(output.levels, output.anchors, strict=True):
        # These tensors are (boxes, cells) and then (boxes, cells, anchors).
        centres = (starts + ends)[:, None] / 2 / stride
        centre_cells = _clamp_cells(centres.floor(), rows, columns)
        nearer_side = (centres - centre_cells - 0.5).sign()  # 0 for a centre exactly in the middle of its cell
        cells = centre_cells + nearer_side * axes
        clamped_cells = _clamp_cells(cells, rows, columns)
        exists = ((cells == clamped_cells) & (nearer_side.abs() >= axes)).all(2) & is_object[:, None]
        fits = compute_anchor_fit(ends - starts, anchors) > 1 / MAX_ANCHOR_RATIO
        is_match.append(exists[:, :, None] & fits[:, None])
        column, row = clamped_cells.long().unbind(2)
        first_anchors = level_start + (row * columns + column) * len(anchors)
        predictions.append(first_anchors[:, :, None] + torch.arange(len(anchors), device=boxes.device))
        level_start += rows * columns * len(anchors)
    prediction_indices = torch.cat(predictions, 1).flatten(1)
    box_indices = (
        torch.arange(len(prediction_indices), device=boxes.device)[:, None].expand_as(prediction_indices).flatten()
    )
    box_count = labels.shape[1]
    return AnchorMatches(
        box_indices // box_count,
        box_indices % box_count,
        prediction_indices.flatten(),
        torch.cat(is_match, 1).flatten(),
    )


def _clamp_cells(cells: Tensor, rows: int, columns: int) -> Tensor:
    return torch.stack([cells[..., 0].clamp(0, columns - 1), cells[..., 1].clamp(0, rows - 1)], -1)


@torch.no_grad()
def match_by_cost(output: AnchorOutput, boxes: Tensor, labels: Tensor) -> AnchorMatches:
    """SimOTA: each box keeps its k lowest-cost candidates, where k is the sum of its ten highest overlaps."""
    shape_matches = match_by_shape(output, boxes, labels).drop_padding()
    parts = [AnchorMatches(*(field[:0] for field in shape_matches))]  # a batch may have no box
    for image in shape_matches.images.unique().tolist():
        candidates = shape_matches.predictions[shape_matches.images == image].unique()
        object_indices = (labels[image] >= 0).nonzero()[:, 0]

        # These tensors are (boxes, candidates).
        overlaps = compute_box_iou(boxes[image, object_indices, None], output.boxes[image, candidates])
        probabilities = output.logits[image, candidates, 4:].sigmoid()
        logits = (probabilities[:, :1] * probabilities[:, 1:]).sqrt().logit(1e-6)
        class_costs = functional.softplus(logits).sum(1) - logits.T[labels[image, object_indices]]
        costs = class_costs - _OVERLAP_COST * (overlaps + 1e-8).log()

        best_overlaps = overlaps.topk(min(_TOP_OVERLAP_COUNT, len(candidates)), 1).values
        counts = best_overlaps.sum(1, keepdim=True).floor().clamp(min=1)
        ranks = costs.argsort(dim=1, stable=True).argsort(1)
        is_selected = ranks < counts

        # A candidate that several boxes selected is assigned to the one with the lowest cost.
        box_indices = torch.where(is_selected.sum(0) > 1, costs.argmin(0), is_selected.int().argmax(0))
        is_assigned = is_selected.any(0)
        parts.append(
            AnchorMatches(
                torch.full_like(box_indices, image), object_indices[box_indices], candidates, is_assigned
            ).drop_padding()
        )
    return AnchorMatches(*(torch.cat(field) for field in zip(*parts, strict=True)))
