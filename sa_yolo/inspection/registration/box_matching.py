"""Match the boxes of two aligned views."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.alignment import IDENTITY, Alignment, PointProjection
from sa_yolo.inspection.registration.patches import PATCH_CENTRE, PATCH_SIDE, Patch
from sa_yolo.inspection.survey import Observation

BOX_NOISE = 2.5  # a detector's error in the side of a tiny box, in pixels
_MAX_CENTRE_SHIFT = 0.35  # between two boxes of one object, in box sizes
_MAX_SIZE_RATIO = 2.0  # between the sides of two boxes of one object
_MAX_CHANGED_SIZE_RATIO = 8.0  # the same, if the object may have grown or shrunk
_MIN_CONTAINMENT = 0.6  # the fraction of the smaller box that is inside the larger
_MIN_LARGE_BOX_SIDE = 0.1  # as a fraction of the image's long side
_MIN_LARGE_BOX_IOU = 0.4  # for a match without correlation, such as of a reflective puddle
_TEMPLATE_SCALE = 1.4  # the template's side relative to the box's
_MIN_TEMPLATE_SIDE = 20  # pixels
# The correlation that confirms a precise projection, and the one that suffices for an imprecise projection.
_MIN_CONFIRMING_CORRELATION = 0.5
_MIN_STANDALONE_CORRELATION = 0.7
_MIN_PEAK_MARGIN = 0.1  # in the latter case, over the second-highest peak, such as the adjacent disc
# A lower margin suffices if a peak of this correlation is where the alignment predicts it.
_MIN_HIGH_CORRELATION = 0.85
_MAX_COINCIDENT_SHIFT = 0.2  # in box sides
_MIN_BETTER_PEAK_MARGIN = 0.04  # by which such a peak elsewhere in the patch overrides a precise projection
_DETECTED_CLASS_PENALTY = 3.0  # ranks a match of detected classes below every match of corrected classes

PatchGetter = Callable[[Observation], Patch | None]


@dataclass(eq=False, slots=True)
class ViewBox:
    """An observation's box in the coordinates of its view's reference image."""

    observation: Observation
    centre: np.ndarray
    size: np.ndarray
    to_view: np.ndarray  # (2, 2), from an offset in the observation's image

    @classmethod
    def from_observation(cls, observation: Observation, to_view: Alignment = IDENTITY) -> "ViewBox":
        projection = to_view.project_point(observation.centre)
        return cls(observation, projection.position, observation.size * projection.scale, projection.jacobian)


class BoxMatch(NamedTuple):
    """Two observations of the same object."""

    first: Observation
    second: Observation
    score: float
    projection: PointProjection  # of the first box's centre, into the second box's image
    is_correlated: bool  # False if only the positions agree


class CorrelationPeak(NamedTuple):
    """The best position of one box's template around another box."""

    position: np.ndarray  # relative to the second box's centre, in original pixels
    correlation: float
    margin: float  # over the second-highest peak


def are_classes_compatible(first: Observation, second: Observation) -> bool:
    """A reviewer corrects only one view of an object, so a shared detected class also suffices."""
    return first.is_equipment == second.is_equipment and (
        first.corrected_class == second.corrected_class or first.class_name == second.class_name
    )


def compute_class_penalty(first: Observation, second: Observation) -> float:
    return 0.0 if first.corrected_class == second.corrected_class else _DETECTED_CLASS_PENALTY


def match_boxes(
    first_boxes: Sequence[ViewBox],
    second_boxes: Sequence[ViewBox],
    alignment: Alignment,
    get_patch: PatchGetter,
    allows_change: bool = False,
) -> list[BoxMatch]:
    """Return one-to-one matches, best first. If `allows_change`, a box's appearance and size may differ."""
    candidates = []
    for first, second, projection in iterate_nearby_pairs(first_boxes, second_boxes, alignment):
        in_image = _convert_projection(first, second, projection)
        match = _match_by_correlation(first.observation, second.observation, in_image, get_patch)
        if match is None and (allows_change or _is_large(second.observation)):
            match = _match_by_containment(first.observation, second.observation, in_image)
            if match and not allows_change and match.score < _MIN_LARGE_BOX_IOU - 1:
                match = None
        if match:
            candidates.append(match._replace(score=match.score - compute_class_penalty(match.first, match.second)))
    matches = []
    matched: set[Observation] = set()
    for match in sorted(candidates, key=lambda match: -match.score):
        if match.first not in matched and match.second not in matched:
            matched |= {match.first, match.second}
            matches.append(match)
    return matches


