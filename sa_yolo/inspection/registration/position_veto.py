"""Reject matches between cameras that are too far apart to have seen one object, such as at adjacent towers."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sa_yolo.core.geodesy import LatLon, compute_distance, compute_offset
from sa_yolo.inspection.camera_geometry import compute_focal_length_px, compute_rays, get_rangefinder_target
from sa_yolo.inspection.positions import estimate_position
from sa_yolo.inspection.registration.alignment import Alignment
from sa_yolo.inspection.survey import Observation, SurveyImage

# Horizontal distances between cameras, in metres. Only the cameras' poses can justify exceeding the first two.
_MAX_PAIR_DISTANCE = 40.0  # of two views that are similar enough to register
_MAX_GROUP_DISTANCE = 60.0  # of any two views of one object
MAX_CAMERA_DISTANCE = 100.0
_POSITION_ERROR = 10.0
_RELATIVE_ERROR = 0.25  # of a baseline that is predicted from poses
_MAX_RANGE = 200.0


class _ImagePoint(NamedTuple):
    image: SurveyImage
    position: np.ndarray
    size: float  # of an object there, in pixels


def may_overlap(first: SurveyImage, second: SurveyImage) -> bool:
    """Return whether the cameras' positions allow an overlap, before the images are aligned."""
    distance = _compute_camera_distance(first, second)
    if distance <= _MAX_PAIR_DISTANCE or _share_rangefinder_target(first, second):
        return True
    if distance > MAX_CAMERA_DISTANCE or first.pose is None or second.pose is None:
        return False
    if _has_ground_plane(first) and _has_ground_plane(second):
        return _is_within_reach(distance, *(_ImagePoint(image, np.zeros(2), 1) for image in (first, second)))
    return True


def is_alignment_plausible(first: SurveyImage, second: SurveyImage, alignment: Alignment) -> bool:
    """Return whether the change of viewpoint that `alignment` shows accounts for the distance between the cameras."""
    distance = _compute_camera_distance(first, second)
    if distance <= _MAX_PAIR_DISTANCE or _share_rangefinder_target(first, second):
        return True
    centre = np.array([first.width, first.height]) / 2
    if _has_ground_plane(first) and _has_ground_plane(second):
        # The first camera is above its image's centre, so this needs no yaw, which is often wrong at nadir.
        below_first = Alignment(alignment.homography).project_point(centre).position
        return _is_within_reach(distance, _ImagePoint(first, centre, 1), _ImagePoint(second, below_first, 1))
    point = alignment.first.mean(axis=0) if len(alignment.first) else centre
    projection = alignment.project_point(point)
    return _do_rays_meet(_ImagePoint(first, point, 1), _ImagePoint(second, projection.position, projection.scale))


def may_be_one_object(first_group: Iterable[Observation], second_group: Iterable[Observation]) -> bool:
    """Return whether two groups can merge. A chain of matches, or an image without GPS, must not join two towers."""
    distances = []
    for first in first_group:
        for second in second_group:
            distance = _compute_camera_distance(first.image, second.image)
            if _has_measured_position(first.image) and _has_measured_position(second.image):
                distance = 0 if _do_positions_agree(first, second) else math.inf
            elif distance > _MAX_PAIR_DISTANCE and _is_distance_explained(distance, first, second):
                distance = 0
            if distance > _MAX_GROUP_DISTANCE:
                return False
            distances.append(distance)
    return min(distances, default=0) <= _MAX_PAIR_DISTANCE


def get_camera_location(image: SurveyImage) -> LatLon | None:
    """Return the camera's location. An orthomosaic has none, because its `location` is the raster's centre."""
    return None if image.capture.georeference else image.location


def _compute_camera_distance(first: SurveyImage, second: SurveyImage) -> float:
    """Return the distance in metres, or 0 if it is unknown."""
    first_location, second_location = get_camera_location(first), get_camera_location(second)
    return compute_distance(first_location, second_location) if first_location and second_location else 0.0


def _share_rangefinder_target(first: SurveyImage, second: SurveyImage) -> bool:
    first_target, second_target = get_rangefinder_target(first), get_rangefinder_target(second)
    return bool(first_target and second_target and compute_distance(first_target, second_target) <= 2 * _POSITION_ERROR)


def _has_measured_position(image: SurveyImage) -> bool:
    return image.location is not None and bool(image.capture.georeference or image.capture.rangefinder_target)


def _do_positions_agree(*observations: Observation) -> bool:
    first, second = (estimate_position([observation]) for observation in observations)
    tolerance = _POSITION_ERROR + (first.uncertainty or 0) + (second.uncertainty or 0)
    return not (first.location and second.location) or compute_distance(first.location, second.location) <= tolerance


def _has_ground_plane(image: SurveyImage) -> bool:
    return image.is_nadir and image.capture.height_above_takeoff is not None


def _is_distance_explained(distance: float, *observations: Observation) -> bool:
    points = [
        _ImagePoint(observation.image, observation.centre, math.sqrt(observation.size.prod()))
        for observation in observations
    ]
    if all(_has_ground_plane(point.image) for point in points):
        return _is_within_reach(distance, *points)
    return _do_rays_meet(*points)


def _is_within_reach(distance: float, *points: _ImagePoint) -> bool:
    """Return whether two nadir cameras `distance` apart can see one ground point at `points`, with any yaw."""
    reach = 0.0
    for image, position, _ in points:
        east, north, up = compute_rays(image, position[None])[0]
        reach += max(image.capture.height_above_takeoff or 0, 10) * math.hypot(east, north) / max(-up, 0.1)
    return distance <= _POSITION_ERROR + (1 + _RELATIVE_ERROR) * reach


def _do_rays_meet(first: _ImagePoint, second: _ImagePoint) -> bool:
    """Return whether the two rays reach one point in plan view, at ranges that agree with its apparent sizes."""
    first_location, second_location = first.image.location, second.image.location
    if not (first.image.pose and second.image.pose and first_location and second_location and second.size > 0):
        return False
    first_ray, second_ray = (compute_rays(image, position[None])[0, :2] for image, position, _ in (first, second))
    first_range, second_range = (compute_focal_length_px(image) / size for image, _, size in (first, second))
    # The predicted baseline for each metre of the farther camera's range.
    direction = (first_range * first_ray - second_range * second_ray) / max(first_range, second_range)
    baseline = compute_offset(first_location, second_location)
    farther_range = np.clip(direction @ baseline / max(direction @ direction, 1e-9), 0, _MAX_RANGE)
    error = math.hypot(*(farther_range * direction - baseline))
    return error <= _POSITION_ERROR + _RELATIVE_ERROR * math.hypot(*baseline)
