"""Box losses. Each takes two broadcastable tensors of xyxy boxes, and returns one value for each pair.

Example:
    >>> predicted = torch.tensor([[0.0, 0, 10, 10], [5, 0, 15, 10]])
    >>> complete_iou_loss(predicted, torch.tensor([0.0, 0, 10, 10])).round(decimals=2)
    tensor([0.0000, 0.7400])
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sa_yolo.losses.terms import Progress

_EPSILON = 1e-7
# WIoU v3's alpha and delta
_WISE_BASE = 1.9
_WISE_SHIFT = 3.0


class _AxisExtents:
    """Two boxes' extents along x or y."""

    def __init__(self, first: Tensor, second: Tensor, axis: int) -> None:
        self.starts = (first[..., axis], second[..., axis])
        self.ends = (first[..., axis + 2], second[..., axis + 2])
        self.first_length = self.ends[0] - self.starts[0]
        self.second_length = self.ends[1] - self.starts[1]
        self.overlap = (torch.minimum(*self.ends) - torch.maximum(*self.starts)).relu()

    @property
    def enclosing_length(self) -> Tensor:
        """The length of the smallest enclosing box."""
        return torch.maximum(*self.ends) - torch.minimum(*self.starts) + _EPSILON

    @property
    def centre_offset(self) -> Tensor:
        """The signed distance between the centres."""
        return (self.starts[0] + self.ends[0] - (self.starts[1] + self.ends[1])) / 2


class _BoxPair:
    """The geometry that the losses share. With `scale`, each box is first scaled about its centre."""

    def __init__(self, first: Tensor, second: Tensor, scale: float | Tensor | None = None) -> None:
        first = _scale_boxes(first, scale)
        second = _scale_boxes(second, scale)
        self.x = _AxisExtents(first, second, 0)
        self.y = _AxisExtents(first, second, 1)
        intersection = self.x.overlap * self.y.overlap
        both_areas = self.x.first_length * self.y.first_length + self.x.second_length * self.y.second_length
        self.union = (both_areas - intersection).clamp(min=1e-12)
        self.iou = intersection / self.union

    def compute_distance_penalty(self, detach_diagonal: bool = False) -> Tensor:
        """Return the squared distance between the centres, divided by the enclosing box's squared diagonal."""
        diagonal = self.x.enclosing_length.square() + self.y.enclosing_length.square()
        if detach_diagonal:
            diagonal = diagonal.detach()
        return (self.x.centre_offset.square() + self.y.centre_offset.square()) / (diagonal + _EPSILON)

    def compute_ciou_loss(self) -> Tensor:
        first_angle = torch.atan(self.x.first_length / (self.y.first_length + _EPSILON))
        second_angle = torch.atan(self.x.second_length / (self.y.second_length + _EPSILON))
        aspect_gap = 4 / math.pi**2 * (first_angle - second_angle).square()
        aspect_weight = (aspect_gap / (1 - self.iou + aspect_gap + _EPSILON)).detach()
        return 1 - self.iou + self.compute_distance_penalty() + aspect_weight * aspect_gap


def _scale_boxes(boxes: Tensor, scale: float | Tensor | None) -> Tensor:
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))  # the area of a 300 px box overflows float16
    if scale is None:
        return boxes
    margin = (boxes[..., 2:] - boxes[..., :2]) * ((scale - 1) / 2)
    return boxes + torch.cat([-margin, margin], -1)