def is_displaced(first: ViewBox, second: ViewBox, get_patch: PatchGetter) -> bool:
    """Return whether, of two boxes at one position in a view, the first one's pixels are elsewhere near the second."""
    first_patch, second_patch = get_patch(first.observation), get_patch(second.observation)
    if first_patch is None or second_patch is None:
        return False
    projection = _convert_projection(first, second, IDENTITY.project_point(first.centre))
    search_radius = math.sqrt(second.observation.size.prod()) / 2 + BOX_NOISE
    peak = match_template(first_patch, second_patch, second.observation, projection, search_radius)
    return peak is not None and _has_better_peak(first_patch, second_patch, second.observation, projection, peak)


def iterate_nearby_pairs(
    first_boxes: Sequence[ViewBox], second_boxes: Sequence[ViewBox], alignment: Alignment
) -> Iterator[tuple[ViewBox, ViewBox, PointProjection]]:
    """Yield the pairs of compatible boxes that may overlap, with the projection of the first box's centre."""
    if not second_boxes:
        return
    centres = np.array([box.centre for box in second_boxes])
    sizes = np.array([box.size for box in second_boxes])
    for first in first_boxes:
        projection = alignment.project_point(first.centre)
        if projection.scale > 1e-3:
            reach = np.maximum(sizes, first.size * projection.scale) + 2 * projection.uncertainty + BOX_NOISE
            for index in np.flatnonzero((np.abs(centres - projection.position) <= reach).all(axis=1)).tolist():
                if are_classes_compatible(first.observation, second_boxes[index].observation):
                    yield first, second_boxes[index], projection


