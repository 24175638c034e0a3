"""Conversions between degrees and metres."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.core.geodesy import SpatialIndex, apply_offset, compute_distance, compute_grid_cell, compute_offset


@given(st.floats(-80, 80), st.floats(-180, 180), st.floats(-90, 90), st.floats(-90, 90))
def test_offset_round_trips_and_spatial_index_matches_distance(latitude, longitude, east, north):
    origin = (latitude, longitude)
    location = apply_offset(origin, np.array([east, north]))
    np.testing.assert_allclose(compute_offset(origin, location), [east, north], atol=1e-6)
    spatial_index = SpatialIndex(60)
    spatial_index.add_location(7, location)
    if abs(compute_distance(origin, location) - 60) > 1:
        assert spatial_index.find_neighbours(origin) == [7] * (compute_distance(origin, location) < 60)


@pytest.mark.parametrize(("offset", "expected"), [(0, (2783, 5565)), (0.5, (2784, 5566))])
def test_compute_grid_cell_applies_offsets(offset, expected):
    assert compute_grid_cell((1.0003, 2.0002), 40, offset, offset) == expected
