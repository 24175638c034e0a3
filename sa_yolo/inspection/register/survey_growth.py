"""Derive a defect's growth in one survey from its masks, so that a later correction of a polygon takes effect."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.inspection.area.growth import AreaRatio, combine_ratios
from sa_yolo.inspection.area.pixel_change import compare_pixels
from sa_yolo.inspection.register.model import Defect
from sa_yolo.inspection.register.trends import ObservationPair, compare_samples, select_end_samples, select_median_mask
from sa_yolo.inspection.registration.scene_loader import read_pixels
from sa_yolo.inspection.survey import Observation, Survey

ObservationIndex = Mapping[tuple[str, str], Observation]  # by survey id and observation id
_MAX_PAIR_COUNT = 6  # per `match` event
_MAX_PIXEL_PAIR_COUNT = 3  # of those, whose images are decoded
_DECODE_SIDE = 1280  # as the register's views


class SurveyGrowth(NamedTuple):
    """A defect's change up to the end of one survey.

    Args:
        ratio: Its latest area over that in the previous survey, or at the start of this one.
        pairs: The registered observations of those two times.
    """

    survey: Survey
    ratio: AreaRatio | None = None
    pairs: tuple[ObservationPair, ...] = ()


def serialize_pairs(defect: Defect, pairs: Iterable[ObservationPair]) -> list[dict[str, Any]]:
    """Return the `pairs` of a `match` event: the first of each two views, in the given order."""
    by_views: dict[tuple, ObservationPair] = {}
    for pair in pairs:
        images = pair.earlier.image, pair.later.image
        by_views.setdefault(tuple(image.fixed_view[0] if image.fixed_view else image.id for image in images), pair)
    entries = []
    for index, pair in enumerate(list(by_views.values())[:_MAX_PAIR_COUNT]):
        entry: dict[str, Any] = {"earlier": pair.earlier.id, "later": pair.later.id}
        entry["homography"] = [float(f"{value:.7g}") for value in pair.homography.ravel()]
        entry["error"] = round(pair.registration_error, 4)
        if index < _MAX_PIXEL_PAIR_COUNT and (ratio := _compare_latest_pixels(defect, pair)):
            entry["pixel_ratio"] = [round(ratio.value, 4), round(ratio.margin, 4), True, bool(ratio.is_lower_bound)]
        entries.append(entry)
    return entries


def measure_match(defect: Defect, survey: Survey, match: dict[str, Any], index: ObservationIndex) -> SurveyGrowth:
    """Return the growth for the data of a `match` event.

    It is from reviewed polygons, or else from changed pixels, or else from the model's masks, or else from boxes.
    """
    pairs, pixel_ratios = [], []
    reviewed_ratios: list[AreaRatio] = []
    mask_ratios: list[AreaRatio] = []
    for entry in match.get("pairs", ()):
        earlier, later = index.get((match["earlier_survey"], entry["earlier"])), index.get((survey.id, entry["later"]))
        if earlier and later and later in defect.observations[survey.id]:
            pairs.append(ObservationPair(earlier, later, np.reshape(entry["homography"], (3, 3)), entry["error"]))
            samples = [_select_samples(defect, observation) for observation in (earlier, later)]
            if ratio := compare_samples(pairs[-1], *samples):
                is_reviewed = any(group[0].has_reviewed_polygons for group in samples)
                (reviewed_ratios if is_reviewed else mask_ratios).append(ratio)
                pixel_ratios += [AreaRatio(*entry["pixel_ratio"])] if "pixel_ratio" in entry else []
    ratios = reviewed_ratios or pixel_ratios or mask_ratios
    box_ratio = AreaRatio(match["area_ratio"]) if match["area_ratio"] else None
    return SurveyGrowth(survey, combine_ratios(ratios) if ratios else box_ratio, tuple(pairs))


def _select_samples(defect: Defect, observation: Observation) -> Sequence[Observation]:
    """Return the last samples of the view of `observation`, or only the reviewed ones if there are any."""
    samples = defect.get_last_samples(observation)
    return [sample for sample in samples if sample.has_reviewed_polygons] or samples


def _compare_latest_pixels(defect: Defect, pair: ObservationPair) -> AreaRatio | None:
    """Compare the latest state of each of the two views, among the images that still have pixels."""
    observations = []
    for matched in (pair.earlier, pair.later):
        samples = [sample for sample in defect.get_last_samples(matched) if sample.image.has_pixels]
        observations.append(select_median_mask(samples or ([] if defect.is_outdated(matched) else [matched])))
    earlier, later = observations
    if earlier is None or later is None:
        return None
    earlier_pixels, later_pixels = (read_pixels(item.image, _DECODE_SIDE) for item in (earlier, later))
    if earlier_pixels is None or later_pixels is None:
        return None
    pair = pair.replace_observations(earlier, later)
    return compare_pixels(pair.unite_parts(), (earlier_pixels, later_pixels), pair.homography, pair.registration_error)


def measure_fixed_views(defect: Defect, survey: Survey) -> SurveyGrowth:
    """Return the growth within `survey`, since the first few images of each fixed view."""
    ratios, pairs = [], []
    for series in {id(series): series for series in map(defect.series.get, defect.observations[survey.id])}.values():
        if series and len(series) > 1:
            first_samples, last_samples = select_end_samples(series)
            pairs.append(ObservationPair.from_fixed_view(first_samples[len(first_samples) // 2], series[-1]))
            ratio = compare_samples(pairs[-1], first_samples, last_samples)
            ratios += [ratio] if ratio else [defect.trends[sample] for sample in first_samples]
    return SurveyGrowth(survey, combine_ratios(ratios) if ratios else None, tuple(pairs))
