"""Recognize oriented boxes in the formats that store them as plain polygons: YOLO, COCO and VOC."""

from collections.abc import Iterable

import numpy as np

from sa_yolo.core.polygons import Rings
from sa_yolo.data.formats.merging import InstanceRow

_RECTANGLE_TOLERANCE = 0.1  # as a fraction of a diagonal; corners are often rounded, or placed by hand
_MIN_RECTANGLE_FRACTION = 0.5  # exporters distort the boxes that they clip to the image


def find_oriented_classes(rows: Iterable[InstanceRow]) -> set[str]:
    """Return the classes whose polygons are all undeclared quadrilaterals, of which most are rectangles."""
    mask_classes = set()
    quadrilaterals: dict[str, list[Rings]] = {}
    for row in rows:
        if row.polygons and not row.ignored and row.oriented is None:
            quadrilaterals.setdefault(row.name, []).append(row.polygons)
        elif row.polygons and not row.ignored and not row.oriented:
            mask_classes.add(row.name)
    return {
        name
        for name, polygons in quadrilaterals.items()
        if name not in mask_classes and _compute_rectangle_fraction(polygons) >= _MIN_RECTANGLE_FRACTION
    }


def _compute_rectangle_fraction(polygons: list[Rings]) -> float:
    """A rectangle's diagonals have the same length and midpoint. Those that clipping gave more corners are skipped."""
    corners = np.array([rings[0] for rings in polygons if len(rings[0]) == 4])
    if not len(corners):
        return 1
    first, second = np.linalg.norm(corners[:, :2] - corners[:, 2:], axis=2).T
    midpoint_distances = np.linalg.norm(corners[:, ::2].mean(1) - corners[:, 1::2].mean(1), axis=1)
    return float((np.maximum(abs(first - second), 2 * midpoint_distances) <= _RECTANGLE_TOLERANCE * first).mean())
