"""Align a zoomed image with a wide one, whose scales differ too much for their features to match.

Two similar boxes give a hypothesis for the scale and the position. It is accepted if the whole zoomed image correlates
with that region of the wide image.
"""

import math
from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np

from sa_yolo.inspection.registration.alignment import Alignment, PointProjection
from sa_yolo.inspection.registration.box_matching import PatchGetter, are_classes_compatible, match_template
from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.inspection.registration.scene import Scene
from sa_yolo.inspection.registration.scene_loader import read_pixels
from sa_yolo.inspection.survey import Observation, SurveyImage

_MIN_ZOOM = 2.0
_MIN_REGION_SIDE = 24  # the zoomed image's long side, in pixels of the wide image
_MAX_ASPECT_CHANGE = 2.0  # between the aspect ratios of the two boxes
_MAX_BOX_COUNT = 6  # per image, by descending score
_MAX_HYPOTHESIS_COUNT = 2
_MIN_BOX_CORRELATION = 0.7
_TEMPLATE_SIDE = 48
_SCALE_ERRORS = 1.05 ** np.arange(-8, 9)  # of the ratio of two boxes' sides
_SEARCH_MARGIN = 0.75  # around the predicted region, relative to its size
_MIN_COARSE_CORRELATION = 0.5
_MIN_CORRELATION = 0.8
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)


def align_zoom(
    first: SurveyImage, first_scene: Scene, second: SurveyImage, second_scene: Scene, get_patch: PatchGetter
) -> Alignment | None:
    """Return the alignment from `first` to `second`, either of which may be the zoomed image."""
    hypotheses = [*_iterate_hypotheses(first, second, get_patch), *_iterate_hypotheses(second, first, get_patch)]
    for _, zoomed, wide in islice(sorted(hypotheses, key=lambda item: -item[0]), _MAX_HYPOTHESIS_COUNT):
        is_first_zoomed = zoomed.image is first
        alignment = _verify_hypothesis(first_scene if is_first_zoomed else second_scene, zoomed, wide)
        if alignment:
            return alignment if is_first_zoomed else alignment.invert(1 / _compute_scale(zoomed, wide))
    return None


def _compute_scale(zoomed: Observation, wide: Observation) -> float:
    """Return the pixels of the wide image per pixel of the zoomed one."""
    return math.sqrt(wide.size.prod() / zoomed.size.prod())


def _iterate_hypotheses(
    zoomed_image: SurveyImage, wide_image: SurveyImage, get_patch: PatchGetter
) -> Iterator[tuple[float, Observation, Observation]]:
    for zoomed in zoomed_image.observations[:_MAX_BOX_COUNT]:
        for wide in wide_image.observations[:_MAX_BOX_COUNT]:
            if not are_classes_compatible(zoomed, wide):
                continue
            smaller_scale, larger_scale = sorted((wide.size / zoomed.size).tolist())
            if larger_scale > _MAX_ASPECT_CHANGE * smaller_scale:
                continue
            scale = _compute_scale(zoomed, wide)
            region_side = scale * max(zoomed_image.width, zoomed_image.height)
            if not _MIN_REGION_SIDE <= region_side <= max(wide_image.width, wide_image.height) / _MIN_ZOOM:
                continue
            if (zoomed_patch := get_patch(zoomed)) and (wide_patch := get_patch(wide)):
                projection = PointProjection(wide.centre, scale * np.eye(2), 0)
                peak = match_template(zoomed_patch, wide_patch, wide, projection, wide.size.mean() / 3)
                if peak and peak.correlation >= _MIN_BOX_CORRELATION:
                    yield peak.correlation, zoomed, wide


def _verify_hypothesis(zoomed_scene: Scene, zoomed: Observation, wide: Observation) -> Alignment | None:
    """Return the alignment from the zoomed image to the wide one, or None if they differ."""
    scale = _compute_scale(zoomed, wide)
    region_side = scale * zoomed_scene.long_side
    template_side = min(_TEMPLATE_SIDE, round(region_side))
    wide_side = math.ceil(max(wide.image.width, wide.image.height) * template_side / region_side)
    pixels = read_pixels(wide.image, wide_side)
    if pixels is None:
        return None
    gray = downscale_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), wide_side)
    factors = np.array([gray.shape[1] / wide.image.width, gray.shape[0] / wide.image.height])
    region_size = scale * np.array([zoomed_scene.width, zoomed_scene.height]) * factors
    corner = (wide.centre - scale * zoomed.centre) * factors
    left, top = np.maximum(corner - _SEARCH_MARGIN * region_size, 0).astype(int)
    right, bottom = np.maximum(corner + (1 + _SEARCH_MARGIN) * region_size, 0).astype(int)
    region = _remove_illumination(gray)[top:bottom, left:right]

    peaks = []
    for scale_error in _SCALE_ERRORS:
        size = np.maximum(region_size * scale_error, 4).round().astype(int).tolist()
        if size[0] <= region.shape[1] and size[1] <= region.shape[0]:
            template = _remove_illumination(cv2.resize(zoomed_scene.thumbnail, size, interpolation=cv2.INTER_AREA))
            _, correlation, _, position = cv2.minMaxLoc(cv2.matchTemplate(region, template, cv2.TM_CCOEFF_NORMED))
            peaks.append((correlation, position, template))
    if not peaks:
        return None
    correlation, (x, y), template = max(peaks, key=lambda peak: peak[0])
    if correlation < _MIN_COARSE_CORRELATION:
        return None
    try:
        initial = np.array([[1, 0, x], [0, 1, y]], np.float32)
        mask = np.ones(region.shape, np.uint8)
        correlation, warp = cv2.findTransformECC(template, region, initial, cv2.MOTION_AFFINE, _ECC_CRITERIA, mask, 3)
    except cv2.error:  # it did not converge
        return None
    if not (correlation >= _MIN_CORRELATION and np.abs(warp[:, :2] - np.eye(2)).max() < 0.2):
        return None
    height, width = template.shape
    to_template = np.array([[width / zoomed_scene.width, 0, -0.5], [0, height / zoomed_scene.height, -0.5], [0, 0, 1]])
    from_region = np.array([[1, 0, left + 0.5], [0, 1, top + 0.5], [0, 0, 1]]) / np.append(factors, 1)[:, None]
    return Alignment(from_region @ np.vstack([warp, [0, 0, 1]]) @ to_template, uncertainty=0.25 / factors[0])


def _remove_illumination(gray: np.ndarray) -> np.ndarray:
    return gray - cv2.boxFilter(gray, cv2.CV_32F, (9, 9))
