"""Estimate the homography between two images of the same scene."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.features import MIN_MATCH_COUNT, match_features, normalize_local_contrast
from sa_yolo.inspection.registration.patches import compute_determinant
from sa_yolo.inspection.registration.scene import THUMBNAIL_SIDE, Scene
from sa_yolo.inspection.registration.thumbnails import compute_agreement

_PLANE_TOLERANCE = 0.012  # as a fraction of the long side
_NEAREST_MATCH_COUNT = 6  # the matches that determine a point's parallax
_MAX_SCALE_RATIO = 5
_MIN_AGREEMENT = 0.65
# Parallax changes the appearance of trees, and the nadir pairs of a mapping flight are known to overlap.
_MIN_NADIR_AGREEMENT = 0.25
# Where people or parallax lower the agreement, matches that spread over this fraction of an image confirm it.
_MIN_SPREAD = 0.15
_MIN_SPREAD_AGREEMENT = 0.4
_MIN_PLANAR_AGREEMENT = 0.8
_MIN_FIXED_AGREEMENT = 0.75
_CORNER_COUNT = 30
_MIN_CORNER_COUNT = 8  # fewer determine only a translation
_MAX_FLOW_RESIDUAL = 0.3  # the median, in thumbnail pixels
_RIGID_AREA_ERROR = 0.02  # of an alignment without keypoints
_BOX_REACH = 0.6  # from a box's centre, in box sizes
_MAX_RESIDUAL_RATIO = 3.0  # a match whose residual exceeds this multiple of the median is an outlier
_NO_POINTS = np.zeros((0, 2))
_NO_SHIFT = np.zeros(2)


class PointProjection(NamedTuple):
    """The predicted position in the second image of a point in the first."""

    position: np.ndarray
    jacobian: np.ndarray  # (2, 2), of the homography at the point
    uncertainty: float  # in pixels of the second image
    parallax: np.ndarray = _NO_SHIFT  # the part of `position` that the nearest matches added to the homography's

    @property
    def scale(self) -> float:
        """The magnification. It is 0 beyond the horizon of the homography's plane."""
        return math.sqrt(max(compute_determinant(self.jacobian), 0))


