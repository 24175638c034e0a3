"""Measure a finding for the report: its area in square metres, its area over time, and its earlier polygon."""

import math
from collections.abc import Iterator

import numpy as np

from sa_yolo.core.polygons import convert_to_rings
from sa_yolo.inspection.area.growth import BOX_MARGIN, AreaRatio, compute_mask_error
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.inspection.area.region import Z_SCORE, Area, Region, orient_homography, project_geometry
from sa_yolo.inspection.area.scale import PlaneScale
from sa_yolo.inspection.camera_scale import iterate_camera_scales
from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.register.state import DefectState
from sa_yolo.inspection.register.trends import select_median_mask
from sa_yolo.inspection.survey import AreaSample, EarlierRegion, Observation

_SINGLE_AREA_EXPONENT = math.sqrt(0.5)  # from the margin of a ratio to that of one of its two areas


def measure_finding(register: Register, state: DefectState, allow_unchecked_headings: bool) -> None:
    """Set the `metric_area`, `scale_kind`, `area_series` and `earlier_region` of the finding of `state`."""
    finding = state.finding
    for observation, scale in _iterate_scales(register, state, allow_unchecked_headings):
        if area := scale.measure_area(observation.region):
            finding.metric_area, finding.scale_kind = area, scale.kind
            break
    finding.area_series = _build_series(state)
    finding.earlier_region = _project_earlier_region(state)


def _iterate_scales(
    register: Register, state: DefectState, allow_unchecked_headings: bool
) -> Iterator[tuple[Observation, PlaneScale]]:
    best = state.finding.best
    if (link := best.image.marked_view) and (entry := register.scale_marks.get(link.marks_id)):
        scale = ScaleMarks(None, entry["points"], entry["points_m"]).build_scale()
        yield best, scale.transfer_to_image(np.reshape(link.homography, (3, 3)), link.registration_error)
    equivalent = [
        item
        for item in state.finding.observations
        if (item.region.is_mask, item.is_rejected) == (best.region.is_mask, best.is_rejected)
        and (item is best or not (item.region.is_cut or state.defect.is_outdated(item)))
        and item.has_reviewed_polygons == best.has_reviewed_polygons
    ]
    yield from iterate_camera_scales(equivalent, allow_unchecked_headings)


def _build_series(state: DefectState) -> list[AreaSample]:
    """Work back from the finding's area through each ratio, so that all samples have its unit, whatever their view."""
    defect, finding = state.defect, state.finding
    unchanged = AreaRatio(1.0, 1.0)
    latest_area = (finding.metric_area or finding.area).value * defect.trends.get(finding.best, unchanged).value
    margin = 1.0
    samples = []
    for survey, ratio, _ in reversed(state.growth_by_survey):
        best = defect.observations[survey.id][0]
        for observation in reversed(defect.series.get(best, [best])):
            if observation is best or not observation.is_rejected:
                value = latest_area / defect.trends.get(observation, unchanged).value
                area = _add_interval(value, observation.region, margin)
                samples.append(AreaSample(observation.image.capture.time or survey.time, observation, area))
        if ratio is None:  # no registration connects it to the previous survey
            break
        latest_area, margin = latest_area / ratio.value, max(margin, ratio.margin**_SINGLE_AREA_EXPONENT)
    return samples[::-1]


def _add_interval(value: float, region: Region, min_margin: float) -> Area:
    margin = math.exp(Z_SCORE * compute_mask_error(region.geometry)) if region.is_mask else math.sqrt(BOX_MARGIN)
    margin = max(margin, min_margin)
    return Area(value, value / margin, None if region.is_cut else value * margin)


def _project_earlier_region(state: DefectState) -> EarlierRegion | None:
    """Project the last earlier mask into the finding's best image that is registered with it."""
    defect = state.defect
    observations = state.finding.observations
    regions = []
    for pair in state.growth_by_survey[-1].pairs:
        is_same_survey = pair.earlier in observations
        earlier = select_median_mask([pair.earlier] if is_same_survey else defect.get_last_samples(pair.earlier))
        view_members = set(defect.series.get(pair.later, [pair.later]))
        later = next(item for item in observations if item in view_members and item is not earlier)
        if earlier:
            projected_pair = pair.replace_observations(earlier, later)
            region = projected_pair.unite_parts()[0]
            if geometry := project_geometry(region.geometry, orient_homography(projected_pair.homography)):
                times = (sample.time for sample in state.finding.area_series if sample.observation is earlier)
                regions.append(
                    EarlierRegion(later, convert_to_rings(geometry), next(times, earlier.image.capture.time))
                )
    return min(regions, key=lambda region: observations.index(region.observation), default=None)
