import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.loading import heuristics
from tests.support import build_labelled_image

CLASS_NAMES = ["insulator", "crack"]


def create_images(defect_side, size, count=4):
    """Return images that each have a large insulator and a square crack."""
    return [build_labelled_image([[0, 0, *size], [0, 0, defect_side, defect_side]], [0, 1], size)] * count


@pytest.mark.parametrize(
    ("defect_side", "size", "expected", "fragment"),
    [
        (200, (4000, 3000), (640, None), None),
        (64, (4000, 3000), (1024, None), "at most 10 px across, so the image size is 1024, which makes that 16 px"),
        (30, (4000, 3000), (640, 1184), "'crack' boxes would be at most 5 px across, so the images are cut into tiles"),
        (8, (4000, 3000), (640, 640), "tiles of 640 px, which makes that 8 px"),
        (8, (1280, 720), (1280, None), "the image size is 1280"),
        (8, (640, 360), (640, None), None),
        (40, (320, 240), (320, None), "only about 320 px long"),
        (10, (320, 240), (512, None), "an image size of 512"),
    ],
)
def test_choose_resolution_follows_box_sizes(defect_side, size, expected, fragment):
    resolution = heuristics.choose_resolution(create_images(defect_side, size), CLASS_NAMES)
    assert resolution[:2] == expected
    assert fragment in resolution.message if fragment else resolution.message is None


@pytest.mark.parametrize(
    ("settings", "expected", "is_advised"),
    [
        ({"image_size": 640}, (640, None), True),
        ({"image_size": 2048}, (2048, None), False),
        ({"tile": False}, (1152, None), True),
        ({"tile": True}, (640, 640), False),
        ({"tile": True, "image_size": 416}, (416, 416), False),
        ({"tile_size": 3000}, (640, 3000), True),
    ],
)
def test_choose_resolution_keeps_user_settings(settings, expected, is_advised):
    resolution = heuristics.choose_resolution(create_images(30, (4000, 3000)), CLASS_NAMES, **settings)
    assert resolution[:2] == expected
    assert ("--data.image_size 640 with --tile-size 1184" in (resolution.message or "")) == is_advised


def test_choose_resolution_ignores_outlier_boxes():
    tiny_boxes = np.float32([[0, 0, 3, 3]] * 9)
    regions = LabelledImage("b.jpg", 4000, 3000, Instances(tiny_boxes, np.ones(9, np.int64), ignored=np.ones(9, bool)))
    images = [
        *create_images(200, (4000, 3000), count=1),
        build_labelled_image(tiny_boxes[:2], [1, 2], (4000, 3000)),
        regions,
    ]
    assert heuristics.choose_resolution(images, [*CLASS_NAMES, "slip"]) == (640, None, None)
    np.testing.assert_allclose(
        heuristics.compute_box_sizes([images[0], regions], 640, 1280), [[2000, 1500], [100, 100]]
    )
    assert heuristics.choose_resolution([regions], CLASS_NAMES) == (640, None, None)


def test_choose_resolution_skips_class_without_gain():
    tiny_boxes = [build_labelled_image([[0, 0, 3, 3]] * 2, [0, 0], (640, 480))] * 4
    cracks = [build_labelled_image([[0, 0, 30, 30]], [1], (4000, 3000))] * 4
    assert heuristics.choose_resolution(tiny_boxes + cracks, CLASS_NAMES)[:2] == (640, 1184)


@given(st.integers(20, 9000), st.integers(20, 9000), st.integers(2, 400))
def test_choose_resolution_reaches_min_box_side(width, height, defect_side):
    defect_side = min(defect_side, width, height)
    image_size, tile_size, _ = heuristics.choose_resolution(create_images(defect_side, (width, height)), CLASS_NAMES)
    scale = image_size / min(max(width, height), tile_size or 9000)
    assert image_size % 32 == 0
    assert 64 <= image_size <= 1280
    assert defect_side * scale > 11.99 or scale > 0.9
    assert image_size <= max(640, width + 31, height + 31)


@pytest.mark.parametrize(
    ("sizes", "tile_size", "expected"),
    [
        ([(1920, 1080)] * 19 + [(1080, 1920)], None, (640, 384)),
        ([(1920, 1080)] * 8 + [(1080, 1920)] * 2, None, (640, 640)),
        ([(1920, 1080), (4000, 3000)], None, (640, 480)),
        ([(3000, 4000)], None, (480, 640)),
        ([(1920, 1080)], 640, (640, 640)),
        ([(8000, 500)], 1280, (640, 256)),
    ],
)
def test_compute_input_size_follows_aspect_ratio(sizes, tile_size, expected):
    assert (
        heuristics.compute_input_size([build_labelled_image([], [], size) for size in sizes], 640, tile_size)
        == expected
    )


def test_choose_repeats_lengthens_only_small_datasets():
    assert heuristics.choose_repeats(280, 8, 100) == (1, None)
    assert heuristics.choose_repeats(280, 8, 24) == (1, None), "840 steps are nearly enough"
    assert heuristics.choose_repeats(1, 8, 100).pass_count == heuristics.MAX_REPEATS
    pass_count, message = heuristics.choose_repeats(30, 8, 100)
    assert pass_count == 3
    assert "3 times: 1200 steps" in message