def project_size(size: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Return the size of the bounding box of a box's inscribed ellipse, after the transform `jacobian`."""
    return np.hypot(*(jacobian * size).T)


def match_template(
    first_patch: Patch, second_patch: Patch, second: Observation, projection: PointProjection, search_radius: float
) -> CorrelationPeak | None:
    """Return the best match of the first patch's template in the second, within `search_radius` of `projection`."""
    size = np.maximum(second.size * second_patch.scale * _TEMPLATE_SCALE, _MIN_TEMPLATE_SIDE).astype(int)
    template = first_patch.warp(first_patch.gray, np.linalg.inv(projection.jacobian) / second_patch.scale, size)
    corner = PATCH_CENTRE + (projection.position - second.centre) * second_patch.scale - (size - 1) / 2
    left, top = start = np.maximum(corner - search_radius * second_patch.scale, 0).astype(int)
    right, bottom = end = np.minimum(corner + search_radius * second_patch.scale + size + 1, PATCH_SIDE).astype(int)
    if (end - start < size).any() or cv2.meanStdDev(template)[1][0, 0] < 1:
        return None
    correlations = cv2.matchTemplate(second_patch.gray[top:bottom, left:right], template, cv2.TM_CCOEFF_NORMED)
    _, best, _, (x, y) = cv2.minMaxLoc(correlations)
    peak_radius = max(3, int(size.min() / 4))  # suppressed before finding the second-highest peak
    correlations[max(y - peak_radius, 0) : y + peak_radius + 1, max(x - peak_radius, 0) : x + peak_radius + 1] = -1
    position = (start + np.array([x, y]) + (size - 1) / 2 - PATCH_CENTRE) / second_patch.scale
    return CorrelationPeak(position, best, best - float(correlations.max()))


def _convert_projection(first: ViewBox, second: ViewBox, projection: PointProjection) -> PointProjection:
    """Convert a projection between the boxes' views to one between their observations' images."""
    to_image = np.linalg.inv(second.to_view)
    return PointProjection(
        second.observation.centre + to_image @ (projection.position - second.centre),
        to_image @ projection.jacobian @ first.to_view,
        projection.uncertainty * second.observation.size[0] / second.size[0],
        to_image @ projection.parallax,
    )


def _has_better_peak(
    first_patch: Patch, second_patch: Patch, second: Observation, projection: PointProjection, peak: CorrelationPeak
) -> bool:
    """An alignment may follow the background while parallax has shifted a string of discs by one disc."""
    min_correlation = max(peak.correlation + _MIN_BETTER_PEAK_MARGIN, _MIN_HIGH_CORRELATION)
    if min_correlation >= 1 or _is_large(second):
        return False
    best_peak = match_template(first_patch, second_patch, second, projection, math.inf)
    return best_peak is not None and best_peak.correlation > min_correlation


def _match_by_correlation(
    first: Observation, second: Observation, projection: PointProjection, get_patch: PatchGetter
) -> BoxMatch | None:
    side = math.sqrt(second.size.prod())
    noise = BOX_NOISE * max(projection.scale, 1)
    smaller_side, larger_side = sorted((side, math.sqrt(first.size.prod()) * projection.scale))
    if larger_side > _MAX_SIZE_RATIO * smaller_side + noise:
        return None
    first_patch, second_patch = get_patch(first), get_patch(second)
    if first_patch is None or second_patch is None:
        return None
    is_precise = projection.uncertainty < _MAX_CENTRE_SHIFT * side
    search_radius = 0.5 * side if is_precise else side + 2 * projection.uncertainty
    peak = match_template(first_patch, second_patch, second, projection, search_radius)
    if peak is None:
        return None
    shift = math.hypot(*(peak.position / (second.size + noise)))
    is_confirmed = is_precise and peak.correlation >= _MIN_CONFIRMING_CORRELATION
    is_distinctive = peak.correlation >= _MIN_STANDALONE_CORRELATION and peak.margin >= _MIN_PEAK_MARGIN
    refined = projection._replace(position=second.centre + peak.position)
    # Keypoints that match the adjacent disc give a false parallax, so the position without it is a prediction too.
    is_coincident = peak.correlation >= _MIN_HIGH_CORRELATION and any(
        math.dist(refined.position, position) <= _MAX_COINCIDENT_SHIFT * side + noise
        for position in (projection.position, projection.position - projection.parallax)
    )
    if shift > _MAX_CENTRE_SHIFT or not (is_confirmed or is_distinctive or is_coincident):
        return None
    if is_precise and _has_better_peak(first_patch, second_patch, second, projection, peak):
        return None
    return BoxMatch(first, second, peak.correlation - shift, refined, True)


def _is_large(observation: Observation) -> bool:
    """Return whether a box spans several cells of the thumbnail, so that the alignment has verified its content."""
    image = observation.image
    return math.sqrt(observation.size.prod()) >= _MIN_LARGE_BOX_SIDE * max(image.width, image.height)


def _match_by_containment(first: Observation, second: Observation, projection: PointProjection) -> BoxMatch | None:
    """Match by position alone, if one box is mostly inside the other. The score is the IoU minus 1."""
    first_size, second_size = project_size(first.size, projection.jacobian) + BOX_NOISE, second.size + BOX_NOISE
    smaller_area, larger_area = sorted((first_size.prod(), second_size.prod()))
    overlap = (first_size + second_size) / 2 - np.abs(projection.position - second.centre)
    intersection = overlap.clip(0, np.minimum(first_size, second_size)).prod()
    if (
        intersection < _MIN_CONTAINMENT * smaller_area
        or larger_area > _MAX_CHANGED_SIZE_RATIO**2 * smaller_area
        or projection.uncertainty > _MAX_CENTRE_SHIFT * math.sqrt(larger_area)
    ):
        return None
    return BoxMatch(
        first, second, float(intersection / (smaller_area + larger_area - intersection)) - 1, projection, False
    )
