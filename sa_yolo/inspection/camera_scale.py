"""Derive an image's scale at a defect from a GeoTIFF's georeference or a drone's metadata."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sa_yolo.core.geodesy import compute_offset
from sa_yolo.inspection.area.scale import PlaneScale, ScaleKind
from sa_yolo.inspection.camera_geometry import (
    MIN_DEPRESSION_SINE,
    compute_camera_axes,
    compute_focal_length_px,
    compute_rays,
    get_height_above_ground,
)
from sa_yolo.inspection.positions import HEIGHT_UNCERTAINTY, get_beam_range, is_hit_by_beam, triangulate_depths
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.io.georeference import Georeference

# The standard deviations of the pitch, in degrees, and of three relative errors in a length.
_PITCH_ERROR = 1.5
_GEOREFERENCE_ERROR = 0.01
_RANGE_ERROR = 0.025
_HEIGHT_ERROR = 0.05
_GROUND_TOLERANCE = 0.15  # of the camera's height; a point within it is on the ground
_MIN_GROUND_SINE = math.sin(math.radians(10))  # the shallowest view of such a point
_RAISED_FACTOR = (1 - HEIGHT_UNCERTAINTY) ** 2  # for a defect that may be above the plane


def iterate_camera_scales(
    observations: Sequence[Observation], allow_unchecked_headings: bool
) -> Iterator[tuple[Observation, PlaneScale]]:
    """Yield the scales of a finding's `observations`, in the order of the methods of `estimate_position`."""
    for item in observations:
        if item.image.capture.georeference:
            yield item, _build_georeferenced_scale(item, Georeference(*item.image.capture.georeference))
    posed = [item for item in observations if item.image.pose]
    ranged = [item for item in posed if item.image.capture.rangefinder_target]
    for item in filter(is_hit_by_beam, ranged):
        yield item, _build_ranged_scale("rangefinder", item, get_beam_range(item), _RANGE_ERROR)
    for item, depth, error in triangulate_depths(posed, allow_unchecked_headings):
        yield item, _build_ranged_scale("triangulated", item, depth, error)
    for item in ranged:
        scale = _build_ranged_scale("rangefinder", item, get_beam_range(item), _HEIGHT_ERROR)
        yield item, scale._replace(min_factor=scale.min_factor * _RAISED_FACTOR)
    for item in posed:
        height = get_height_above_ground(item.image)
        if height and _compute_depression_sine(item) > MIN_DEPRESSION_SINE:
            homographies = [np.diag([height, height, -1]) @ matrix for matrix in _compute_ray_matrices(item.image)]
            yield item, PlaneScale("on the ground", np.array(homographies), 2 * _HEIGHT_ERROR, _RAISED_FACTOR)


def _build_georeferenced_scale(observation: Observation, georeference: Georeference) -> PlaneScale:
    """Linearize the map at the defect, which also corrects the scale distortion of a projection such as Mercator."""
    image = observation.image
    points = (observation.centre + np.array([(0, 0), (1, 0), (0, 1)]) * observation.size) / (image.width, image.height)
    centre, *others = georeference.locate_points(points)
    homography = np.eye(3)
    homography[:2, :2] = np.column_stack([compute_offset(centre, other) for other in others]) / observation.size
    return PlaneScale("georeferenced", homography[None], 2 * _GEOREFERENCE_ERROR)


def _build_ranged_scale(kind: ScaleKind, observation: Observation, depth: float, depth_error: float) -> PlaneScale:
    """Use the level plane through a point at `depth` or, for a shallow view, the plane that faces the camera.

    The point is the laser's target, at the image's centre, or else the defect.
    """
    image = observation.image
    pixel = (image.width / 2, image.height / 2) if kind == "rangefinder" else observation.centre
    matrices = _compute_ray_matrices(image)
    heights = [-depth * float(matrix[2] @ (*pixel, 1)) for matrix in matrices]
    ground_height = get_height_above_ground(image)
    is_on_ground = ground_height is not None and abs(heights[0] / ground_height - 1) <= _GROUND_TOLERANCE
    sine = _compute_depression_sine(observation)
    if min(heights) <= 0 or sine < (_MIN_GROUND_SINE if is_on_ground else MIN_DEPRESSION_SINE):
        metres_per_pixel = depth / compute_focal_length_px(image)
        homography = np.diag([metres_per_pixel, metres_per_pixel, 1])
        return PlaneScale(kind, homography[None], 2 * depth_error, is_lower_bound=True)
    homographies = [np.diag([height, height, -1]) @ matrix for height, matrix in zip(heights, matrices, strict=True)]
    return PlaneScale(kind, np.array(homographies), 2 * depth_error, 1 if is_on_ground else sine)


def _compute_ray_matrices(image: SurveyImage) -> list[np.ndarray]:
    """Return the (3, 3) map from a pixel to its ray of unit depth: for the recorded pitch, and for a displaced one."""
    pose = image.pose
    assert pose is not None
    focal_length = compute_focal_length_px(image)
    to_camera = np.array([[1, 0, -image.width / 2], [0, 1, -image.height / 2], [0, 0, focal_length]]) / focal_length
    displaced = replace(image, pose=pose._replace(pitch=pose.pitch - _PITCH_ERROR))
    return [compute_camera_axes(item).T @ to_camera for item in (image, displaced)]


def _compute_depression_sine(observation: Observation) -> float:
    return -float(compute_rays(observation.image, observation.centre[None])[0, 2])
