"""Test-time augmentation (TTA): a second pass over the upscaled, mirrored input, fused with the first.

A detection that both passes find gets the mean of their scores, and any other loses half of its score. Mask logits
are blended as the boxes are.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sa_yolo.core.boxes import find_overlapping_pairs, select_nms_indices
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import Axes, LazyMask
from sa_yolo.core.letterbox import MAX_STRIDE, Letterbox

TTA_SCALE = 1.5  # the largest scale augmentation of the recipe `best`
MATCH_IOU = 0.5
FIRST_PASS_WEIGHT = 2  # of the first pass's box, which is more accurate for large objects


def upscale_letterbox(letterbox: Letterbox) -> Letterbox:
    """Return the letterbox of the TTA pass."""
    return letterbox._replace(size=round(TTA_SCALE * letterbox.size / MAX_STRIDE) * MAX_STRIDE)


def create_tta_input(letterbox: Letterbox, input_image: np.ndarray) -> np.ndarray:
    """Return the TTA input. As in training, it is upscaled from `input_image` rather than from the original image."""
    return cv2.flip(upscale_letterbox(letterbox).create_input(letterbox.remove_padding(input_image)), 1)


def mirror_candidates(candidates: tuple[np.ndarray, ...], width: int) -> tuple[np.ndarray, ...]:
    """Flip the `Candidates` of one input horizontally. The input is `width` pixels wide."""
    boxes, scores, *mask_outputs = candidates
    left, top, right, bottom = boxes.T
    boxes = np.stack([width - right, top, width - left, bottom], -1)
    if not mask_outputs:
        return boxes, scores
    coefficients, prototypes = mask_outputs
    return boxes, scores, coefficients, prototypes[:, ::-1]


@dataclass(slots=True)
class _BlendedMask:
    """The weighted mean of the logits of both passes."""

    mask: LazyMask
    match: LazyMask
    match_weight: float

    @property
    def axes(self) -> Axes:
        return min(self.mask.axes, self.match.axes, key=lambda axes: axes[0].cell_size)

    def sample_logits(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        logits = self.mask.sample_logits(x, y)
        return logits + self.match_weight * (self.match.sample_logits(x, y) - logits)


def fuse_detections(first: Instances, second: Instances, max_count: int) -> Instances:
    """Average each box's score with that of its best match in the other pass, blend their corners, and apply NMS."""
    combined = Instances.concatenate([first, second])
    boxes, scores = combined.boxes, combined.scores
    lower, higher = find_overlapping_pairs(boxes, combined.labels, MATCH_IOU)
    is_across = (lower < len(first)) & (higher >= len(first))
    indices = np.concatenate([lower[is_across], higher[is_across]])
    other_indices = np.concatenate([higher[is_across], lower[is_across]])
    # Each box's match is the candidate with the highest score, and then the lowest index.
    by_score = np.argsort(-scores, kind="stable")
    best_ranks = np.full(len(combined), len(combined))
    np.minimum.at(best_ranks, indices, by_score.argsort()[other_indices])
    has_match = best_ranks < len(combined)
    match_indices = by_score[best_ranks * has_match]
    match_scores = scores[match_indices] * has_match
    weights = np.repeat(np.array([FIRST_PASS_WEIGHT, 1 / FIRST_PASS_WEIGHT], np.float32), [len(first), len(second)])
    blend_weights = match_scores / np.maximum(weights * scores + match_scores, 1e-12)
    boxes = boxes + blend_weights[:, None] * (boxes[match_indices] - boxes)
    scores = (scores + match_scores) / 2
    kept = select_nms_indices(boxes, combined.labels, scores, max_count=max_count)
    masks = combined.polygons[kept]
    for row in np.flatnonzero(masks.astype(bool) & has_match[kept]).tolist():
        index = kept[row]
        masks[row] = _BlendedMask(masks[row], combined.polygons[match_indices[index]], float(blend_weights[index]))
    return Instances(boxes[kept], combined.labels[kept], scores[kept], polygons=masks)
