"""Instance masks whose logits are computed on demand, and so only for the final detections.

Between NMS and `trace_masks`, the elements of `Instances.polygons` are `LazyMask` objects instead of rings.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import cv2
import numpy as np

from sa_yolo.core.instances import Instances
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import Rings, create_polygon_column, trace_grid

_MAX_SIDE_CELLS = 2048  # a longer mask, which only tiles can give, is sampled more coarsely
_SIMPLIFICATION_TOLERANCE = 0.05  # in cells
_MAX_RELATIVE_TOLERANCE = 0.005  # of the box's short side, because simplification shrinks a small region


class GridAxis(NamedTuple):
    """One axis of a regular grid, in image pixels. Cell `i` has its centre at `origin + (i + 0.5) * cell_size`."""

    origin: float
    cell_size: float

    def map_to_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the fractional cell index of each position."""
        return (positions - (self.origin + self.cell_size / 2)) / self.cell_size

    def list_sample_positions(self, start: float, end: float) -> np.ndarray:
        """Return `start`, the cell centres between `start` and `end`, and `end`."""
        cell_size = max(self.cell_size, (end - start) / _MAX_SIDE_CELLS)
        first, last = ((position - self.origin) / cell_size - 0.5 for position in (start, end))
        positions = np.arange(math.floor(first), math.ceil(last) + 1) * cell_size + (self.origin + cell_size / 2)
        positions[0], positions[-1] = start, end
        return positions


Axes = tuple[GridAxis, GridAxis]  # x and y


class LazyMask(Protocol):
    """The logits of one instance, which are positive inside it."""

    @property
    def axes(self) -> Axes:
        """The grid at which sampling loses no detail."""

    def sample_logits(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (len(y), len(x)) float32 logits at ascending image coordinates."""


@dataclass(slots=True)
class PrototypeMask:
    """The bilinear interpolation of `prototypes @ coefficients`, with shapes (height, width, K) and (K,)."""

    prototypes: np.ndarray
    coefficients: np.ndarray
    axes: Axes

    @classmethod
    def from_mask(cls, mask: LazyMask, box: Sequence[float]) -> Self:
        """Evaluate `mask` around the xyxy `box`. The result keeps no reference to the network's output."""
        axes, centres = [], []
        for (origin, cell_size), start, end in zip(mask.axes, box[:2], box[2:], strict=True):
            first, last = math.floor((start - origin) / cell_size) - 1, math.ceil((end - origin) / cell_size)
            axes.append(GridAxis(origin + first * cell_size, cell_size))
            centres.append(origin + (np.arange(first, last + 1) + 0.5) * cell_size)
        return cls(mask.sample_logits(*centres)[..., None], np.ones(1, np.float32), (axes[0], axes[1]))

    def sample_logits(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        columns, rows = self.axes[0].map_to_indices(x), self.axes[1].map_to_indices(y)
        column_range = _find_index_range(columns, self.prototypes.shape[1])
        row_range = _find_index_range(rows, self.prototypes.shape[0])
        indices = np.empty((len(y), len(x), 2), np.float32)
        indices[..., 0], indices[..., 1] = columns - column_range.start, rows[:, None] - row_range.start
        logits = self.prototypes[row_range, column_range] @ self.coefficients
        return cv2.remap(logits, indices, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _find_index_range(indices: np.ndarray, length: int) -> slice:
    """Return the non-empty range of cells that interpolation at the ascending fractional `indices` reads."""
    start = min(max(math.floor(indices[0]), 0), length - 1)
    return slice(start, max(math.floor(indices[-1]) + 2, start + 1))


def create_lazy_masks(letterbox: Letterbox, coefficients: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Return the `polygons` column for (n, K) `coefficients`. `prototypes` (height, width, K) cover the whole input."""
    x_axis, y_axis = (
        GridAxis(-offset / scale, input_side / cell_count / scale)
        for offset, scale, input_side, cell_count in zip(
            letterbox.offset,
            letterbox.scale_factors[:2].tolist(),
            letterbox.input_size,
            prototypes.shape[1::-1],
            strict=True,
        )
    )
    return np.fromiter((PrototypeMask(prototypes, row, (x_axis, y_axis)) for row in coefficients), object)


def trace_masks[InstancesT: Instances](detections: InstancesT) -> InstancesT:
    """Replace each lazy mask with its polygon, cropped to its box. An empty mask becomes None."""
    if all(mask is None for mask in detections.polygons):
        return detections
    pairs = zip(detections.polygons, detections.boxes.tolist(), strict=True)
    polygons = (None if mask is None else _trace_mask(mask, *box) or None for mask, box in pairs)
    return replace(detections, polygons=create_polygon_column(polygons))


def _trace_mask(mask: LazyMask, left: float, top: float, right: float, bottom: float) -> Rings:
    short_side = min(right - left, bottom - top)
    if short_side <= 0:
        return []
    x_axis, y_axis = mask.axes
    x, y = x_axis.list_sample_positions(left, right), y_axis.list_sample_positions(top, bottom)
    tolerance = min(_SIMPLIFICATION_TOLERANCE * x_axis.cell_size, _MAX_RELATIVE_TOLERANCE * short_side)
    return trace_grid(x, y, mask.sample_logits(x, y), tolerance)
