"""Measure how an object changed between two registered images, and whether an image covers an earlier box."""

import math

import cv2
import numpy as np

from sa_yolo.inspection.registration.alignment import PointProjection
from sa_yolo.inspection.registration.box_matching import BOX_NOISE, BoxMatch, project_size
from sa_yolo.inspection.registration.patches import Patch
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.storage.review_records import Box

_MIN_VISIBLE_FRACTION = 0.9
# An object is detectable at this fraction of the side at which it was detected, and at the following sides in any case.
_MIN_RELATIVE_SIDE = 0.6
_DETECTABLE_SIDE = 16  # in pixels, which limits tiled inference
_DETECTABLE_SIDE_FRACTION = 0.025  # of the image's long side, which limits untiled inference
_CONTEXT_SCALE = 1.8  # the compared region's size relative to the box's
_MIN_CHANGED_LEVELS = 14  # in any colour channel, after lighting compensation
_MAX_CHANGED_FRACTION = 0.02  # of the box
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def compute_area_ratio(match: BoxMatch) -> float:
    """Return the second box's area over the first's, on the part of the scene that both images show."""
    first, second, _, projection, _ = match
    inverse = np.linalg.inv(projection.jacobian)
    first_in_second = project_size(first.size, projection.jacobian)
    second_in_first = project_size(second.size, inverse)
    second_centre_in_first = first.centre + inverse @ (second.centre - projection.position)
    first_fraction = _compute_visible_fraction(projection.position, first_in_second, second.image)
    second_fraction = _compute_visible_fraction(second_centre_in_first, second_in_first, first.image)
    if not first_fraction or not second_fraction:
        return 1.0
    # Rotation enlarges the box of an elongated object in either direction, so the two directions bound the ratio.
    bounds = np.array([second.size.prod() / first_in_second.prod(), second_in_first.prod() / first.size.prod()])
    ratio = float(np.clip(1, *np.sort(bounds * second_fraction / first_fraction)))
    side = math.sqrt(first.size.prod() * first_fraction) * min(projection.scale, 1)  # in the coarser image
    return 1.0 if side * abs(math.sqrt(ratio) - 1) <= BOX_NOISE else ratio


def has_same_appearance(match: BoxMatch, first_patch: Patch, second_patch: Patch) -> bool:
    """Return whether the pixels in the second box differ from the first image's only by lighting and misalignment."""
    first, second, _, projection, _ = match
    # Both are resampled around the first box's centre, in the second image's orientation and at the coarser scale.
    scale = min(second_patch.scale, first_patch.scale / projection.scale)
    box_size = second.size * scale
    size = (box_size * _CONTEXT_SCALE).astype(int) + 8
    offset = projection.position - second.centre
    first_pixels = first_patch.warp(first_patch.pixels, np.linalg.inv(projection.jacobian) / scale, size)
    second_pixels = second_patch.warp(second_patch.pixels, np.eye(2) / scale, size, offset)

    grid = (np.stack(np.meshgrid(*map(np.arange, size)), axis=2) - (size - 1) / 2) / scale
    in_first = first.centre + grid @ np.linalg.inv(projection.jacobian).T
    is_visible = _is_inside(in_first, first.image) & _is_inside(projection.position + grid, second.image)
    is_in_box = (np.abs(grid + offset) <= second.size / 2).all(axis=2) & is_visible
    if not is_in_box.any():
        return False
    is_context = is_visible & ~is_in_box
    first_pixels, second_pixels = (
        cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), 0.8) for pixels in (first_pixels, second_pixels)
    )
    first_pixels = _match_lighting(first_pixels, second_pixels, is_context if is_context.sum() > 20 else is_in_box)
    residuals = np.maximum(compute_residual(first_pixels, second_pixels), compute_residual(second_pixels, first_pixels))
    return bool((residuals[is_in_box] > _MIN_CHANGED_LEVELS).mean() <= _MAX_CHANGED_FRACTION)


def find_covered_box(observation: Observation, image: SurveyImage, projection: PointProjection) -> Box | None:
    """Return the box of `observation` in `image`, or None unless it is inside at a size that could be detected."""
    size = project_size(observation.size, projection.jacobian)
    uncertain_size = size + 2 * projection.uncertainty
    own_fraction = _compute_visible_fraction(
        observation.centre, uncertain_size / max(projection.scale, 1e-6), observation.image
    )
    if _compute_visible_fraction(projection.position, uncertain_size, image) < _MIN_VISIBLE_FRACTION * own_fraction:
        return None
    earlier_side = math.sqrt(observation.size.prod())
    long_side = max(image.width, image.height)
    earlier_fraction = earlier_side / max(observation.image.width, observation.image.height)
    min_side = max(
        min(_MIN_RELATIVE_SIDE * earlier_side, _DETECTABLE_SIDE),
        min(_MIN_RELATIVE_SIDE * earlier_fraction, _DETECTABLE_SIDE_FRACTION) * long_side,
    )
    if earlier_side * projection.scale < min_side:
        return None
    corners = np.clip([projection.position - size / 2, projection.position + size / 2], 0, (image.width, image.height))
    x1, y1, x2, y2 = corners.ravel().tolist()
    return x1, y1, x2, y2


def _compute_visible_fraction(centre: np.ndarray, size: np.ndarray, image: SurveyImage) -> float:
    start, end = np.clip([centre - size / 2, centre + size / 2], 0, (image.width, image.height))
    return float((end - start).prod() / size.prod())


def _is_inside(points: np.ndarray, image: SurveyImage) -> np.ndarray:
    return ((points >= 0) & (points <= (image.width, image.height))).all(axis=-1)


def _match_lighting(pixels: np.ndarray, reference: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Apply a gain and an offset to each channel of `pixels`, to match the statistics of `reference` in `mask`."""
    mean, reference_mean = pixels[mask].mean(axis=0), reference[mask].mean(axis=0)
    brightness_gain = (reference_mean + 1) / (mean + 1)  # it applies where there is too little contrast to compare
    gain = (reference[mask].std(axis=0) + 5 * brightness_gain) / (pixels[mask].std(axis=0) + 5)
    return (pixels - mean) * gain + reference_mean


def compute_residual(pixels: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the range of its neighbourhood in `other`, in the most different channel."""
    return np.maximum(pixels - cv2.dilate(other, _NEIGHBOURHOOD), cv2.erode(other, _NEIGHBOURHOOD) - pixels).max(axis=2)
