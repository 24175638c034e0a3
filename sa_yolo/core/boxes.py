"""Box operations in NumPy, so that they run without torch. Boxes are (n, 4) arrays of xyxy pixels."""

import numpy as np

from sa_yolo.core.instances import Instances

MAX_DETECTIONS = 300
NMS_IOU = 0.7  # high, because a second candidate box for an object raises mAP
DUPLICATE_IOU = 0.5  # lower, because a user should see each object once
_NMS_BLOCK_SIZE = 512
_MAX_DENSE_BOX_COUNT = 64  # up to this, comparing all pairs is faster than a sweep


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union (IoU) of corresponding boxes. The leading dimensions broadcast."""
    intersection = _compute_intersection(first, second)
    return intersection / np.maximum(compute_areas(first) + compute_areas(second) - intersection, 1e-12)


def compute_pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) IoU matrix of boxes `first` (n, 4) and `second` (m, 4)."""
    return compute_paired_iou(first[:, None], second)


def compute_pairwise_ioa(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over area (IoA): the fraction of each of n boxes inside each of m regions."""
    return _compute_intersection(boxes[:, None], regions) / np.maximum(compute_areas(boxes)[:, None], 1e-12)


def _compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    width = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.minimum(np.maximum(boxes, 0), np.array([width, height, width, height], boxes.dtype))


def apply_nms[InstancesT: Instances](
    detections: InstancesT, iou_threshold: float = NMS_IOU, max_count: int = MAX_DETECTIONS
) -> InstancesT:
    """Apply greedy per-class non-maximum suppression (NMS), and return at most `max_count` detections."""
    return detections.select(
        select_nms_indices(detections.boxes, detections.labels, detections.scores, iou_threshold, max_count)
    )


def get_corners(box: np.ndarray) -> np.ndarray:
    """Return the (4, 2) float32 corners of an xyxy box, clockwise from the top left."""
    left, top, right, bottom = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)


def select_nms_indices(
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float = NMS_IOU,
    max_count: int = MAX_DETECTIONS,
) -> np.ndarray:
    """Return the indices that NMS keeps, by descending score. It works in blocks, and stops at `max_count`."""
    order = np.argsort(-scores, kind="stable")
    if len(order) < 2:
        return order[:max_count]

    kept = order[:0]
    for start in range(0, len(order), _NMS_BLOCK_SIZE):
        indices = np.concatenate([kept, order[start : start + _NMS_BLOCK_SIZE]])
        suppressors, suppressed = find_overlapping_pairs(boxes[indices], labels[indices], iou_threshold)
        # A box is kept unless a kept box with a higher score overlaps it. The only fixed point is the greedy result.
        is_kept = np.ones(len(indices), bool)
        while len(suppressors):
            previous, is_kept = is_kept, np.ones(len(indices), bool)
            is_kept[suppressed[previous[suppressors]]] = False
            if is_kept.tobytes() == previous.tobytes():
                break
        kept = indices[is_kept]
        if len(kept) >= max_count:
            break
    return kept[:max_count]


def find_overlapping_pairs(
    boxes: np.ndarray, labels: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the higher index of each box pair with the same label and IoU above `iou_threshold`.

    The left edges of such a pair are less than (1 - iou_threshold) widths apart, and likewise the top edges. A sweep
    over the sorted left edges therefore compares only a small fraction of all pairs.
    """
    if len(boxes) <= _MAX_DENSE_BOX_COUNT:
        first, second = np.nonzero((compute_pairwise_iou(boxes, boxes) > iou_threshold) & (labels[:, None] == labels))
        is_ordered = first < second
        return first[is_ordered], second[is_ordered]
    slack = 1.001 - iou_threshold  # with a margin for rounding
    keys = boxes[:, 0] + labels * (2.0 * float(np.abs(boxes).max(initial=0)) + 1)
    order = keys.argsort()
    keys = keys[order]
    coordinates = boxes.T.take(order, 1)
    left, top, right, bottom = coordinates
    starts = np.arange(1, len(order) + 1)
    first, second = expand_ranges(starts, np.maximum(starts, keys.searchsorted(keys + slack * (right - left))))
    top_limits = top + slack * (bottom - top)
    is_near = np.flatnonzero(
        (top.take(second) <= top_limits.take(first)) & (top.take(first) <= top_limits.take(second))
    )
    first, second = first.take(is_near), second.take(is_near)
    is_pair = compute_paired_iou(coordinates.take(first, 1).T, coordinates.take(second, 1).T) > iou_threshold
    first, second = order.take(first[is_pair]), order.take(second[is_pair])
    return np.minimum(first, second), np.maximum(first, second)


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `i` and the value, for each value of each `range(starts[i], ends[i])`."""
    lengths = ends - starts
    range_indices = np.arange(len(starts)).repeat(lengths)
    return range_indices, np.arange(len(range_indices)) + (ends - lengths.cumsum()).take(range_indices)


def drop_duplicates[InstancesT: Instances](detections: InstancesT) -> InstancesT:
    """Apply NMS at `DUPLICATE_IOU`. This is the last step of `predict`, and `test` counts the boxes that remain."""
    if len(detections) < 2:
        return detections
    return apply_nms(detections, DUPLICATE_IOU, len(detections))
