"""Sample the polygons of a batch at the points of the mask loss's grid."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.polygons import fill_polygons, transform_polygons
from sa_yolo.data.loading.augmentation import ImageSample
from sa_yolo.losses.masks import GRID_MARGIN, GRID_SIDE, IGNORED_POINT

_GRID_CENTRES = np.arange(GRID_SIDE)[:, None] + 0.5


def create_mask_targets(samples: Sequence[ImageSample], max_box_count: int) -> np.ndarray:
    """Return the int8 `targets` of `compute_mask_losses`. An instance is the intersection of its polygon and box."""
    targets = np.full((len(samples), max_box_count, GRID_SIDE**2), IGNORED_POINT, np.int8)
    for sample, sample_targets in zip(samples, targets, strict=True):
        instances = sample.instances
        for row in np.flatnonzero(instances.has_masks):
            start, end = instances.boxes[row].reshape(2, 2)
            step = np.maximum(end - start, 1e-3) * (1 + 2 * GRID_MARGIN) / GRID_SIDE
            origin = start - (end - start) * GRID_MARGIN
            mask = fill_polygons(
                transform_polygons(instances.polygons[row], 1 / step, -origin / step), *[GRID_SIDE] * 2
            )
            positions = origin + _GRID_CENTRES * step
            mask &= _mask_grid_points(positions, start, end)
            sample_targets[row] = np.where(_mask_grid_points(positions, 0, sample.size), mask, IGNORED_POINT).ravel()
    return targets


def _mask_grid_points(positions: np.ndarray, start: np.ndarray | int, end: np.ndarray) -> np.ndarray:
    """Return which points lie within a rectangle. `positions` (GRID_SIDE, 2) has the columns' x and the rows' y."""
    is_column_inside, is_row_inside = ((start <= positions) & (positions <= end)).T
    return is_row_inside[:, None] & is_column_inside
