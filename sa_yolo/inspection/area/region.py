"""A defect's extent in one image, and its area with a 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sa_yolo.core.polygons import Rings, convert_to_geometry, convert_to_rings

if TYPE_CHECKING:
    from shapely import Geometry

Z_SCORE = 1.96  # of a 95% interval
# An "error" is the standard deviation of an area's natural logarithm, which is about its relative error.
_ACCURACY_ERROR = 0.15  # of a model's mask against a person's polygon
_BOUNDARY_NOISE = 0.35  # the standard deviation of a boundary's mean offset, in pixels
# A mask of a cut defect ends short of the border, by up to the lesser of these fractions.
_BORDER_IMAGE_FRACTION = 0.01  # of the image's long side
_BORDER_BOX_FRACTION = 0.05  # of the box's side
_MIN_BORDER_DISTANCE = 2.0  # pixels


class Area(NamedTuple):
    """An area and its 95% interval. A bound is None if it is unknown."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True, eq=False)
class Region:
    """A box and its mask, in the pixels of an image.

    Args:
        box: x1, y1, x2, y2.
        polygons: None for a box only. Polygons without area count as None.
        image_size: The image's width and height.
    """

    box: Sequence[float]
    polygons: Rings | None
    image_size: tuple[int, int]

    @classmethod
    def from_parts(cls, parts: Sequence["Region"]) -> "Region":
        """Return the union of `parts`, which are masks in one image."""
        if len(parts) == 1:
            return parts[0]
        import shapely

        union = shapely.union_all([part.geometry for part in parts])
        return cls(union.bounds, convert_to_rings(union), parts[0].image_size)

    @cached_property
    def is_mask(self) -> bool:
        return bool(self.polygons) and self._mask.area > 0

    @cached_property
    def _mask(self) -> "Geometry":
        return convert_to_geometry(self.polygons or [])

    @property
    def geometry(self) -> "Geometry":
        """The mask, or else the box, as a shapely geometry."""
        import shapely

        return self._mask if self.is_mask else shapely.box(*self.box)

    @property
    def box_area(self) -> float:
        """The box's area, with sides of at least 1 pixel."""
        return max(self.box[2] - self.box[0], 1) * max(self.box[3] - self.box[1], 1)

    @cached_property
    def is_cut(self) -> bool:
        """Whether it reaches the image's border, so that its area is a lower bound."""
        left, top, right, bottom = self._mask.bounds if self.is_mask else self.box
        width, height = self.image_size
        tolerance = min(_BORDER_IMAGE_FRACTION * max(width, height), _BORDER_BOX_FRACTION * math.sqrt(self.box_area))
        return min(left, top, width - right, height - bottom) <= max(tolerance, _MIN_BORDER_DISTANCE)

    @property
    def kind(self) -> str:
        """What `area` measures: "mask" or "box", after "partial " if it is cut."""
        return "partial " * self.is_cut + ("mask" if self.is_mask else "box")

    @cached_property
    def area(self) -> Area:
        """In pixels. A box overstates the defect by an unknown amount, so it has no lower bound."""
        value = self._mask.area if self.is_mask else self.box_area
        margin = math.exp(Z_SCORE * self.error)
        return Area(value, value / margin if self.is_mask else None, None if self.is_cut else value * margin)

    @property
    def error(self) -> float:
        return math.hypot(_ACCURACY_ERROR, compute_boundary_error(self._mask) if self.is_mask else 0)


def compute_boundary_error(geometry: "Geometry") -> float:
    """Return the error that boundary noise causes. It is large for a thin or a small `geometry`."""
    return math.log1p(_BOUNDARY_NOISE * geometry.length / geometry.area)


def project_geometry(geometry: "Geometry", homography: np.ndarray) -> "Geometry | None":
    """Apply `homography` (3, 3), or return None unless its homogeneous coordinate is positive on all of `geometry`."""
    import shapely

    points = shapely.get_coordinates(geometry) @ homography[:, :2].T + homography[:, 2]
    if not (points[:, 2] > 0).all():
        return None
    return shapely.transform(geometry, lambda _: points[:, :2] / points[:, 2:])


def orient_homography(homography: np.ndarray) -> np.ndarray:
    """Choose the sign that `project_geometry` requires. Between two images, `homography` cannot be a reflection."""
    return homography * np.sign(np.linalg.det(homography))
