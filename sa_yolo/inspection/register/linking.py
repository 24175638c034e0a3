"""Assign observations to defects: within the current survey, and against earlier ones. An assignment is permanent."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sa_yolo.inspection.area.growth import AreaRatio
from sa_yolo.inspection.area.region import Region
from sa_yolo.inspection.register.model import Defect, EventKind, Register, create_defect_id
from sa_yolo.inspection.register.state import DefectState, derive_states
from sa_yolo.inspection.register.survey_growth import serialize_pairs
from sa_yolo.inspection.register.trends import ObservationPair
from sa_yolo.inspection.registration.association import Associator, Coverage, SurveyMatch
from sa_yolo.inspection.survey import Observation, Survey, SurveyImage, compute_digest

_MIN_JOINED_FRACTION = 0.5  # of an earlier mask's area, which another mask must have inside the earlier box


def compute_association_digest(survey: Survey) -> str:
    """Return a digest of everything that determines how the observations of `survey` are grouped."""
    return compute_digest(
        [
            (image.id, image.capture, image.stamp is not None, _describe_boxes(image.observations))
            for image in survey.images
        ]
    )


def restore_association(source: Survey, survey: Survey) -> None:
    """Copy the verified headings and equipment groups of `source`, which has the same association digest."""
    for source_image, image in zip(source.images, survey.images, strict=True):
        image.pose, image.ground_distance = source_image.pose, source_image.ground_distance
        image.fixed_view = source_image.fixed_view
        image.is_heading_checked, image.heading_error = source_image.is_heading_checked, source_image.heading_error
        equipment_indices = {observation.id: observation.equipment_index for observation in source_image.observations}
        for observation in image.observations:
            observation.equipment_index = equipment_indices.get(observation.id)


def group_current_survey(register: Register, associator: Associator) -> None:
    """Register the current survey's images, and assign each group of observations to one defect or equipment index."""
    survey = register.current
    withdrawn = [observation for observation in survey.observations if observation.is_withdrawn]
    for observation in withdrawn:
        observation.image.observations.remove(observation)
    groups = associator.group_observations(survey.images)
    for observation in withdrawn:
        observation.image.observations.append(observation)

    for index, group in enumerate(groups):
        for observation in group:
            observation.equipment_index = index if observation.is_equipment else None
    defect_groups = [group for group in groups if not group[0].is_equipment]
    assign_defect_ids(register, defect_groups)
    # Defects that this report has already listed apart may have been reviewed apart.
    states = derive_states(register) if register.numbers else {}
    listed_states = {defect_id: state for defect_id, state in states.items() if defect_id in register.numbers}
    merger = _DefectMerger(register, derive_states(register.get_earlier_part()) | listed_states)
    for group in defect_groups:
        first_id, *other_ids = dict.fromkeys(filter(None, map(register.get_defect_id, group)))
        for other_id in other_ids:
            merger.try_merge(first_id, other_id)


def assign_defect_ids(register: Register, groups: Sequence[list[Observation]] = ()) -> None:
    """Give every defect observation an id. One of `groups` shares its group's, and any other gets its own."""
    observations = [observation for survey in register.surveys for observation in survey.observations]
    known_ids = {observation.id: observation.defect_id for observation in observations if observation.defect_id}
    for observation in observations:
        observation.defect_id = observation.defect_id or known_ids.get(observation.id)
    used_ids = register.list_used_ids()
    indices = {observation: index for index, observation in enumerate(observations)}
    for group in (*groups, *([item] for item in observations if not (item.is_equipment or item.is_withdrawn))):
        defect_id = next(filter(None, map(register.get_assigned_id, group)), None)
        defect_id = defect_id or create_defect_id(min(group, key=indices.__getitem__).id, used_ids)
        for observation in group:
            observation.defect_id = observation.defect_id or defect_id


