"""Estimate a finding's position and physical size from its observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sa_yolo.core.geodesy import LatLon, apply_offset, compute_distance, compute_offset
from sa_yolo.inspection.camera_geometry import (
    MIN_DEPRESSION_SINE,
    compute_camera_axes,
    compute_focal_length_px,
    compute_rays,
    get_height_above_ground,
    get_rangefinder_target,
)
from sa_yolo.inspection.survey import Observation, Position, PositionKind
from sa_yolo.io.georeference import Georeference

GPS_ERROR = 2.5  # metres, without RTK
_POSE_ERROR = math.radians(3)
_MIN_BASELINE = 4.0  # metres between two cameras
_MIN_RAY_ANGLE = math.radians(10)  # between two rays
_MAX_RAY_COUNT = 40  # a longer track is subsampled
_MAX_RANGE = 300.0  # metres
HEIGHT_UNCERTAINTY = 0.5  # an object's possible height in a single view, as a fraction of the camera's
_BEAM_TOLERANCE = 0.02  # between the laser beam and the image's centre, as a fraction of the image's size
_RANGEFINDER_ERROR = 0.05  # of the range, for an object that the beam hits
_BOX_ERROR = 0.1  # as a fraction of the box's size


class _CameraRay(NamedTuple):
    observation: Observation
    camera: np.ndarray  # (east, north, up) in metres, relative to the best observation's camera location
    direction: np.ndarray


class _RayIntersection(NamedTuple):
    camera_rays: list[_CameraRay]  # without outliers
    point: np.ndarray
    uncertainty: float  # horizontal, in metres
    range_error: float  # as a fraction of the first ray's range


def estimate_position(observations: Sequence[Observation], allow_unchecked_headings: bool = True) -> Position:
    """Estimate a position by the first method that applies.

    The methods are a georeference, a laser beam that hits the box, triangulation, a laser beam beside the box,
    intersection with the ground, and the camera's location.

    Args:
        observations: The finding's observations, best first.
        allow_unchecked_headings: Whether to use an unverified yaw. Pass False if another image's yaw was wrong.
    """
    geotagged = [observation for observation in observations if observation.image.location]
    if not geotagged:
        return Position()
    for observation in geotagged:
        if observation.image.capture.georeference:
            return _locate_in_orthomosaic(observation, Georeference(*observation.image.capture.georeference))
    ranged = [observation for observation in geotagged if observation.image.capture.rangefinder_target]
    for observation in ranged:
        if is_hit_by_beam(observation):
            return _locate_by_rangefinder(observation, _RANGEFINDER_ERROR)
    origin = geotagged[0].image.location
    assert origin is not None
    camera_rays = _build_camera_rays(geotagged, origin, allow_unchecked_headings)
    return (
        _triangulate_position(camera_rays, origin)
        # A beam beside the box may have passed the structure, and hit the ground behind it.
        or (_locate_by_rangefinder(min(ranged, key=get_beam_range), HEIGHT_UNCERTAINTY) if ranged else None)
        or _intersect_ground(camera_rays, origin)
        or Position("camera", *origin)
    )


def triangulate_depths(
    observations: Sequence[Observation], allow_unchecked_headings: bool
) -> list[tuple[Observation, float, float]]:
    """Return the observations whose rays meet, each with that point's depth in metres and its relative error."""
    origin = next(filter(None, (observation.image.location for observation in observations)), None)
    result = origin and _intersect_rays(_build_camera_rays(observations, origin, allow_unchecked_headings))
    if not result:
        return []
    return [
        (observation, float((result.point - camera) @ compute_camera_axes(observation.image)[2]), result.range_error)
        for observation, camera, _ in result.camera_rays
    ]


