"""The masks of tile detections: mapping them to the image, and stitching an instance's fragments."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.core.boxes import compute_areas
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import Axes, GridAxis, LazyMask, PrototypeMask

_MAX_EVALUATED_AREA = 8  # in tiles: logits for more box area than this would take more memory than the prototypes
_OVERVIEW_WEIGHT = 0.02  # against 1 at a tile's centre
_MIN_TILE_WEIGHT = 0.001
_BACKGROUND_LOGIT = -4.0
_MIN_ENCLOSED_FRACTION = 0.9  # of the boundary of a region that no tile describes, for it to be inside the instance


def release_prototypes(detections: Instances, tile_area: int) -> Instances:
    """Evaluate a tile's masks within their boxes if that takes less memory, as all tiles are held until the merge."""
    indices = np.flatnonzero(detections.polygons)
    if len(indices) and compute_areas(detections.boxes).sum() < _MAX_EVALUATED_AREA * tile_area:
        for index, box in zip(indices, detections.boxes[indices].tolist(), strict=True):
            detections.polygons[index] = PrototypeMask.from_mask(detections.polygons[index], box)
    return detections


def map_tile_detections(detections: Instances, offset: np.ndarray, scale: np.ndarray) -> Instances:
    """Translate boxes and masks by `offset`, then scale them by `scale`. Both have shape (4,), as an xyxy box has."""
    if not len(detections):
        return detections
    masks = detections.polygons.copy()
    for index in np.flatnonzero(masks):
        masks[index] = _MappedMask(masks[index], offset, scale)
    return replace(detections, boxes=(detections.boxes + offset) * scale, polygons=masks)


@dataclass(slots=True)
class _MappedMask:
    """A tile's mask in the original image's coordinates."""

    mask: LazyMask
    offset: np.ndarray
    scale: np.ndarray

    @property
    def axes(self) -> Axes:
        x_axis, y_axis = (
            GridAxis((origin + offset) * scale, cell_size * scale)
            for (origin, cell_size), offset, scale in zip(
                self.mask.axes, self.offset.tolist(), self.scale.tolist(), strict=False
            )
        )
        return x_axis, y_axis

    def sample_logits(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.mask.sample_logits(x / self.scale[0] - self.offset[0], y / self.scale[1] - self.offset[1])


class MaskFragment(NamedTuple):
    """One tile's view of an instance, in the original image's coordinates."""

    mask: LazyMask
    box: list[float]  # xyxy, extended to each tile border that truncates it
    tile_bounds: tuple[float, ...]  # xyxy, infinite at the image's own borders


@dataclass(slots=True)
class StitchedMask:
    """The blend of an instance's fragments. A tile's weight falls to 0 at its border, so the blend has no seam.

    Args:
        fragments: At least one. Those of the same tile are united.
        blend_width: The distance from a tile's border at which its weight reaches 1.
        overview: The mask from the whole image, which is coarser, and fills in where there is no fragment.
    """

    fragments: list[MaskFragment]
    blend_width: float
    overview: LazyMask | None = None

    @property
    def axes(self) -> Axes:
        return self.fragments[0].mask.axes

    def sample_logits(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if len(self.fragments) == 1 and self.overview is None:
            return self.fragments[0].mask.sample_logits(x, y)
        tiles = defaultdict(list)
        for fragment in self.fragments:
            tiles[fragment.tile_bounds].append(fragment)
        logit_sums, weight_sums = np.zeros((2, len(y), len(x)), np.float32)
        is_outside_tiles = np.ones((len(y), len(x)), bool)
        for (left, top, right, bottom), fragments in tiles.items():
            rows, columns = _find_range(y, top, bottom), _find_range(x, left, right)
            logits = unite_fragments(fragments, x[columns], y[rows])
            weights = np.isfinite(logits) * np.outer(
                self._compute_weights(y[rows], top, bottom), self._compute_weights(x[columns], left, right)
            )
            logit_sums[rows, columns] += weights * np.where(weights, logits, 0)
            weight_sums[rows, columns] += weights
            is_outside_tiles[rows, columns] = False
        if self.overview is not None:
            return (logit_sums + _OVERVIEW_WEIGHT * self.overview.sample_logits(x, y)) / (
                weight_sums + _OVERVIEW_WEIGHT
            )
        logits = np.divide(logit_sums, weight_sums, np.full_like(logit_sums, _BACKGROUND_LOGIT), where=weight_sums > 0)
        if is_outside_tiles.any():
            logits[_find_enclosed_regions(is_outside_tiles, logits > 0)] = -_BACKGROUND_LOGIT
        return logits

    def _compute_weights(self, positions: np.ndarray, start: float, end: float) -> np.ndarray:
        distances = np.minimum(positions - start, end - positions)
        return (distances / self.blend_width).clip(_MIN_TILE_WEIGHT, 1).astype(np.float32)


def _find_range(positions: np.ndarray, start: float, end: float) -> slice:
    return slice(positions.searchsorted(start), positions.searchsorted(end, "right"))


def unite_fragments(fragments: list[MaskFragment], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the maximum of the logits, or -inf further than half a cell from every box, where they are untrained."""
    logits = np.full((len(y), len(x)), -np.inf, np.float32)
    margin = fragments[0].mask.axes[0].cell_size / 2
    for mask, (left, top, right, bottom), _ in fragments:
        rows, columns = _find_range(y, top - margin, bottom + margin), _find_range(x, left - margin, right + margin)
        target = logits[rows, columns]
        if target.size:
            np.maximum(target, mask.sample_logits(x[columns], y[rows]), out=target)
    return logits


def _find_enclosed_regions(is_unknown: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """Return the unknown regions that the instance surrounds. A tile that shows no edge of it often detects nothing."""
    region_count, regions = cv2.connectedComponents(is_unknown.view(np.uint8))
    adjacent_regions = cv2.dilate(regions.astype(np.float32), np.ones((3, 3), np.uint8))
    is_boundary = (adjacent_regions > 0) & ~is_unknown
    boundary_regions = adjacent_regions[is_boundary].astype(int)
    inside_counts = np.bincount(boundary_regions, is_inside[is_boundary], region_count)
    is_enclosed = inside_counts > _MIN_ENCLOSED_FRACTION * np.bincount(boundary_regions, minlength=region_count)
    return is_enclosed[regions.astype(int)]