def compare_with_earlier_surveys(register: Register, associator: Associator) -> None:
    """Merge current defects into the earlier ones that they match, and record growth and coverage.

    It does nothing if its input is the same as last time.
    """
    survey = register.current
    earlier_states = derive_states(register.get_earlier_part())
    references = [observation for state in earlier_states.values() for observation in state.select_references()]
    digest = compute_digest(survey.id, survey.association_digest, _describe_boxes(references))
    if digest == register.comparison_digest:
        return
    earlier_images, originals = _copy_images(references)
    current_images, current_originals = _copy_images(
        (item for item in survey.observations if not (item.is_equipment or item.is_withdrawn)), survey.images
    )
    originals |= current_originals
    matches, coverage = associator.compare_surveys(earlier_images, current_images)
    matches = [match._replace(earlier=originals[match.earlier], current=originals[match.current]) for match in matches]
    coverage = [item._replace(earlier=originals[item.earlier]) for item in coverage]

    def get_merge_order(match: SurveyMatch) -> tuple[bool, float]:
        """Prefer an open earlier defect to a closed one, which would hide the detection."""
        state = earlier_states.get(register.get_defect_id(match.earlier) or "")
        return state is not None and state.finding.review.is_closed, -match.score

    merger = _DefectMerger(register, earlier_states)
    for match in sorted(matches, key=get_merge_order):
        merger.try_merge(register.get_defect_id(match.earlier) or "", register.get_defect_id(match.current) or "")
    _record_results(register, matches, coverage)
    overlapping_count = len({match.earlier.image for match in matches} | {item.earlier.image for item in coverage})
    register.comparison_digest = digest
    register.comparison = f"{overlapping_count:,} of {len(earlier_images):,} earlier image(s) with defects were matched"


class _DefectMerger:
    """Merges defects, unless that could hide one.

    Args:
        register: The register to record the merges in.
        established_states: By defect id. Two of these defects are merged only if both are open.
    """

    def __init__(self, register: Register, established_states: dict[str, DefectState]) -> None:
        self._register = register
        defects = register.group_defects()
        self._image_keys = {defect.id: defect.image_keys for defect in defects.values()}
        self._ranks = {defect_id: rank for rank, defect_id in enumerate(defects)}  # oldest first
        self._states = established_states
        self._splits = [(event.data["from"], event.data["into"]) for event in register.events if event.kind == "split"]

    def try_merge(self, first_id: str, second_id: str) -> None:
        """Merge the later defect into the earlier one."""
        resolve = self._register.resolve_defect_id
        target_id, source_id = sorted((resolve(first_id), resolve(second_id)), key=self._ranks.__getitem__)
        if not self._image_keys[target_id].isdisjoint(self._image_keys[source_id]):
            return  # one defect, or two boxes of one image
        if any({resolve(first), resolve(second)} == {target_id, source_id} for first, second in self._splits):
            return
        states = [self._states[defect_id] for defect_id in (target_id, source_id) if defect_id in self._states]
        if len(states) > 1 and any(state.finding.review.is_closed for state in states):
            return  # the closed defect's decision was not about the other one
        self._image_keys[target_id] |= self._image_keys[source_id]
        self._register.merge_defects(source_id, target_id)


