"""Convert a network's raw output to detections: score thresholding, inverse letterboxing and NMS."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS, compute_areas, select_nms_indices
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import create_lazy_masks
from sa_yolo.core.letterbox import Letterbox

_MAX_CANDIDATE_COUNT = 30_000


def select_detections(
    letterbox: Letterbox,
    boxes: np.ndarray,
    scores: np.ndarray,
    thresholds: float | np.ndarray,
    max_detections: int = MAX_DETECTIONS,
    mask_outputs: Sequence[np.ndarray] = (),
) -> Instances:
    """Apply the confidence thresholds and per-class NMS to the network's output for one image.

    Args:
        letterbox: The transform that produced the network's input.
        boxes: (anchor points, 4) xyxy boxes in input pixels.
        scores: (anchor points, classes). An anchor point can yield one detection for each class.
        thresholds: The confidence threshold, as a scalar or with shape (classes,).
        max_detections: The maximum number of detections to return.
        mask_outputs: The coefficients (anchor points, K) and prototypes (height, width, K), if any. The detections
            then have lazy masks, which `trace_masks` converts to polygons.

    Returns:
        The detections in the original image's pixels, by descending score. Boxes that lie in the padding are dropped.
    """
    flat_scores = scores.ravel()
    indices = np.flatnonzero(scores >= thresholds)
    if not len(indices):
        return Instances.create_empty()
    max_count = max(_MAX_CANDIDATE_COUNT, max_detections)
    if len(indices) > max_count:
        top_indices = np.argpartition(flat_scores[indices], -max_count)[-max_count:]
        indices = np.sort(indices[top_indices])
    anchor_indices, labels = np.divmod(indices, scores.shape[1])
    boxes, scores = letterbox.map_to_original(boxes[anchor_indices]), flat_scores[indices]
    visible = np.flatnonzero(compute_areas(boxes) > 0)
    kept = visible[select_nms_indices(boxes[visible], labels[visible], scores[visible], max_count=max_detections)]
    if not mask_outputs:
        return Instances(boxes[kept], labels[kept], scores[kept])
    coefficients, prototypes = mask_outputs
    masks = create_lazy_masks(letterbox, coefficients[anchor_indices[kept]], prototypes)
    return Instances(boxes[kept], labels[kept], scores[kept], polygons=masks)
