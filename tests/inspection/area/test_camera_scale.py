"""Areas in square metres from synthetic drone metadata and georeferences."""

import math

import numpy as np
import pytest

from sa_yolo.core.geodesy import apply_offset
from sa_yolo.core.polygons import compute_polygon_area, compute_polygon_bounds
from sa_yolo.inspection.camera_scale import iterate_camera_scales
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.io.camera import CameraPose, CaptureMetadata
from tests.inspection.area.support import SIZE, create_rectangle, create_stain

ORIGIN = (46.5, 7.25)
GROUND_RING = create_stain(centre=(0.5, 1), radius=1.5)  # east and north, in metres
GROUND_AREA = compute_polygon_area([GROUND_RING])


def create_observation(ring, capture, pose=None):
    image = SurveyImage("a.jpg", *SIZE, capture=capture, pose=pose)
    return Observation(image, "oil", tuple(compute_polygon_bounds([ring]).tolist()), 0.9, polygons=[ring])


def photograph_stain(depression, height=20.0, takeoff_height=0.0, has_range=False, camera_east=0.0):
    """Look north at the origin, `depression` degrees downward."""
    sin, cos = math.sin(math.radians(depression)), math.cos(math.radians(depression))
    camera = np.array([camera_east, -height * cos / sin])
    east, north = (GROUND_RING - camera).T
    depths = north * cos + height * sin
    ring = np.column_stack([east, height * cos - north * sin]) / depths[:, None] * SIZE[0] + np.divide(SIZE, 2)
    capture = CaptureMetadata(None, *apply_offset(ORIGIN, camera), height_above_takeoff=height - takeoff_height)
    capture = capture._replace(rangefinder_target=(*ORIGIN, height / sin) if has_range else None)
    return create_observation(ring.astype(np.float32), capture, CameraPose(0, -depression, 0, 1.0))


def measure_observations(*observations):
    observation, scale = next(iterate_camera_scales(observations, allow_unchecked_headings=True))
    return scale.kind, scale.measure_area(observation.region)


@pytest.mark.parametrize(
    ("options", "expected_kind"),
    [
        ({"depression": 90}, "on the ground"),
        ({"depression": 40}, "on the ground"),
        ({"depression": 20, "has_range": True}, "rangefinder"),
        ({"depression": 50, "has_range": True, "takeoff_height": -30}, "rangefinder"),
    ],
)
def test_oblique_polygon_is_projected_onto_ground(options, expected_kind):
    kind, area = measure_observations(photograph_stain(**options))
    assert (kind, area.value) == (expected_kind, pytest.approx(GROUND_AREA, rel=1e-3))
    assert area.low < GROUND_AREA < area.high


def test_triangulation_finds_raised_surface():
    kind, area = measure_observations(*(photograph_stain(60, takeoff_height=-15, camera_east=x) for x in (-6, 6)))
    assert (kind, area.value) == ("triangulated", pytest.approx(GROUND_AREA, rel=0.03))


def test_shallow_view_of_unknown_surface_is_lower_bound():
    _, area = measure_observations(photograph_stain(20, takeoff_height=-30, has_range=True))
    assert (area.value, area.high) == (pytest.approx(GROUND_AREA * math.sin(math.radians(20)), rel=0.05), None)
    assert not list(iterate_camera_scales([photograph_stain(20)], allow_unchecked_headings=True))


@pytest.mark.parametrize(
    ("georeference", "expected"),
    [
        (("EPSG:32632", 64, 0, 5e5, 0, -48, 5e6), 100),
        (("EPSG:32632", 64, 24, 5e5, 0, -48, 5e6), 100),  # sheared
        (("EPSG:3857", 64, 0, 0, 0, -48, 8399738), 25),  # at 60 degrees north, Mercator doubles lengths
    ],
)
def test_georeference_gives_ground_area(georeference, expected):
    observation = create_observation(create_rectangle(50, 50, 150, 150), CaptureMetadata(georeference=georeference))
    kind, area = measure_observations(observation)
    assert (kind, area.value) == ("georeferenced", pytest.approx(expected, rel=0.01))