def _build_camera_rays(
    observations: Sequence[Observation], origin: LatLon, allow_unchecked_headings: bool
) -> list[_CameraRay]:
    posed = [
        item
        for item in observations
        if item.image.location and item.image.pose and (allow_unchecked_headings or item.image.is_heading_checked)
    ]
    return [_build_camera_ray(observation, origin) for observation in posed[:: max(1, len(posed) // _MAX_RAY_COUNT)]]


def _locate_in_orthomosaic(observation: Observation, georeference: Georeference) -> Position:
    image = observation.image
    offsets = np.array([(0, 0), (-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5)]) * observation.size
    centre, left, right, top, bottom = georeference.locate_points(
        (observation.centre + offsets) / (image.width, image.height)
    )
    size = [compute_distance(left, right), compute_distance(top, bottom)]
    return _create_position("georeferenced", centre, GPS_ERROR, [*size, max(size) * _BOX_ERROR])


def is_hit_by_beam(observation: Observation) -> bool:
    image_size = np.array([observation.image.width, observation.image.height])
    max_offset = observation.size / 2 + _BEAM_TOLERANCE * image_size
    return bool((np.abs(observation.centre - image_size / 2) <= max_offset).all())


def get_beam_range(observation: Observation) -> float:
    assert observation.image.capture.rangefinder_target is not None
    return observation.image.capture.rangefinder_target[2]


def _locate_by_rangefinder(observation: Observation, range_error: float) -> Position:
    """Return the point of the box's ray at the target's depth. `range_error` is a fraction of that depth."""
    image = observation.image
    target = get_rangefinder_target(image)
    assert target is not None
    assert image.location is not None
    depth = get_beam_range(observation)
    if image.pose is None:  # with digital zoom, the field of view is unknown
        uncertainty = math.hypot(GPS_ERROR, _POSE_ERROR * depth, range_error * depth)
        return Position("rangefinder", *target, round(uncertainty, 1))
    camera_ray = _build_camera_ray(observation, image.location)
    forward = compute_camera_axes(image)[2]
    displacement = camera_ray.direction * depth / (camera_ray.direction @ forward)
    from_target = displacement - forward * depth
    # A nadir camera's unverified yaw may put the object on the opposite side of the target.
    yaw_error = 2 * math.hypot(*from_target[:2]) if image.is_nadir and not image.is_heading_checked else 0
    uncertainty = math.hypot(GPS_ERROR, _POSE_ERROR * depth, range_error * math.hypot(*displacement[:2]), yaw_error)
    size = _estimate_size([camera_ray], [displacement], range_error)
    return _create_position("rangefinder", apply_offset(target, from_target), uncertainty, size)


def _build_camera_ray(observation: Observation, origin: LatLon) -> _CameraRay:
    image = observation.image
    assert image.location is not None
    height = image.capture.height_above_takeoff if image.capture.altitude is None else image.capture.altitude
    camera = np.append(compute_offset(origin, image.location), math.nan if height is None else height)
    return _CameraRay(observation, camera, compute_rays(image, observation.centre[None])[0])


def _triangulate_position(camera_rays: list[_CameraRay], origin: LatLon) -> Position | None:
    intersection = _intersect_rays(camera_rays)
    if intersection is None:
        return None
    camera_rays, point, uncertainty, range_error = intersection
    size = _estimate_size(camera_rays, [point - camera_ray.camera for camera_ray in camera_rays], range_error)
    return _create_position("triangulated", apply_offset(origin, point), uncertainty, size)


def _intersect_rays(camera_rays: list[_CameraRay]) -> _RayIntersection | None:
    """Return the least-squares intersection of the rays. Outliers, whose metadata is wrong, are removed in turn."""
    camera_rays = [camera_ray for camera_ray in camera_rays if math.isfinite(camera_ray.camera[2])]
    min_ray_count = max(2, len(camera_rays) // 2 + 1)
    while len(camera_rays) >= min_ray_count:
        cameras = np.array([camera_ray.camera for camera_ray in camera_rays])
        directions = np.array([camera_ray.direction for camera_ray in camera_rays])
        angle = math.acos(np.clip((directions @ directions.T).min(), -1, 1))
        if angle < _MIN_RAY_ANGLE or np.linalg.norm(np.ptp(cameras, axis=0)) < _MIN_BASELINE:
            return None
        projectors = np.eye(3) - directions[:, :, None] * directions[:, None]  # onto each ray's normal plane
        inverse = np.linalg.pinv(projectors.sum(axis=0))
        point = inverse @ np.einsum("nij,nj->i", projectors, cameras)
        ranges = np.einsum("ni,ni->n", point - cameras, directions)
        residuals = np.linalg.norm(np.einsum("nij,nj->ni", projectors, point - cameras), axis=1)
        errors = np.hypot(GPS_ERROR, _POSE_ERROR * ranges)
        normalized_residuals = np.where((ranges > 0.5) & (ranges < _MAX_RANGE), residuals / errors, np.inf)
        if normalized_residuals.max() > 1.5:
            del camera_rays[int(normalized_residuals.argmax())]
            continue
        # The common GPS bias does not average out. The independent error grows as the rays become parallel.
        independent_error = max(errors.mean() / 2, residuals.max())
        uncertainty = math.hypot(GPS_ERROR, 2 * independent_error * math.sqrt(inverse[0, 0] + inverse[1, 1]))
        range_error = independent_error * math.sqrt(directions[0] @ inverse @ directions[0]) / ranges[0]
        return _RayIntersection(camera_rays, point, uncertainty, range_error)
    return None


def _intersect_ground(camera_rays: list[_CameraRay], origin: LatLon) -> Position | None:
    """Return the intersection of the steepest ray with level ground, preferring rays with a verified yaw."""
    usable = [
        camera_ray
        for camera_ray in camera_rays
        if camera_ray.direction[2] < -MIN_DEPRESSION_SINE and get_height_above_ground(camera_ray.observation.image)
    ]
    if not usable:
        return None
    camera_ray = min(
        usable, key=lambda camera_ray: (not camera_ray.observation.image.is_heading_checked, camera_ray.direction[2])
    )
    image = camera_ray.observation.image
    displacement = camera_ray.direction * (get_height_above_ground(image) or 0) / -camera_ray.direction[2]
    horizontal_distance = math.hypot(*displacement[:2])
    # With an unverified yaw, the object may be on the opposite side of the camera.
    horizontal_error = horizontal_distance * (HEIGHT_UNCERTAINTY if image.is_heading_checked else 2)
    uncertainty = math.hypot(GPS_ERROR, _POSE_ERROR * np.linalg.norm(displacement), horizontal_error)
    size = _estimate_size([camera_ray], [displacement], HEIGHT_UNCERTAINTY)
    return _create_position("on the ground", apply_offset(origin, camera_ray.camera + displacement), uncertainty, size)


def _estimate_size(camera_rays: list[_CameraRay], displacements: list[np.ndarray], range_error: float) -> list[float]:
    """Return the width, the height and their uncertainty, from the first ray's aspect ratio and the median area."""
    sizes = []
    for camera_ray, displacement in zip(camera_rays, displacements, strict=True):
        image = camera_ray.observation.image
        corners = np.reshape(camera_ray.observation.corrected_box, (2, 2))
        sizes.append(
            np.maximum(corners[1] - corners[0], 1)
            * (displacement @ compute_camera_axes(image)[2])
            / compute_focal_length_px(image)
        )
    areas = np.prod(sizes, axis=1)
    size = sizes[0] * math.sqrt(np.median(areas) / areas[0])
    return [*size.tolist(), float(size.max()) * math.hypot(range_error, _BOX_ERROR)]


def _create_position(kind: PositionKind, location: LatLon, uncertainty: float, size: list[float]) -> Position:
    width, height, size_error = (round(value, 3) for value in size)
    return Position(
        kind, round(location[0], 7), round(location[1], 7), round(uncertainty, 1), width, height, size_error
    )
