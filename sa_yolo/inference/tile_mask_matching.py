"""Correct the matching of tile detections by their masks.

Boxes confuse diagonal instances that lie side by side, and cannot join the arms of a curved or branched instance,
which one tile sees as separate objects.
"""

import math

import numpy as np

from sa_yolo.core.boxes import compute_pairwise_ioa
from sa_yolo.core.instances import Instances
from sa_yolo.inference.tile_masks import MaskFragment, unite_fragments

_MIN_SCORE = 0.05  # below this, boxes alone decide, which keeps evaluation fast
_MIN_MATCH_COVERAGE = 0.1
_MIN_JOIN_COVERAGE = 0.5
_MIN_CONTAINED_COVERAGE = 0.7


class TileMaskMatcher:
    """Compares the masks of detections where their tiles overlap.

    Args:
        detections: Those of all tiles, with lazy masks, in the original image's pixels.
        tile_indices: Each detection's tile.
        windows: (tiles, 4) xyxy tile bounds.
        is_truncated: Whether each detection reaches a border of its tile.
    """

    def __init__(
        self, detections: Instances, tile_indices: np.ndarray, windows: np.ndarray, is_truncated: np.ndarray
    ) -> None:
        self._detections = detections
        self._tile_indices = tile_indices
        self._windows = windows
        self._is_truncated = is_truncated
        self._is_eligible = detections.polygons.astype(bool) & (detections.scores >= _MIN_SCORE)

    def filter_matches(self, matches: list[list[int]]) -> list[list[int]]:
        """Drop pairs of truncated detections whose masks are nearly disjoint. `matches[i]` are the matches of `i`."""
        is_checked = self._is_eligible & self._is_truncated
        filtered = list(map(list, matches))
        for first in np.flatnonzero(is_checked).tolist():
            for second in matches[first]:
                if first < second and is_checked[second] and self._are_masks_disjoint(first, second):
                    filtered[first].remove(second)
                    filtered[second].remove(first)
        return filtered

    def _are_masks_disjoint(self, first: int, second: int) -> bool:
        """Two masks that are both empty in the overlap do not count as disjoint."""
        coverage = self._compute_coverage(first, second)
        if coverage >= _MIN_MATCH_COVERAGE:
            return False
        return bool(np.fmax(coverage, self._compute_coverage(second, first)) < _MIN_MATCH_COVERAGE)

    def join_groups(self, groups: list[list[int]], min_score_fraction: float) -> list[list[int]]:
        """Join each group that has a truncated detection to the group whose mask continues it in another tile.

        Args:
            groups: The indices of the detections that are one object by their boxes. Each group's first has its best
                score, and the groups are sorted by it. The result has the same form.
            min_score_fraction: Of the better group's score, which both detections require.
        """
        boxes, scores, labels = self._detections.boxes, self._detections.scores, self._detections.labels
        initial_indices = {member: index for index, group in enumerate(groups) for member in group}
        eligible = np.intersect1d(np.flatnonzero(self._is_eligible), list(initial_indices))
        eligible = eligible[np.argsort(-scores[eligible], kind="stable")]
        left, top, right, bottom = boxes[eligible].T.copy()
        group_indices = dict(initial_indices)
        joined = dict(enumerate(map(list, groups)))
        for fragment in eligible[self._is_truncated[eligible]].tolist():
            box = boxes[fragment]
            neighbors = eligible[(left < box[2]) & (right > box[0]) & (top < box[3]) & (bottom > box[1])]
            # One match for each tile, so that objects which a tile separates stay separate.
            matched_tiles = set(self._tile_indices[groups[initial_indices[fragment]]].tolist())
            for other in neighbors[labels[neighbors] == labels[fragment]].tolist():
                first, second = sorted((group_indices[fragment], group_indices[other]))
                if (
                    self._tile_indices[other] in matched_tiles
                    or min(scores[fragment], scores[other]) < min_score_fraction * scores[joined[first][0]]
                ):
                    continue
                coverage = self._compute_coverage(fragment, other)
                # A sliver at a tile's border can have an empty mask. It joins one group, by its box.
                if math.isnan(coverage) and len(joined[group_indices[fragment]]) == 1:
                    coverage = compute_pairwise_ioa(box[None], boxes[[other]]).item()
                if coverage > _MIN_JOIN_COVERAGE:
                    matched_tiles.add(self._tile_indices[other])
                    if first != second:
                        group_indices |= dict.fromkeys(joined[second], first)
                        joined[first] += joined.pop(second)
        return list(joined.values())

    def _compute_coverage(self, fragment: int, other: int) -> float:
        return _compute_mask_coverage(self._detections, fragment, other, self._windows[self._tile_indices[other]])


def drop_contained_detections(detections: Instances, min_side: float) -> Instances:
    """Drop each detection whose mask lies in that of a higher-scoring one of its class, with a side over `min_side`.

    A tile that shows part of a large instance may also detect a patch of it, whose area would then count twice.
    `detections` are sorted by descending score, and have lazy masks.
    """
    boxes, labels = detections.boxes, detections.labels
    is_eligible = detections.polygons.astype(bool) & (detections.scores >= _MIN_SCORE)
    is_kept = np.ones(len(detections), bool)
    for container in np.flatnonzero(is_eligible & ((boxes[:, 2:] - boxes[:, :2]).max(1) > min_side)).tolist():
        if not is_kept[container]:
            continue
        is_candidate = is_eligible & is_kept & (labels == labels[container])
        is_candidate &= compute_pairwise_ioa(boxes, boxes[[container]])[:, 0] > _MIN_JOIN_COVERAGE
        is_candidate[: container + 1] = False
        for index in np.flatnonzero(is_candidate).tolist():
            if _compute_mask_coverage(detections, index, container, boxes[index]) > _MIN_CONTAINED_COVERAGE:
                is_kept[index] = False
    return detections.select(is_kept)


def _compute_mask_coverage(detections: Instances, index: int, other: int, window: np.ndarray) -> float:
    """Return the fraction of mask `index`, within the xyxy `window`, that mask `other` covers. NaN if it is empty."""
    masks, boxes = detections.polygons, detections.boxes
    corners = boxes[index].reshape(2, 2).clip(window[:2], window[2:])
    x, y = (
        axis.list_sample_positions(*limits) for axis, limits in zip(masks[index].axes, corners.T.tolist(), strict=True)
    )
    is_inside = masks[index].sample_logits(x, y) > 0
    if not is_inside.any():
        return math.nan
    other_logits = unite_fragments([MaskFragment(masks[other], boxes[other].tolist(), ())], x, y)
    return float((other_logits[is_inside] > 0).mean())
