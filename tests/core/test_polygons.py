"""Even-odd polygons: area, filling, tracing and clipping."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.core import polygons
from sa_yolo.core.instances import Instances

SQUARE = np.float32([[0, 0], [8, 0], [8, 8], [0, 8]])


def create_random_rings(seed):
    """The rings cross themselves and each other, and extend past a 24 px image."""
    rng = np.random.default_rng(seed)
    return [rng.uniform(-4, 28, (rng.integers(3, 8), 2)).astype(np.float32) for _ in range(rng.integers(1, 4))]


@given(st.integers(0, 10_000))
def test_fill_polygons_matches_geometry(seed):
    rings = create_random_rings(seed)
    rows, columns = np.mgrid[:20, :24] + 0.5
    expected = shapely.contains_xy(polygons.convert_to_geometry(rings), columns, rows)
    np.testing.assert_array_equal(polygons.fill_polygons(rings, 24, 20), expected)


@given(st.integers(0, 10_000))
def test_trace_polygons_round_trips_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 12, 2)) < rng.random()
    np.testing.assert_array_equal(polygons.fill_polygons(polygons.trace_polygons(mask), *mask.shape[::-1]), mask)


def test_trace_polygons_interpolates_logits():
    rows, columns = np.mgrid[:20, :20] + 0.5
    rings = polygons.trace_polygons(2.2 - abs(np.hypot(rows - 10, columns - 10) - 6))
    assert len(rings) == 2
    assert polygons.compute_polygon_area(rings) == pytest.approx(np.pi * (8.2**2 - 3.8**2), rel=0.01)


@given(st.integers(0, 10_000))
def test_clip_polygons_keeps_only_interior(seed):
    rings = create_random_rings(seed)
    expected = np.zeros((24, 24), bool)
    expected[3:20, 5:16] = polygons.fill_polygons(rings, 24, 24)[3:20, 5:16]
    clipped = polygons.clip_polygons(rings, (5, 3, 16, 20))
    np.testing.assert_array_equal(polygons.fill_polygons(clipped, 24, 24), expected)


def test_area_px_subtracts_holes():
    column = polygons.create_polygon_column([[SQUARE, SQUARE / 4 + 1, SQUARE + 9], None])
    instances = Instances(np.zeros((2, 4), np.float32), np.zeros(2, np.int64), polygons=column)
    np.testing.assert_array_equal(instances.area_px, [124, np.nan])


@pytest.mark.parametrize("value", [[[1, 2, 3]], [[[0, 0], [1, 1]]], [[[0, 0], [1, 1], [2, None]]], 3])
def test_deserialize_polygons_rejects_malformed_rings(value):
    with pytest.raises((ValueError, TypeError)):
        polygons.deserialize_polygons(value)
