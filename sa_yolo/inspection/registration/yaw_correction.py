"""Verify each image's recorded yaw against its overlaps with other images, and correct large errors.

Two overlapping images give the camera's translation in image coordinates, and their locations give it in world
coordinates. The angle between the two is the yaw, and the ratio of their lengths gives the height above the ground.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sa_yolo.core.geodesy import compute_offset
from sa_yolo.inspection.camera_geometry import MIN_DEPRESSION_SINE, compute_rays
from sa_yolo.inspection.survey import SurveyImage

_MIN_BASELINE = 6.0  # in metres; below it, GPS error dominates the direction
_MIN_POINT_COUNT = 8
_YAW_TOLERANCE = 15.0  # in degrees; a smaller error is within the estimate's own
_MAX_RELATIVE_RESIDUAL = 0.25  # as a fraction of the translation


class ImageOverlap(NamedTuple):
    """Two images that show the same scene."""

    first: SurveyImage
    second: SurveyImage
    points: np.ndarray  # (2, n, 2): a sample of the matched keypoints, in the first and the second image


def correct_headings(overlaps: Iterable[ImageOverlap]) -> None:
    """Set `is_heading_checked`, `heading_error` and `ground_distance` where possible, and correct each `pose`."""
    # Each estimate is a complex number: its argument is the yaw correction, and its modulus is the height.
    estimates: dict[SurveyImage, list[complex]] = defaultdict(list)
    for overlap in overlaps:
        for image, estimate in _estimate_corrections(overlap).items():
            estimates[image].append(estimate)

    for image, image_estimates in estimates.items():
        assert image.pose is not None
        rotations = np.angle(image_estimates, deg=True)
        differences = (rotations[:, None] - rotations + 180) % 360 - 180
        is_consistent = np.abs(differences) <= _YAW_TOLERANCE
        consensus_index = is_consistent.sum(axis=1).argmax()
        if is_consistent[consensus_index].mean() <= 0.5:
            continue
        error = (
            float(
                rotations[consensus_index]
                + np.median(differences[is_consistent[consensus_index], consensus_index])
                + 180
            )
            % 360
            - 180
        )
        image.is_heading_checked = True
        image.ground_distance = round(statistics.median(map(abs, image_estimates)), 2)
        if abs(error) > _YAW_TOLERANCE:
            image.heading_error = 180.0 if abs(error) > 180 - _YAW_TOLERANCE else round(error, 1)
            image.pose = image.pose._replace(yaw=image.pose.yaw - image.heading_error)


def _estimate_corrections(overlap: ImageOverlap) -> dict[SurveyImage, complex]:
    first, second = overlap.first, overlap.second
    if not (first.pose and second.pose and first.location and second.location):
        return {}
    baseline = complex(*compute_offset(first.location, second.location))
    rays = np.array([compute_rays(first, overlap.points[0]), compute_rays(second, overlap.points[1])])
    rays = rays[:, (rays[..., 2] < -MIN_DEPRESSION_SINE).all(axis=0)]
    if abs(baseline) < _MIN_BASELINE or rays.shape[1] < _MIN_POINT_COUNT:
        return {}

    # Each point on the ground plane, relative to the camera's nadir, in units of the camera's height.
    first_points, second_points = (rays[..., 0] + 1j * rays[..., 1]) / -rays[..., 2]
    design_matrix = np.column_stack([second_points, np.ones(len(second_points))])
    coefficients = np.linalg.lstsq(design_matrix, first_points)[0]
    residuals = np.abs(design_matrix @ coefficients - first_points)
    is_inlier = residuals <= np.median(residuals)  # outliers may be treetops
    # Fit a similarity transform from the second camera's points to the first's. Its translation is the camera's.
    rotation, translation = np.linalg.lstsq(design_matrix[is_inlier], first_points[is_inlier])[0].tolist()
    if not np.median(residuals) < _MAX_RELATIVE_RESIDUAL * abs(translation):
        return {}
    estimate = baseline / translation
    return {first: estimate, second: estimate * rotation}