def compute_box_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the intersection over union of each pair."""
    return _BoxPair(first_xyxy, second_xyxy).iou


def unified_iou_scale(progress: Progress) -> Progress:
    """Equation 12 of the SA-YOLOv11s paper: from 1.5 at the first iteration to 0.5 at the last."""
    if isinstance(progress, Tensor):
        return 1 + 0.5 * torch.cos(math.pi * progress)
    if not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, got {progress}")
    return 1 + 0.5 * math.cos(math.pi * progress)


def unified_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor, progress: Progress) -> Tensor:
    """U-IoU (equations 9-12): one minus the IoU of both boxes, each scaled about its own centre.

    Args:
        pred_xyxy: (..., 4) predicted boxes.
        target_xyxy: (..., 4) ground-truth boxes.
        progress: The completed fraction of training, from 0 to 1. Boxes are enlarged early, and shrunk late.

    Example:
        >>> predicted, true = torch.tensor([0.0, 0, 10, 10]), torch.tensor([5.0, 0, 15, 10])
        >>> [round(unified_iou_loss(predicted, true, progress).item(), 2) for progress in (0, 0.5, 1)]
        [0.5, 0.67, 1.0]
    """
    return 1 - _BoxPair(pred_xyxy, target_xyxy, unified_iou_scale(progress)).iou


def unified_complete_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor, progress: Progress) -> Tensor:
    """U-IoU's scaling with CIoU. An anchor's box may miss its target, where plain IoU has no gradient."""
    return _BoxPair(pred_xyxy, target_xyxy, unified_iou_scale(progress)).compute_ciou_loss()


def generalized_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """GIoU: adds the fraction of the enclosing box that neither box covers."""
    pair = _BoxPair(pred_xyxy, target_xyxy)
    return 2 - pair.iou - pair.union / (pair.x.enclosing_length * pair.y.enclosing_length + _EPSILON)


def distance_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """DIoU: adds the distance between the centres."""
    pair = _BoxPair(pred_xyxy, target_xyxy)
    return 1 - pair.iou + pair.compute_distance_penalty()


def complete_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """CIoU: DIoU plus the difference in aspect ratio."""
    return _BoxPair(pred_xyxy, target_xyxy).compute_ciou_loss()


def efficient_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """EIoU: DIoU plus the differences in width and in height."""
    pair = _BoxPair(pred_xyxy, target_xyxy)
    width_cost = ((pair.x.first_length - pair.x.second_length) / pair.x.enclosing_length).square()
    height_cost = ((pair.y.first_length - pair.y.second_length) / pair.y.enclosing_length).square()
    return 1 - pair.iou + pair.compute_distance_penalty() + width_cost + height_cost


def scylla_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """SIoU: adds a distance cost that depends on the direction between the centres, and a shape cost."""
    pair = _BoxPair(pred_xyxy, target_xyxy)
    # The sine of twice the angle between the line through the centres and an axis
    angle_cost = (
        2
        * (pair.x.centre_offset * pair.y.centre_offset).abs()
        / (pair.x.centre_offset.square() + pair.y.centre_offset.square() + _EPSILON)
    )
    loss = 1 - pair.iou
    for axis in (pair.x, pair.y):
        difference = (axis.first_length - axis.second_length).abs()
        relative_difference = difference / (torch.maximum(axis.first_length, axis.second_length) + _EPSILON)
        distance_cost = 1 - torch.exp((angle_cost - 2) * (axis.centre_offset / axis.enclosing_length).square())
        shape_cost = (1 - torch.exp(-relative_difference)) ** 4
        loss = loss + (distance_cost + shape_cost) / 2
    return loss


def wise_iou_loss(pred_xyxy: Tensor, target_xyxy: Tensor, counted: Tensor | None = None) -> Tensor:
    """WIoU v3: weights each pair by its outlier degree, relative to the mean of the pairs in the mask `counted`."""
    pair = _BoxPair(pred_xyxy, target_xyxy)
    iou_loss = (1 - pair.iou).detach()
    if counted is None:
        counted = torch.ones_like(iou_loss)
    outlier_degree = (iou_loss * counted.sum() / ((iou_loss * counted).sum() + _EPSILON)).clamp(max=100)
    focusing_weight = outlier_degree / (_WISE_SHIFT * _WISE_BASE ** (outlier_degree - _WISE_SHIFT))
    return focusing_weight * pair.compute_distance_penalty(detach_diagonal=True).exp() * (1 - pair.iou)


def _call_with_boxes(function: Callable[..., Tensor], predicted: Tensor, target: Tensor, *_: object) -> Tensor:
    return function(predicted, target)


def _call_with_progress(
    function: Callable[..., Tensor], predicted: Tensor, target: Tensor, progress: Progress, _: Tensor | None
) -> Tensor:
    return function(predicted, target, progress)


def _call_with_mask(
    function: Callable[..., Tensor], predicted: Tensor, target: Tensor, _: Progress, is_matched: Tensor | None
) -> Tensor:
    return function(predicted, target, is_matched)


# Each takes predicted boxes, target boxes, the training progress, and a mask of the matched pairs (None: all).
BoxLoss = Callable[[Tensor, Tensor, Progress, Tensor | None], Tensor]
# A model holds one of these and must be picklable, so they are not lambdas.
BOX_LOSSES: dict[str, BoxLoss] = {
    "giou": partial(_call_with_boxes, generalized_iou_loss),
    "diou": partial(_call_with_boxes, distance_iou_loss),
    "ciou": partial(_call_with_boxes, complete_iou_loss),
    "eiou": partial(_call_with_boxes, efficient_iou_loss),
    "siou": partial(_call_with_boxes, scylla_iou_loss),
    "wiou": partial(_call_with_mask, wise_iou_loss),
    "uiou": partial(_call_with_progress, unified_iou_loss),
    "uciou": partial(_call_with_progress, unified_complete_iou_loss),
}
