"""Area ratios of regions in two registered images."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_yolo.core.polygons import clip_polygons, compute_polygon_bounds, fill_polygons, project_polygons
from sa_yolo.inspection.area.growth import AreaRatio, combine_ratios, compare_regions, find_connected_parts
from sa_yolo.inspection.area.pixel_change import compare_pixels
from sa_yolo.inspection.area.region import Region
from tests.inspection.area.support import SIZE, create_rectangle, create_stain

IDENTITY = np.eye(3)


def create_region(*rings):
    rings = clip_polygons(list(rings), (0, 0, *SIZE))
    return Region(compute_polygon_bounds(rings), rings, SIZE)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0.3, 3), st.floats(-3, 3), st.floats(0.7, 1.3), st.floats(-4e-4, 4e-4), st.sampled_from([1, -2]))
def test_ratio_is_independent_of_view(factor, angle, zoom, tilt, homogeneous_scale):
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
    centre = np.array([[1, 0, 320], [0, 1, 240], [0, 0, 1]])
    homography = centre @ [[cos, -sin, 0], [sin, cos, 0], [tilt, 0, 1]] @ np.linalg.inv(centre)
    later = create_region(*project_polygons([create_stain(factor)], homography))
    ratio = compare_regions(create_region(create_stain()), later, homography * homogeneous_scale)
    assert ratio.value == pytest.approx(factor, rel=0.02)
    assert ratio.low < factor < ratio.high


@pytest.mark.parametrize(("factor", "expected"), [(1.5, "larger"), (1.1, "no clear change"), (0.6, "smaller")])
def test_change_requires_interval_to_exclude_one(factor, expected):
    regions = create_region(create_stain()), create_region(create_stain(factor))
    assert compare_regions(*regions, IDENTITY).change == expected
    assert compare_regions(*regions, IDENTITY, registration_error=0.3).change == "no clear change"


def test_one_pixel_on_thin_streak_is_no_change():
    ratio = compare_regions(*(create_region(create_rectangle(50, 50, 300, bottom)) for bottom in (52, 53)), IDENTITY)
    assert (ratio.value, ratio.change) == (1.5, "no clear change")


@pytest.mark.parametrize(("earlier_shift", "later_shift"), [(0, 320), (320, 0), (300, 340)])
def test_part_beyond_border_is_no_change(earlier_shift, later_shift):
    earlier, later = (create_region(create_stain() + np.array([shift, 0])) for shift in (earlier_shift, later_shift))
    ratio = compare_regions(earlier, later, np.array([[1, 0, later_shift - earlier_shift], [0, 1, 0], [0, 0, 1]]))
    assert ratio.value == pytest.approx(1, rel=1e-3)
    assert (ratio.high is None, later.area.high is None) == (later_shift > 0,) * 2


@pytest.mark.parametrize(("right", "expected"), [(200, "larger"), (50, "no clear change")])
def test_cut_mask_can_grow_but_not_shrink(right, expected):
    earlier, later = (create_region(create_rectangle(0, 100, x, 200)) for x in (100, right))
    assert compare_regions(earlier, later, IDENTITY).change == expected


def test_mask_outside_other_image_has_no_ratio():
    region = create_region(create_stain())
    assert compare_regions(region, region, np.array([[1, 0, 900], [0, 1, 0], [0, 0, 1]])) is None


@pytest.mark.parametrize("polygons", [None, [], [np.float32([[0, 0], [5, 5], [9, 9]])]])
def test_box_is_compared_with_box_of_mask(polygons):
    mask = create_region(create_stain())
    box = Region(mask.box, polygons, SIZE)
    assert box.area.value > 1.5 * mask.area.value
    assert box.area.low is None
    assert compare_regions(mask, box, IDENTITY) == compare_regions(box, mask, IDENTITY) == AreaRatio(1.0)


def test_spread_widens_interval_and_masks_take_precedence():
    agreeing, spread = ([AreaRatio(value, 1.2, True) for value in values] for values in ([1.4] * 3, [1, 1.4, 2]))
    assert combine_ratios([*agreeing, *[AreaRatio(5)] * 4]) == pytest.approx(agreeing[0])
    assert (combine_ratios(spread).value, combine_ratios(spread).change) == (1.4, "no clear change")


def test_parts_of_one_leak_are_connected_without_neighbour():
    whole, left, right, neighbour = (
        create_region(create_rectangle(x1, 100, x2, 200)) for x1, x2 in ((10, 210), (10, 110), (100, 210), (205, 300))
    )
    assert find_connected_parts([whole, neighbour], [left, neighbour, right], IDENTITY) == ([0], [0, 2])
    assert compare_regions(whole, Region.from_parts([left, right]), IDENTITY).value == 1


def test_displaced_mask_is_no_clear_change():
    regions = create_region(create_stain()), create_region(create_stain(1.5, centre=(380, 240)))
    assert compare_regions(*regions, IDENTITY).change == "no clear change"


def compare_stain_pixels(later_colour, later_factor, image_scale=1):
    images = []
    for colour, factor in ((90, 1), (later_colour, later_factor)):
        images.append(np.full((*SIZE[::-1], 3), 180, np.uint8))
        images[-1][fill_polygons([create_stain(factor)], *SIZE)] = colour
    images[0] = cv2.resize(images[0], None, fx=image_scale, fy=image_scale, interpolation=cv2.INTER_AREA)
    return compare_pixels([create_region(create_stain(factor)) for factor in (1, later_factor)], images, IDENTITY)


@pytest.mark.parametrize(("colour", "factor", "image_scale"), [(20, 1, 1), (130, 1, 1), (90, 1.5, 0.5), (90, 0.6, 1)])
def test_pixel_ratio_follows_extent_and_not_darkness(colour, factor, image_scale):
    assert compare_stain_pixels(colour, factor, image_scale).value == pytest.approx(factor, rel=0.12)
