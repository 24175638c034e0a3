"""An instance's region as polygon rings, filled by the even-odd rule.

Coordinates are continuous, as those of boxes are: the pixel in column x and row y covers [x, x + 1] by [y, y + 1]. A
ring is implicitly closed, and its direction has no meaning. shapely and contourpy are imported on first use, so that a
model without masks never loads them.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

if TYPE_CHECKING:
    from shapely import Geometry

Rings = list[np.ndarray]  # each is (points, 2) float32 x, y

_MIN_RING_POINTS = 3


def create_polygon_column(items: Iterable[Rings | None]) -> np.ndarray:
    """Return the (n,) object array for `Instances.polygons`. `np.array` would merge rings of equal length."""
    return np.fromiter(items, object)


def compute_polygon_bounds(rings: Rings) -> np.ndarray:
    """Return the xyxy bounding box of `rings`, which must not be empty."""
    points = np.concatenate(rings)
    return np.concatenate([points.min(0), points.max(0)])


def compute_polygon_area(rings: Rings) -> float:
    """Return the exact area, also of rings that cross themselves or each other.

    Example:
        >>> square = np.float32([[0, 0], [4, 0], [4, 4], [0, 4]])
        >>> compute_polygon_area([square, square / 2 + 1])
        12.0
    """
    return float(convert_to_geometry(rings).area)


def transform_polygons(rings: Rings, scale: float | np.ndarray = 1.0, shift: float | np.ndarray = 0.0) -> Rings:
    """Scale about the origin, then translate. `scale` and `shift` are scalars, or (x, y) pairs."""
    return [(ring * scale + shift).astype(np.float32) for ring in rings]


def project_polygons(rings: Rings, matrix: np.ndarray) -> Rings:
    """Apply the homography `matrix` (3, 3)."""
    return [cv2.perspectiveTransform(ring[None].astype(np.float32), matrix)[0] for ring in rings]


def clip_polygons(rings: Rings, box: Iterable[float]) -> Rings:
    """Return the part inside the xyxy `box`. It has no rings if nothing is inside."""
    left, top, right, bottom = box
    if all(((left, top) <= ring).all() and (ring <= (right, bottom)).all() for ring in rings):
        return rings
    import shapely

    return convert_to_rings(convert_to_geometry(rings).intersection(shapely.box(left, top, right, bottom)))


def simplify_polygons(rings: Rings, tolerance: float) -> Rings:
    """Apply Douglas-Peucker with a maximum deviation of `tolerance`. A ring that collapses is dropped."""
    simplified = (cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0] for ring in rings)
    return [ring for ring in simplified if len(ring) >= _MIN_RING_POINTS]


def fill_polygons(rings: Rings, width: int, height: int) -> np.ndarray:
    """Return the (height, width) bool mask of the pixels whose centres are inside.

    Unlike `cv2.fillPoly`, which includes every pixel that the boundary touches, it does not overstate the area.
    """
    if not rings:
        return np.zeros((height, width), bool)
    starts = np.concatenate(rings).astype(np.float64) - 0.5
    ends = np.concatenate([np.roll(ring, -1, 0) for ring in rings]).astype(np.float64) - 0.5
    first_rows, end_rows = np.sort(np.ceil([starts[:, 1], ends[:, 1]]).clip(0, height).astype(np.int64), 0)
    row_counts = end_rows - first_rows
    edges = np.repeat(np.arange(len(starts)), row_counts)
    rows = first_rows[edges] + np.arange(len(edges)) - (row_counts.cumsum() - row_counts)[edges]
    (x, y), (step_x, step_y) = starts[edges].T, (ends - starts)[edges].T
    columns = np.ceil(x + (rows - y) * step_x / step_y).clip(0, width).astype(np.int64)
    crossings = np.zeros((height, width + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, columns), 1)
    return np.bitwise_xor.accumulate(crossings[:, :width], 1).view(bool)


def trace_polygons(values: np.ndarray) -> Rings:
    """Trace the region where `values` (height, width) is positive, by marching squares.

    For logits, the boundary is interpolated between pixel centres. For a bool mask it runs midway between them, and
    `fill_polygons` restores the mask exactly. A region that reaches the array's border extends to that border.
    """
    if not values.size:
        return []
    height, width = values.shape
    field = np.pad(values - 0.5 if values.dtype == bool else values.astype(np.float64), 1, "edge")
    x, y = (np.concatenate([[0], np.arange(size) + 0.5, [size]]) for size in (width, height))
    return trace_grid(x, y, field)


def trace_grid(x: np.ndarray, y: np.ndarray, values: np.ndarray, tolerance: float = 0) -> Rings:
    """Trace the region where `values`, sampled at the ascending coordinates `x` and `y`, is positive.

    The rings are simplified with `tolerance`. The default drops only collinear points.
    """
    import contourpy

    columns, rows = np.empty((2, *values.shape))
    columns[:], rows[:] = x, y[:, None]
    # For a small mask, `contour_generator` spends several times longer on masked arrays than on tracing.
    generator = contourpy.SerialContourGenerator(
        columns,
        rows,
        values.astype(np.float64),
        ~np.isfinite(values),
        corner_mask=False,
        line_type=contourpy.LineType.Separate,
        fill_type=contourpy.FillType.ChunkCombinedOffset,
        quad_as_tri=False,
        z_interp=contourpy.ZInterp.Linear,
    )
    (points,), (offsets,) = generator.filled(0, np.inf)  # type: ignore[misc]
    if points is None or offsets is None:
        return []
    return simplify_polygons([points[start : end - 1] for start, end in pairwise(offsets.tolist())], tolerance)


def convert_to_geometry(rings: Rings) -> "Geometry":
    """Return the region as a valid shapely polygon or multipolygon, which may be empty."""
    import shapely

    polygons = [shapely.Polygon(ring) for ring in rings if len(ring) >= _MIN_RING_POINTS]
    regions = [
        polygon if polygon.is_valid else shapely.MultiPolygon(_list_polygons(shapely.make_valid(polygon)))
        for polygon in polygons
    ]
    while len(regions) > 1:  # pairwise, because a running total takes quadratic time
        regions = [reduce(shapely.symmetric_difference, regions[i : i + 2]) for i in range(0, len(regions), 2)]
    return regions[0] if regions else shapely.Polygon()


def convert_to_rings(geometry: "Geometry") -> Rings:
    """Return the rings of a shapely geometry's polygons: each exterior, followed by its holes."""
    import shapely

    return [np.array(ring.coords[:-1], np.float32) for ring in shapely.get_rings(_list_polygons(geometry))]


def _list_polygons(geometry: "Geometry") -> list["Geometry"]:
    """Return the polygons in `geometry`, without the lines and points that an overlay can leave."""
    import shapely

    return [part for part in shapely.get_parts(shapely.get_parts(geometry)) if part.area > 0]


def serialize_polygons(rings: Rings, decimals: int = 2) -> list[list[list[float]]]:
    """Return the JSON form: a list of rings of [x, y]."""
    return [ring.astype(float).round(decimals).tolist() for ring in rings]


def deserialize_polygons(value: Any) -> Rings:
    """Parse the JSON form. Raise a ValueError or a TypeError if it is malformed."""
    rings = [np.array(ring, np.float32) for ring in value]
    for ring in rings:
        if ring.shape[1:] != (2,) or len(ring) < _MIN_RING_POINTS or not np.isfinite(ring).all():
            raise ValueError(f"a polygon ring requires {_MIN_RING_POINTS} or more finite [x, y] points")
    return rings
