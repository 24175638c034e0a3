"""Pinhole camera geometry. World directions are (east, north, up)."""

import math

import numpy as np

from sa_yolo.core.geodesy import LatLon, apply_offset, compute_offset
from sa_yolo.inspection.survey import SurveyImage
from sa_yolo.io.georeference import Georeference

MIN_DEPRESSION_SINE = math.sin(math.radians(35))  # a shallower ray hits the ground too far behind the object
_MIN_FOOTPRINT_SINE = 0.1  # limits the footprint of a lens that sees the horizon
_CORNERS = ((0, 0), (1, 0), (1, 1), (0, 1))
_MIN_HEIGHT = 3.0  # in metres; below it, the height above takeoff is a poor estimate of the height above ground


def compute_camera_axes(image: SurveyImage) -> np.ndarray:
    """Return the camera's right, down and forward axes as rows. `image.pose` must not be None."""
    assert image.pose is not None
    yaw, pitch, roll = np.radians(image.pose[:3]).tolist()
    forward = np.array([math.sin(yaw) * math.cos(pitch), math.cos(yaw) * math.cos(pitch), math.sin(pitch)])
    right = np.array([math.cos(yaw), -math.sin(yaw), 0])
    down = np.cross(forward, right)
    cos, sin = math.cos(roll), math.sin(roll)
    return np.array([cos * right + sin * down, cos * down - sin * right, forward])


def compute_focal_length_px(image: SurveyImage) -> float:
    assert image.pose is not None
    return image.pose.focal_length * max(image.width, image.height)


def compute_rays(image: SurveyImage, pixels: np.ndarray) -> np.ndarray:
    """Return the (N, 3) unit world directions of (N, 2) `pixels`."""
    from_centre = (pixels - (image.width / 2, image.height / 2)) / compute_focal_length_px(image)
    rays = np.column_stack([from_centre, np.ones(len(pixels))]) @ compute_camera_axes(image)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def get_height_above_ground(image: SurveyImage) -> float | None:
    """Return the height estimated from overlapping images, or else the height above takeoff, in metres."""
    height = image.ground_distance or image.capture.height_above_takeoff
    return height if height is not None and height >= _MIN_HEIGHT else None


def get_rangefinder_target(image: SurveyImage) -> LatLon | None:
    """Return the location that a laser rangefinder measured at the image's centre."""
    target = image.capture.rangefinder_target
    return (target[0], target[1]) if target else None


def compute_footprint(image: SurveyImage) -> list[LatLon] | None:
    """Return the ground locations of the image's corners, or None unless it is georeferenced or nadir."""
    if image.capture.georeference:
        return Georeference(*image.capture.georeference).locate_points(_CORNERS)
    height = get_height_above_ground(image)
    if image.location is None or height is None or not image.is_nadir:
        return None
    rays = compute_rays(image, np.multiply(_CORNERS, (image.width, image.height)))
    offsets = rays[:, :2] * height / np.maximum(-rays[:, 2:], _MIN_FOOTPRINT_SINE)
    return [apply_offset(image.location, offset) for offset in offsets]


def is_in_horizontal_view(image: SurveyImage, location: LatLon | None) -> bool:
    """Return whether the bearing of `location` is within the field of view of a camera that is not nadir."""
    if location is None or image.location is None or image.pose is None or image.is_nadir:
        return False
    bearing = math.degrees(math.atan2(*compute_offset(image.location, location)))
    half_angle = math.degrees(math.atan2(image.width / 2, compute_focal_length_px(image)))
    return abs((bearing - image.pose.yaw + 180) % 360 - 180) <= half_angle
