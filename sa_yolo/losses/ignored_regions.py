"""Ignored regions, in which a class contributes no loss, either as an object or as background.

They are stored among a batch's boxes, so that no shape depends on them. A label of 0 or more is an object's class,
-1 is padding, and -2, -3 and so on mark regions in which class 0, 1 and so on is ignored.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from sa_yolo.losses.terms import Targets

PADDING_LABEL = -1
# A box narrower than this could contain no anchor point, so it is expanded to this size for the search.
MIN_SEARCH_SIDE = 16.0


def encode_region_labels[Labels: (np.ndarray, Tensor)](class_indices: Labels) -> Labels:
    """Return the labels that mark ignored regions of `class_indices`."""
    return PADDING_LABEL - 1 - class_indices


def mask_points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """Return a (..., boxes, points) mask, from `points` (..., points, 2) and `boxes` (..., boxes, 4)."""
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    half_sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(MIN_SEARCH_SIDE) / 2
    is_inside_x = (points[..., None, :, 0] - centres[..., 0, None]).abs() < half_sizes[..., 0, None]
    is_inside_y = (points[..., None, :, 1] - centres[..., 1, None]).abs() < half_sizes[..., 1, None]
    return is_inside_x & is_inside_y


def mask_ignored_classes(inside: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return a (..., points, classes) mask, from the result of `mask_points_in_boxes` and `labels` (..., boxes)."""
    is_region_of = labels[..., None] == encode_region_labels(torch.arange(class_count, device=labels.device))
    covering_regions = is_region_of.float().mT @ inside.float()
    return covering_regions.mT > 0


def _mask_ignored_anchors(anchors: Tensor, boxes: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return an (anchors, classes) mask of one image's `anchors` (anchors, 4) whose centre is in an ignored region.

    It reads `labels` on the host, so a CUDA graph cannot hold it.
    """
    centres = (anchors[:, :2] + anchors[:, 2:]) / 2
    is_region = labels < PADDING_LABEL
    return mask_ignored_classes(mask_points_in_boxes(centres, boxes[is_region]), labels[is_region], class_count)


def mask_unknown_objectness(anchors: Tensor, boxes: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return an (anchors,) mask of one image's anchors that a class-agnostic RPN must not learn as background.

    A class that is ignored in most of the image counts only where all classes are. Otherwise merged datasets, in which
    every image may have an unlabelled class, would have no negative samples.
    """
    # torchvision centres its anchors on the corners of pixels, so the first row and column lie on the image's edge.
    ignored = _mask_ignored_anchors(anchors + 0.5, boxes, labels, class_count)
    is_local = ignored.float().mean(0) <= 0.5
    return (ignored & is_local).any(1) | ignored.all(1)


def merge_into_background(
    logits: Iterable[Tensor], candidates: Iterable[Tensor], is_background: Iterable[Tensor], targets: Targets
) -> list[Tensor]:
    """For softmax heads: add an ignored class's probability to the background's, so that neither is penalized.

    Args:
        logits: For each image (candidates, 1 + classes), with the background first, as torchvision has it.
        candidates: For each image (candidates, 4), the anchors or proposals. One is in a region if its centre is.
        is_background: For each image, which candidates matched no object. An object inside a region keeps its loss.
        targets: The batch's objects and regions.
    """
    return list(map(_merge_image_logits, logits, candidates, is_background, targets.boxes, targets.labels))


def _merge_image_logits(
    logits: Tensor, candidates: Tensor, is_background: Tensor, boxes: Tensor, labels: Tensor
) -> Tensor:
    if not (labels < PADDING_LABEL).any():
        return logits
    ignored = _mask_ignored_anchors(candidates, boxes, labels, logits.shape[1] - 1) & is_background[:, None]
    background = logits[:, :1]
    foreground = logits[:, 1:]
    merged = torch.cat([background, foreground.masked_fill(~ignored, -torch.inf)], 1).logsumexp(1, keepdim=True)
    return torch.cat([merged, foreground.masked_fill(ignored, -torch.inf)], 1)
