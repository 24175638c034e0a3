"""The scale from four marked points, and its file."""

from pathlib import Path

import numpy as np
import pytest

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import compute_polygon_bounds, project_polygons
from sa_yolo.inspection.area.marks import ScaleMarks, read_scale_file, save_scale_marks
from sa_yolo.inspection.area.region import Region
from tests.inspection.area.support import create_rectangle

TO_IMAGE = np.array([[100, 64, 200], [0, 20, 400], [0, 0.2, 1]])  # an oblique view, with its horizon at y = 100
POINTS = project_polygons([create_rectangle(0, 0, 2, 1.5)], TO_IMAGE)[0].tolist()
ENTRY = "{image: a.jpg, points: [[10, 10], [90, 10], [90, 60], [10, 60]], size_m: [2, 1]}"


def measure_rectangle(mapping, *rectangle):
    rings = project_polygons([create_rectangle(*rectangle)], TO_IMAGE)
    scale = ScaleMarks.from_mapping(mapping, Path(), "scale").build_scale()
    return scale.measure_area(Region(compute_polygon_bounds(rings), rings, (640, 480)))


@pytest.mark.parametrize(
    "mapping",
    [
        {"points": POINTS, "size_m": [2, 1.5]},
        {"points": POINTS[::-1], "size_m": [2, 1.5]},
        {"points": POINTS, "points_m": (create_rectangle(0, 0, 2, 1.5) + np.array([5e5, 6e6])).tolist()},
    ],
)
def test_oblique_area_is_exact_with_wider_interval_far_from_points(mapping):
    near, far = measure_rectangle(mapping, 0.5, 0.25, 1.5, 1.25), measure_rectangle(mapping, -2, 8, 4, 14)
    assert (near.value, far.value) == pytest.approx((1, 36), rel=1e-3)
    assert near.low < 1 < near.high
    assert far.high / far.low > 1.1 * near.high / near.low


def test_region_above_horizon_has_no_area():
    scale = ScaleMarks.from_mapping({"points": POINTS, "size_m": [2, 1.5]}, Path(), "scale").build_scale()
    assert scale.measure_area(Region((300, 20, 340, 60), None, (640, 480))) is None


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[90, 60]", "[50, 37]", "lie on one line"),
        ("[90, 60]", "[90, 10]", "nearly coincide"),
        ("[90, 60], [10, 60]", "[10, 60], [90, 60]", "in order around"),
        ("[90, 60]", "[30, 20]", "in order around"),
        (", [10, 60]", "", "four"),
        ("[90, 60]", "[90, .nan]", "four"),
        ("[2, 1]", "[2, 0]", "positive"),
        ("[2, 1]", "[2,5, 1,5]", "two positive"),
        ("[2, 1]", "[2 m, 1 m]", "two positive"),
        ("size_m: [2, 1]", "points_m: [[0, 0], [1, 0], [2, 0], [0, 1]]", "lie on one line"),
        (", size_m: [2, 1]", "", "either"),
        ("size_m", "size", "'size' is unknown"),
        ("image: a.jpg, ", "", "`image` is missing"),
        (ENTRY, "3", "expected a mapping"),
        ("scales", "views", "only the key `scales`"),
        ("scales", "format_version: 2\nscales", "Upgrade"),
    ],
)
def test_invalid_scale_file_is_refused(tmp_path, old, new, expected):
    (tmp_path / "scale.yaml").write_text(f"scales:\n- {ENTRY}".replace(old, new))
    with pytest.raises(UserError, match=rf"scale\.yaml.*{expected}"):
        read_scale_file(tmp_path / "scale.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_image_path_is_relative_to_scale_file(tmp_path, encoding):
    (tmp_path / "scale.yaml").write_text(f"scales:\r\n- {ENTRY}", encoding)
    assert read_scale_file(tmp_path / "scale.yaml")[0].image == tmp_path / "a.jpg"


def test_saved_marks_replace_entry_of_same_image(tmp_path):
    for name, width in (("a.jpg", 1), ("b.jpg", 2), ("a.jpg", 3)):
        marks = ScaleMarks.from_mapping({"image": name, "points": POINTS, "size_m": [width, 1]}, tmp_path, "scale")
        save_scale_marks(tmp_path / "scale.yaml", marks)
    first, second = read_scale_file(tmp_path / "scale.yaml")
    assert (first.image.name, second) == ("b.jpg", marks)
