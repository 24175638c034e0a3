"""Raw shapes from label files, and their geometry. Angles are clockwise in image coordinates."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from sa_yolo.core.polygon_bridges import remove_bridges
from sa_yolo.core.polygons import Rings, convert_to_geometry, convert_to_rings
from sa_yolo.data.formats.errors import FileLocation, LabelFileError

BoxXyxy = tuple[float, float, float, float]  # left, top, right, bottom
IGNORE_ALL_CLASS = "__ignore__"  # LabelMe's label for a region that is ignored for every class
NOT_FINITE_MESSAGE = "a coordinate is not a finite number"
_MAX_COORDINATE = 1e30  # sums and products of smaller coordinates cannot overflow
_MIN_BOX_FILL = 0.999  # a polygon that covers this fraction of its bounds is a box, with rounded coordinates
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)


class RawShape(NamedTuple):
    """An instance before validation against its image: in the label file's units, with its class as a name."""

    name: str
    box: BoxXyxy
    location: FileLocation
    polygons: Rings | None = None
    ignored: bool = False
    may_overhang: bool = False  # a rotated box or an ellipse may extend far beyond the image
    oriented: bool | None = False  # whether it is an oriented box; None for four points in a format that does not say
    repair: str | None = None  # what the reader changed, to report as a problem

    def map_points(self, transform: Callable[[np.ndarray], np.ndarray]) -> "RawShape":
        """Apply `transform` to the (N, 2) points of the box and of each ring. It must keep boxes axis-aligned."""
        left, top, right, bottom = transform(np.reshape(self.box, (2, 2))).ravel().tolist()
        polygons = self.polygons and list(map(transform, self.polygons))
        return self._replace(box=(left, top, right, bottom), polygons=polygons)


def make_centred_box(name: str, values: Sequence[float], location: FileLocation) -> RawShape:
    """Return the box whose `values` are its centre x, centre y, width and height."""
    x, y, width, height = values
    return RawShape(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), location)


def make_enclosing_box(name: str, points: ArrayLike, location: FileLocation) -> RawShape:
    """Return the axis-aligned bounding box of `points`, which are not the instance's polygon."""
    return RawShape(name, compute_bounds(_parse_points(points, location)), location)


def make_polygon(name: str, points: ArrayLike, location: FileLocation, oriented: bool | None = False) -> RawShape:
    """Return a polygon shape, whose bridges to holes and further parts are resolved into rings.

    Args:
        name: The class name.
        points: (x, y) pairs, or a flat list of interleaved x and y.
        location: The shape's location in its label file.
        oriented: Whether the points are an oriented box's corners. None if the format does not say.
    """
    vertices = _parse_points(points, location)
    rings = remove_bridges(vertices)
    is_quadrilateral = len(rings) == 1 and len(rings[0]) == 4
    is_oriented = oriented if is_quadrilateral else bool(oriented)
    may_overhang = is_quadrilateral and not is_box_only(rings)  # possibly a rotated box
    return RawShape(name, compute_bounds(vertices), location, rings or None, False, may_overhang, is_oriented)


def make_rotated_box(
    name: str, box: BoxXyxy, degrees: float, location: FileLocation, pivot: Sequence[float] | None = None
) -> RawShape:
    """Return `box` rotated by `degrees` about `pivot`, which defaults to its centre."""
    if degrees % 360 == 0:
        return RawShape(name, box, location)
    left, top, right, bottom = box
    corners = _parse_points([(left, top), (right, top), (right, bottom), (left, bottom)], location)
    origin = corners.mean(0) if pivot is None else np.array(pivot)
    return make_polygon(name, (_rotate_points(corners - origin, degrees) + origin).round(6), location, oriented=True)


def make_ellipse(
    name: str, centre: Sequence[float], radii: Sequence[float], degrees: float, location: FileLocation
) -> RawShape:
    centre_point, (radius_x, radius_y) = _parse_points([centre, radii], location)
    points = np.column_stack([radius_x * np.cos(_ELLIPSE_ANGLES), radius_y * np.sin(_ELLIPSE_ANGLES)])
    half_extent = np.hypot(*_rotate_points(np.diag([radius_x, radius_y]), degrees))
    box = compute_bounds(np.array([centre_point - half_extent, centre_point + half_extent]))
    ring = _rotate_points(points, degrees)
    if not ring.max(0).all():
        return RawShape(name, box, location, may_overhang=True)
    return RawShape(name, box, location, [ring * half_extent / ring.max(0) + centre_point], may_overhang=True)


def merge_parts(parts: Sequence[RawShape]) -> RawShape:
    """Return the union of the visible parts of one instance, which may overlap."""
    if len(parts) == 1:
        return parts[0]
    import shapely

    union = shapely.union_all([convert_to_geometry(part.polygons or []) for part in parts])
    box = compute_bounds(np.reshape([part.box for part in parts], (-1, 2)))
    return parts[0]._replace(box=box, polygons=convert_to_rings(union) or None, oriented=False)


def subtract_holes(shape: RawShape, holes: Sequence[RawShape]) -> RawShape:
    """Return `shape` without `holes`, which may overlap each other and its boundary. Its box does not change."""
    if not holes:
        return shape
    region = convert_to_geometry(shape.polygons or []) - convert_to_geometry(merge_parts(holes).polygons or [])
    return shape._replace(polygons=convert_to_rings(region) or None)


def merge_groups(shapes: Iterable[tuple[Hashable | None, RawShape]]) -> list[RawShape]:
    """Merge the shapes that share a class and a group. A group of None means ungrouped."""
    parts_by_key: dict[Hashable, list[RawShape]] = {}
    for index, (group, shape) in enumerate(shapes):
        key = index if group is None else (shape.name, group)
        parts_by_key.setdefault(key, []).append(shape)
    return [merge_parts(parts) for parts in parts_by_key.values()]


def is_box_only(rings: Rings) -> bool:
    """Return whether `rings` add nothing to a box: they are an axis-aligned rectangle, or have no area."""
    if len(rings) != 1:
        return not rings
    area = cv2.contourArea(rings[0].astype(np.float32))
    if not area:  # the lobes of a ring that crosses itself can cancel
        return convert_to_geometry(rings).is_empty
    left, top, right, bottom = compute_bounds(rings[0])
    return area >= _MIN_BOX_FILL * (right - left) * (bottom - top)


def compute_bounds(points: np.ndarray) -> BoxXyxy:
    xs, ys = points.T.tolist()  # for a few points, Python's min and max are faster than NumPy's
    return min(xs), min(ys), max(xs), max(ys)


def scale_shape(shape: RawShape, x_factor: float, y_factor: float) -> RawShape:
    return shape.map_points(lambda points: points * (x_factor, y_factor))


def _parse_points(values: ArrayLike, location: FileLocation) -> np.ndarray:
    points = np.array(values, np.float64)
    points = points[:, :2] if points.ndim == 2 and points.shape[1] >= 2 else points.reshape(-1, 2)
    if not len(points):
        raise LabelFileError("the shape has no points", location)
    if not np.abs(points).max() < _MAX_COORDINATE:  # also true for NaN
        raise LabelFileError(NOT_FINITE_MESSAGE, location)
    return points


def _rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    if not math.isfinite(degrees):
        raise ValueError(f"an angle of {degrees}")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return points @ np.array([[cos, sin], [-sin, cos]])
