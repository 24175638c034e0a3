"""Build a survey's worklist from the register: numbers, positions, areas, equipment, assets and priorities."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.assets import AssetIndex
from sa_yolo.inspection.finding_areas import measure_finding
from sa_yolo.inspection.finding_rows import Row, build_finding_row
from sa_yolo.inspection.positions import estimate_position
from sa_yolo.inspection.priority import PriorityRules, rank_findings, read_priority_rules
from sa_yolo.inspection.register.model import Placement, Register
from sa_yolo.inspection.register.state import DefectState
from sa_yolo.inspection.survey import Finding, FindingReview, Observation, Survey

_MIN_CONTAINMENT_IOA = 0.5  # the fraction of a defect's box that must lie inside the equipment's


@dataclass
class Worklist:
    """The content of a report.

    Args:
        survey: The images and their provenance.
        findings: The defects that this survey detected, by priority.
        pieces: The equipment instances.
        assets: The towers or bays, with their images.
        carried: The defects of earlier surveys that this one did not detect, by priority.
        comparison: A summary of the comparison with earlier surveys. Empty if there was none.
    """

    survey: Survey
    findings: list[Finding]
    pieces: list[Finding]
    assets: AssetIndex
    carried: list[Finding]
    comparison: str

    @property
    def unseen(self) -> list[Row]:
        """`carried`, as rows of findings.csv."""
        return [build_finding_row(finding) for finding in self.carried]

    @property
    def listed_findings(self) -> list[Finding]:
        """`findings` and `carried`, by priority. Closed defects come last."""
        return _sort_by_priority([*self.findings, *self.carried])


def build_worklist(
    register: Register, states: Iterable[DefectState], assets: Sequence[Asset], rules: PriorityRules | None
) -> Worklist:
    """Build the worklist, and record its new numbers and placements in `register`."""
    survey = register.current
    allow_unchecked_headings = not any(image.heading_error for image in survey.images)
    findings, carried = [], []
    for state in states:
        # An id that no report has listed is not worth showing.
        state.finding.merged_ids = [former for former in state.finding.merged_ids if former in register.placements]
        if state.is_listed:
            measure_finding(register, state, allow_unchecked_headings)
        if survey.id in state.defect.observations:
            findings.append(state.finding)
        elif state.is_listed:
            carried.append(state.finding)
    image_indices = {image: index for index, image in enumerate(survey.images)}
    findings.sort(key=lambda finding: min(image_indices[observation.image] for observation in finding.observations))
    _assign_numbers(register, [*findings, *carried])
    pieces = _group_equipment(survey)

    asset_index = AssetIndex(assets, survey.images)
    for finding in (*findings, *pieces):
        finding.position = estimate_position(finding.observations, allow_unchecked_headings)
        asset_index.assign_finding(finding)
    for finding in findings:
        register.placements[finding.defect_id or ""] = Placement(finding.position, finding.asset)
        finding.change = None if finding.change == "new" and len(register.surveys) == 1 else finding.change
    for finding in carried:
        placements = _look_up_ids(register.placements, finding)
        finding.position, finding.asset = placements[0] if placements else (estimate_position(finding.observations), "")
        finding.asset = asset_index.find_asset_name(finding)
    _assign_equipment(findings, pieces)
    rank_findings([*findings, *carried], asset_index, rules or read_priority_rules())
    return Worklist(
        survey, _sort_by_priority(findings), pieces, asset_index, _sort_by_priority(carried), register.comparison
    )


def _sort_by_priority(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.priority is None, finding.priority or finding.id))


def _look_up_ids[Value](values: dict[str, Value], finding: Finding) -> list[Value]:
    """Return the values for the id of `finding`, and then for its former ids."""
    return [values[defect_id] for defect_id in (finding.defect_id, *finding.merged_ids) if defect_id in values]


def _assign_numbers(register: Register, findings: list[Finding]) -> None:
    """Keep every number that this directory has used, so that a new finding shifts no other."""
    last_number = max(register.numbers.values(), default=0)
    for finding in findings:
        finding.id = next(iter(_look_up_ids(register.numbers, finding)), last_number + 1)
        finding.earlier_id = next(iter(_look_up_ids(register.earlier_numbers, finding)), None)
        register.numbers[finding.defect_id or ""] = finding.id
        last_number = max(last_number, finding.id)


def _group_equipment(survey: Survey) -> list[Finding]:
    groups = defaultdict(list)
    for observation in survey.observations:
        if observation.is_equipment and not observation.is_withdrawn:
            groups[observation.equipment_index].append(observation)
    pieces = []
    for number, group in enumerate(groups.values(), 1):
        group.sort(key=lambda observation: observation.score or 0, reverse=True)
        decisions = {item.decision.status: item.decision for item in group if item.decision}
        decision = decisions.get("accepted") or decisions.get("rejected")
        review = FindingReview(decision.status, decision.class_name) if decision else FindingReview()
        pieces.append(Finding(number, group, review))
    return pieces


def _assign_equipment(findings: list[Finding], pieces: list[Finding]) -> None:
    equipment_by_observation = {
        observation: equipment
        for equipment in pieces
        if not equipment.is_rejected
        for observation in equipment.observations
    }
    for finding in findings:
        containers = (
            _find_containing_equipment(observation, equipment_by_observation) for observation in finding.observations
        )
        finding.equipment = next(filter(None, containers), None)


def _find_containing_equipment(
    defect: Observation, equipment_by_observation: dict[Observation, Finding]
) -> Finding | None:
    """Return the smallest equipment instance whose box contains that of `defect`."""
    candidates = [candidate for candidate in defect.image.observations if candidate in equipment_by_observation]
    if not candidates:
        return None
    boxes = np.array([candidate.corrected_box for candidate in candidates])
    is_contained = compute_pairwise_ioa(np.array([defect.corrected_box]), boxes)[0] >= _MIN_CONTAINMENT_IOA
    return (
        equipment_by_observation[candidates[np.where(is_contained, compute_areas(boxes), np.inf).argmin()]]
        if is_contained.any()
        else None
    )
