"""The training losses. The exported box losses also work standalone, on any xyxy tensors."""

from sa_yolo.losses.iou import (
    complete_iou_loss,
    distance_iou_loss,
    efficient_iou_loss,
    generalized_iou_loss,
    scylla_iou_loss,
    unified_complete_iou_loss,
    unified_iou_loss,
    unified_iou_scale,
    wise_iou_loss,
)

__all__ = [
    "complete_iou_loss",
    "distance_iou_loss",
    "efficient_iou_loss",
    "generalized_iou_loss",
    "scylla_iou_loss",
    "unified_complete_iou_loss",
    "unified_iou_loss",
    "unified_iou_scale",
    "wise_iou_loss",
]
