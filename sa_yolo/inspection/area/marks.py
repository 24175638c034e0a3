"""Four points of known spacing that a user marks in one image of a fixed view, and the YAML file that lists them."""

from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from sa_yolo.config.yaml_file import read_yaml_mapping
from sa_yolo.core.errors import UserError
from sa_yolo.inspection.area.scale import PlaneScale
from sa_yolo.io.files import get_relative_path, open_atomic

FILE_NAME = "scale.yaml"  # in a results directory, where `report` reads it
FORMAT_VERSION = 1
_KEYS = ("image", "points", "size_m", "points_m")
_POINT_ERROR = 1.0  # pixels
_LENGTH_ERROR = 0.01  # relative, of a measured spacing
_MIN_ALTITUDE = 5.0  # of a triangle of three marked points, in pixels
_MIN_RELATIVE_ALTITUDE = 0.01  # of such a triangle, as a fraction of its longest side
_MAX_COORDINATE = 1e8  # which a projected coordinate system does not exceed
_EXAMPLE = "{image: yard.jpg, points: [[210, 300], [430, 305], [470, 420], [160, 410]], size_m: [2, 1.5]}"


class ScaleMarks(NamedTuple):
    """Four points on one plane.

    Args:
        image: The marked image. A camera's configuration may omit it.
        points: Their x and y in that image's pixels, after its EXIF orientation is applied.
        points_m: Their coordinates on the plane, in metres.
    """

    image: Path | None
    points: list[list[float]]
    points_m: list[list[float]]

    @classmethod
    def from_mapping(cls, mapping: Any, directory: Path, name: str) -> "ScaleMarks":
        """Parse and validate one entry of a scale file.

        Args:
            mapping: The entry.
            directory: Where a relative `image` starts.
            name: Identifies the entry in an error message.

        Raises:
            UserError: If it is malformed, or its points determine no plane.
        """
        try:
            if not isinstance(mapping, dict):
                raise ValueError(f"expected a mapping such as {_EXAMPLE}")
            if unknown_keys := [key for key in mapping if key not in _KEYS]:
                raise ValueError(f"the key {unknown_keys[0]!r} is unknown. Use {', '.join(_KEYS)}")
            points = _parse_numbers(mapping, "points", (4, 2), "four [x, y] pairs in pixels")
            points_m = _parse_plane_points(mapping)
            _check_points(points, points_m)
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from None
        image = mapping.get("image")
        path = None if image is None else directory / Path(str(image)).expanduser()
        return cls(path, points.tolist(), points_m.tolist())

    def check_image_size(self, width: int, height: int, name: str) -> None:
        """Raise a UserError, which starts with `name`, if a point is outside an image of this size."""
        for x, y in self.points:
            if not (0 <= x <= width and 0 <= y <= height):
                raise UserError(
                    f"{name}: the point [{x:g}, {y:g}] is outside the image of {width}x{height} pixels. Give pixel "
                    "coordinates from its top left corner."
                )

    def build_scale(self) -> PlaneScale:
        """Return the scale of the marked image. Its error grows with the distance from the points."""
        points = np.array(self.points)
        targets = (self.points_m - np.mean(self.points_m, axis=0)).astype(np.float32)
        homographies = []
        for offsets in (0, *(_POINT_ERROR * np.eye(8).reshape(8, 4, 2))):
            homography = cv2.getPerspectiveTransform((points + offsets).astype(np.float32), targets)
            homographies.append(homography * np.sign(homography[2] @ (*points.mean(axis=0), 1)))
        return PlaneScale("marked", np.array(homographies), 2 * _LENGTH_ERROR)


def read_scale_file(path: Path) -> list[ScaleMarks]:
    """Read a YAML file whose `scales` is a list of entries, each with an `image`."""
    try:
        content = read_yaml_mapping(path, "scales")
    except OSError as error:
        raise UserError(f"Cannot read --scale {path} ({error.strerror}).") from None
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format_version {version!r}, and this sa_yolo reads {FORMAT_VERSION}. Upgrade.")
    if list(content) != ["scales"] or not isinstance(content["scales"], list) or not content["scales"]:
        raise UserError(f"{path} must have only the key `scales`, with a list of entries such as {_EXAMPLE}.")
    entries = []
    for number, mapping in enumerate(content["scales"], 1):
        entries.append(ScaleMarks.from_mapping(mapping, path.parent, f"{path}, entry {number}"))
        if entries[-1].image is None:
            raise UserError(f"{path}, entry {number}: `image` is missing. Give the image in which you marked `points`.")
    return entries


def save_scale_marks(path: Path, marks: ScaleMarks) -> None:
    """Add `marks`, which must have an `image`, to the scale file at `path`. They replace that image's entry."""
    images: dict[str, dict[str, Any]] = {}
    for entry in (*(read_scale_file(path) if path.exists() else ()), marks):
        assert entry.image is not None
        image = get_relative_path(path.parent, entry.image)
        images.pop(image, None)  # the last entry of a view counts
        images[image] = entry._asdict() | {"image": image}
    content = {"format_version": FORMAT_VERSION, "scales": list(images.values())}
    with open_atomic(path) as file:
        file.write(yaml.safe_dump(content, default_flow_style=None, sort_keys=False).encode())


def _parse_numbers(mapping: dict[str, Any], key: str, shape: tuple[int, ...], description: str) -> np.ndarray:
    try:
        values = np.array(mapping.get(key), float)
    except (TypeError, ValueError, OverflowError):
        values = np.zeros(0)
    if values.shape != shape or not (np.abs(values) < _MAX_COORDINATE).all():
        raise ValueError(f"`{key}` must be {description}, got {mapping.get(key)!r}")
    return values


def _parse_plane_points(mapping: dict[str, Any]) -> np.ndarray:
    if ("size_m" in mapping) == ("points_m" in mapping):
        raise ValueError("give either `size_m`, the two sides of a rectangle, or `points_m`, four [x, y] in metres")
    if "points_m" in mapping:
        return _parse_numbers(mapping, "points_m", (4, 2), "four [x, y] pairs in metres")
    description = "two positive lengths in metres, from point 1 to 2 and from 2 to 3"
    size = _parse_numbers(mapping, "size_m", (2,), description)
    if size.min() <= 0:
        raise ValueError(f"`size_m` must be {description}, got {mapping['size_m']!r}")
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size


def _check_points(points: np.ndarray, points_m: np.ndarray) -> None:
    orientations = _compute_orientations(points, "points", _MIN_ALTITUDE) * _compute_orientations(points_m, "points_m")
    if len(set(orientations)) > 1:  # the plane's horizon would pass between the points
        raise ValueError(
            f"no camera shows those corners at {points.tolist()}. List `points` in order around the rectangle, or in "
            "the order of `points_m`"
        )


def _compute_orientations(points: np.ndarray, key: str, min_altitude: float = 0.0) -> np.ndarray:
    """Return 1 or -1 for each triangle of three `points`. Raise a ValueError if one is degenerate."""
    orientations = []
    for triangle in map(np.array, combinations(points, 3)):
        sides = np.roll(triangle, 1, axis=0) - triangle
        longest_side, doubled_area = np.hypot(*sides.T).max(), np.linalg.det(sides[:2])
        if abs(doubled_area) <= max(_MIN_RELATIVE_ALTITUDE * longest_side, min_altitude) * longest_side:
            raise ValueError(
                f"{triangle.tolist()} of `{key}` nearly coincide or lie on one line. Mark the corners of a large "
                "rectangle, with `points` in pixels"
            )
        orientations.append(np.sign(doubled_area))
    return np.array(orientations)