def _record_results(register: Register, matches: list[SurveyMatch], coverage: list[Coverage]) -> None:
    """Record one match per defect and earlier survey, and one covering image per defect that was not detected."""
    survey_id = register.current.id
    recorded = {
        (event.kind, register.resolve_defect_id(event.subject), event.data.get("earlier_survey")): event.data
        for event in register.events
        if event.survey_id == survey_id
    }

    def record_if_changed(kind: EventKind, defect_id: str, data: dict[str, Any]) -> None:
        if recorded.get((kind, defect_id, data.get("earlier_survey"))) != data:
            register.record_event(kind, defect_id, data)

    def record_match(
        defect_id: str, earlier_survey_id: str, pairs: list[ObservationPair], box_ratio: float | None, is_same: bool
    ) -> None:
        data = {"earlier_survey": earlier_survey_id, "area_ratio": box_ratio, "has_same_appearance": is_same}
        size_change = box_ratio and AreaRatio(box_ratio).change
        record_if_changed(
            "match", defect_id, data | {"size_change": size_change, "pairs": serialize_pairs(defects[defect_id], pairs)}
        )

    survey_ids = {image: survey.id for survey in register.surveys for image in survey.images}
    defects = register.group_defects()
    groups = defaultdict(list)
    for match in matches:
        if (defect_id := register.get_defect_id(match.earlier)) == register.get_defect_id(match.current):
            groups[defect_id or "", survey_ids[match.earlier.image]].append(match)
    separated_pairs = defaultdict(list)  # of the other parts into which a leak has split
    joined_ids: dict[str | None, str] = {}
    for (defect_id, earlier_survey_id), group in groups.items():
        # Compare the latest state of each survey, whichever images matched.
        trends = {observation: trend.value for observation, trend in defects[defect_id].trends.items()}
        ratios = (match.area_ratio * trends.get(match.current, 1) / trends.get(match.earlier, 1) for match in group)
        ranks = {observation: rank for rank, observation in enumerate(defects[defect_id].observations[survey_id])}
        pairs = [
            ObservationPair(match.earlier, match.current, match.homography, match.registration_error)
            for match in sorted(group, key=lambda match: ranks[match.current])
        ]
        is_same = 2 * sum(bool(match.has_same_appearance) for match in group) > len(group)
        record_match(defect_id, earlier_survey_id, pairs, round(statistics.median(ratios), 3), is_same)
        for pair in pairs:
            earlier_parts, later_parts = pair.find_parts()
            joined_ids |= {register.get_defect_id(part): defect_id for part in earlier_parts[1:]}
            for part in later_parts[1:]:
                separated_pairs[register.get_defect_id(part) or "", earlier_survey_id].append(pair._replace(later=part))
    for key, pairs in separated_pairs.items():
        if key not in groups:
            record_match(*key, pairs, None, False)

    detected_ids = {register.get_defect_id(item) for item in register.current.observations if not item.is_withdrawn}
    coverage = [item for item in coverage if item.earlier.corrected_class not in register.current.ignored_classes]
    joined_ids = _find_still_joined_ids(register, defects, coverage) | joined_ids
    by_size = sorted(coverage, key=lambda item: item.box[2] - item.box[0])
    for defect_id, item in {register.get_defect_id(item.earlier): item for item in by_size}.items():  # the closest view
        if defect_id and defect_id not in detected_ids:
            box = [round(float(value), 1) for value in item.box]
            joined = {"joined": joined_ids[defect_id]} if defect_id in joined_ids else {}
            record_if_changed("covered", defect_id, {"image": item.image.id, "box": box} | joined)


def _find_still_joined_ids(
    register: Register, defects: dict[str, Defect], coverage: list[Coverage]
) -> dict[str | None, str]:
    """Map each defect that joined another in an earlier survey to the defect whose current mask covers its spot."""
    images = {image.id: image for image in register.current.images}
    joined_ids: dict[str | None, str] = {}
    for item in coverage:
        defect = defects.get(register.get_defect_id(item.earlier) or "")
        if defect is None or not any(event.kind == "covered" and "joined" in event.data for event in defect.events):
            continue
        image, earlier = images[item.image.id], item.earlier.region
        spot = Region(item.box, None, (image.width, image.height))
        min_area = _MIN_JOINED_FRACTION * spot.box_area * earlier.area.value / earlier.box_area
        for observation in image.observations:
            other_id, region = register.get_defect_id(observation), observation.region
            is_candidate = region.is_mask and observation.corrected_class == item.earlier.corrected_class
            if other_id in defects and is_candidate and region.geometry.intersection(spot.geometry).area >= min_area:
                joined_ids[defect.id] = other_id
    return joined_ids


def _copy_images(
    observations: Iterable[Observation], images: Iterable[SurveyImage] = ()
) -> tuple[list[SurveyImage], dict[Observation, Observation]]:
    """Return copies of `images` and of the images of `observations` with only those, and the original of each."""
    copies = {image: replace(image, observations=[]) for image in images}
    originals = {}
    for observation in observations:
        if observation.image not in copies:
            copies[observation.image] = replace(observation.image, observations=[])
        copy = replace(observation, image=copies[observation.image])
        copy.image.observations.append(copy)
        originals[copy] = observation
    return list(copies.values()), originals


def _describe_boxes(observations: Iterable[Observation]) -> list[tuple]:
    """A box without a mask has the description that it has in a register of format 1, whose digests stay valid."""
    return sorted(
        (observation.id, observation.corrected_class, observation.corrected_box, observation.is_equipment)
        + ((round(observation.region.area.value),) if observation.region.is_mask else ())
        for observation in observations
        if not observation.is_withdrawn
    )