class Alignment(NamedTuple):
    """A robustly fitted homography, with the matched keypoints if the images may have parallax."""

    homography: np.ndarray
    first: np.ndarray = _NO_POINTS  # (n, 2)
    second: np.ndarray = _NO_POINTS
    uncertainty: float = 0.0  # without keypoints, in pixels of the second image

    def project_point(self, point: np.ndarray) -> PointProjection:
        """Apply the homography, and then correct for parallax with the residuals of the nearest matches."""
        homogeneous = self.homography[:, :2] @ point + self.homography[:, 2]
        depth = homogeneous[2] or 1e-12
        position = homogeneous[:2] / depth
        jacobian = (self.homography[:2, :2] - position[:, None] * self.homography[2, :2]) / depth
        projection = PointProjection(position, jacobian, self.uncertainty)
        if not len(self.first):
            return projection
        distances = np.hypot(*(self.first - point).T)
        nearest = np.argsort(distances)[:_NEAREST_MATCH_COUNT]
        shifts = self.second[nearest] - apply_homography(self.homography, self.first[nearest])
        shift = np.sort(shifts, axis=0)[_NEAREST_MATCH_COUNT // 2 - 1 : _NEAREST_MATCH_COUNT // 2 + 1].sum(axis=0) / 2
        spread = np.sort(np.hypot(*(shifts - shift).T))[-2]
        match_distance = distances[nearest[:2]].sum() / 2 * projection.scale
        return PointProjection(position + shift, jacobian, float(spread + 0.08 * match_distance), shift)

    def localize_homography(self, centre: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the homography, shifted to fit the matches around a box, and the relative error of its area scale.

        The error is the divergence of their residuals, which is large if they lie on another plane than the
        homography's, combined with its standard error. Matches in the box come last, because it may have grown.
        """
        if not len(self.first):
            return self.homography, _RIGID_AREA_ERROR
        is_in_box = (np.abs(self.first - centre) <= _BOX_REACH * size).all(axis=1)
        nearest = np.lexsort((np.hypot(*(self.first - centre).T), is_in_box))
        nearest = nearest[: max(MIN_MATCH_COUNT, np.count_nonzero(~is_in_box) // 2)]
        positions = apply_homography(self.homography, self.first[nearest])
        residuals = self.second[nearest] - positions
        shift = np.median(residuals, axis=0)
        lengths = np.hypot(*(residuals - shift).T)
        is_inlier = lengths <= _MAX_RESIDUAL_RATIO * np.median(lengths) + 1
        positions, residuals = (values[is_inlier] - values[is_inlier].mean(axis=0) for values in (positions, residuals))
        covariance = np.linalg.inv(positions.T @ positions + np.eye(2))
        gradient = covariance @ positions.T @ residuals
        variance = np.trace(covariance) * np.mean((residuals - positions @ gradient) ** 2)
        homography = self.homography + np.outer((*shift, 0), self.homography[2])
        return homography, math.hypot(np.trace(gradient), math.sqrt(variance))

    def invert(self, first_per_second: float) -> "Alignment":
        """Return the opposite direction. `first_per_second` converts a length in the second image to the first."""
        return Alignment(np.linalg.inv(self.homography), self.second, self.first, self.uncertainty * first_per_second)


IDENTITY = Alignment(np.eye(3))


def align_features(first: Scene, second: Scene, is_nadir_pair: bool) -> Alignment | None:
    """Return the alignment, or None if there are too few inliers or the overlap's appearance differs."""
    if first.features is None or second.features is None:
        return None
    points = match_features(first.features, second.features, second.long_side)
    alignment = _fit_alignment(first, second, points, is_nadir_pair)
    if alignment is None and points.shape[1] >= MIN_MATCH_COUNT:
        # The ratio test and the agreement are asymmetric, so a pair that narrowly fails may pass in reverse.
        points = match_features(second.features, first.features, first.long_side)
        if inverse := _fit_alignment(second, first, points, is_nadir_pair):
            return inverse.invert(second.long_side / first.long_side)
    return alignment


def _fit_alignment(first: Scene, second: Scene, points: np.ndarray, is_nadir_pair: bool) -> Alignment | None:
    """Fit and verify a homography. `points` is a result of `match_features`."""
    first_points, second_points = points
    if len(first_points) < MIN_MATCH_COUNT:
        return None
    homography, is_inlier = cv2.findHomography(
        first_points, second_points, cv2.USAC_FAST, _PLANE_TOLERANCE * second.long_side, maxIters=300
    )
    if homography is None or is_inlier.sum() < MIN_MATCH_COUNT:
        return None
    scale = Alignment(homography).project_point(first_points.mean(axis=0)).scale * first.long_side / second.long_side
    if not 1 / _MAX_SCALE_RATIO < scale < _MAX_SCALE_RATIO:
        return None
    agreement = compute_agreement(first, second, homography, second_points)
    min_agreement = _MIN_NADIR_AGREEMENT if is_nadir_pair else _MIN_AGREEMENT
    spread = max(
        _compute_spread(first, first_points[is_inlier[:, 0] == 1]),
        _compute_spread(second, second_points[is_inlier[:, 0] == 1]),
    )
    if agreement.fraction < min_agreement and (agreement.fraction < _MIN_SPREAD_AGREEMENT or spread < _MIN_SPREAD):
        return None
    if agreement.fraction >= _MIN_PLANAR_AGREEMENT and len(agreement.planar_points) >= MIN_MATCH_COUNT:
        # Keypoints cluster on strong edges, so the cells constrain the parallax between them.
        first_points = np.concatenate(
            [first_points, apply_homography(np.linalg.inv(homography), agreement.planar_points)]
        )
        second_points = np.concatenate([second_points, agreement.planar_points])
    return Alignment(homography, first_points, second_points)


def _compute_spread(scene: Scene, points: np.ndarray) -> float:
    """Return the fraction of the image that the convex hull of `points` covers."""
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) / (scene.width * scene.height)


class FixedViewAligner:
    """Aligns near-identical images with `reference` by optical flow between thumbnails, which needs no features."""

    def __init__(self, reference: Scene) -> None:
        self._reference = reference
        self._normalized = normalize_local_contrast(reference.thumbnail)
        self._corners = cv2.goodFeaturesToTrack(self._normalized, _CORNER_COUNT, 0.1, THUMBNAIL_SIDE / 12)

    def align_scene(self, scene: Scene) -> Alignment | None:
        """Return the alignment from `scene` to the reference, or None unless they differ by a small rigid motion."""
        reference = self._reference
        if scene.thumbnail.shape != reference.thumbnail.shape or self._corners is None:
            return None
        tracked, is_found, _ = cv2.calcOpticalFlowPyrLK(
            self._normalized,
            normalize_local_contrast(scene.thumbnail),
            self._corners,
            self._corners.copy(),
            winSize=(11, 11),
            maxLevel=2,
        )
        sources, targets = tracked[is_found == 1], self._corners[is_found == 1]
        if not len(sources):
            return None
        motion = np.eye(3)
        if len(sources) < _MIN_CORNER_COUNT:
            motion[:2, 2] = np.median(targets - sources, axis=0)
        elif (
            affine := cv2.estimateAffinePartial2D(sources, targets, ransacReprojThreshold=0.5, maxIters=50)[0]
        ) is not None:
            motion[:2] = affine
        residual = float(np.median(np.hypot(*(apply_homography(motion, sources) - targets).T)))
        if residual > _MAX_FLOW_RESIDUAL or not 0.5 < compute_determinant(motion) < 2:
            return None
        homography = np.linalg.inv(reference.to_thumbnail) @ motion @ scene.to_thumbnail
        if compute_agreement(scene, reference, homography, _NO_POINTS).fraction < _MIN_FIXED_AGREEMENT:
            return None
        return Alignment(homography, uncertainty=residual / reference.to_thumbnail[0, 0])


def apply_homography(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(np.float64), homography)[0]
