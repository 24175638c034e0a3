"""A person's decisions on whole defects: closing, reopening, rating, merging and splitting."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import get_args

from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.core.geodesy import compute_distance
from sa_yolo.inspection.notes import format_examples
from sa_yolo.inspection.register.model import Register, create_defect_id
from sa_yolo.inspection.register.state import DefectState, derive_states
from sa_yolo.inspection.survey import ReviewStatus
from sa_yolo.storage.review_records import MAX_NOTE_LENGTH, SEVERITIES

_MAX_MERGE_DISTANCE = 150.0  # metres; two cameras on opposite sides of a tower are nearer
_STATUSES = get_args(ReviewStatus)
_CONFUSABLE_CHARACTERS = str.maketrans("OIL", "011", " -")


@dataclass(frozen=True)
class DefectAction:
    """A decision on the defects `defect_ids`. The fields are the arguments of `sa_yolo.update_defects`."""

    defect_ids: Sequence[str]
    reviewer: str
    status: ReviewStatus | None = None
    severity: str | None = None
    note: str = ""
    merge: bool = False
    split: Sequence[str] = ()
    repair_date: date | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (("status", self.status, _STATUSES), ("severity", self.severity, SEVERITIES)):
            if value not in (None, *choices):
                raise UserError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        if len(self.note) > MAX_NOTE_LENGTH:
            raise UserError(f"--note has {len(self.note):,} characters, and the limit is {MAX_NOTE_LENGTH:,}.")
        if self.repair_date and self.status != "repaired":
            raise UserError("--date is the date of a repair, and requires --repaired.")
        if not self.defect_ids:
            raise UserError("Give the ids of the defects to change, from the defect_id column of findings.csv.")

    def apply(self, register: Register) -> None:
        """Record the action's events in `register`."""
        states = find_defects(register, self.defect_ids)
        if self.merge:
            self._merge_defects(register, states)
        if self.split:
            self._split_defect(register, states)
        if self.status or self.severity or self.note:
            data = {
                "status": self.status,
                "severity": self.severity,
                "note": self.note,
                "repair_date": self.repair_date.isoformat() if self.repair_date else None,
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
            }
            for defect in (state.defect for state in find_defects(register, self.defect_ids)):  # after any merge
                image_ids = [observation.image.id for observation in defect.observations.get(register.current.id, ())]
                scope = {"defect_ids": [defect.id, *defect.merged_ids], "image_ids": image_ids}
                register.record_event("review", defect.id, data | scope, self.reviewer)

    def _merge_defects(self, register: Register, states: list[DefectState]) -> None:
        if len(states) < 2:
            raise UserError(f"--merge requires at least two different defects, got {' '.join(self.defect_ids)}.")
        for finding in (state.finding for state in states):
            if finding.review.is_closed:
                raise UserError(f"{finding.defect_id} is {finding.review.status}. Reopen it before you merge it.")
        target, *others = sorted(states, key=lambda state: -state.finding.age)
        for state in others:
            _check_same_location(register, target.defect.id, state.defect.id)
            register.merge_defects(state.defect.id, target.defect.id, self.reviewer)

    def _split_defect(self, register: Register, states: list[DefectState]) -> None:
        if len(states) > 1:
            raise UserError(f"--split requires one defect, got {' '.join(self.defect_ids)}.")
        defect = states[0].defect
        observations = [observation for group in defect.observations.values() for observation in group]
        names = {_normalize_id(name) for name in self.split} & set(defect.merged_ids)
        sources = list(dict.fromkeys(observation.image.source for observation in states[0].finding.observations))
        for source in self.split:
            if source not in sources and _normalize_id(source) not in names:
                raise UserError(
                    f"--split {source} is neither a former id nor an image of {defect.id}. "
                    f"Its images: {format_examples(sources)}."
                )
        moved = [item for item in states[0].finding.observations if item.image.source in self.split]
        moved += [item for item in observations if any(register.has_had_id(item, name) for name in names)]
        if set(moved) in (set(observations), set()):
            raise UserError(f"--split names every image of {defect.id}. Name only those that show another defect.")
        # If exactly these observations were merged in, they get their id back, which may be on a work order.
        former_ids = (
            former_id
            for former_id in defect.merged_ids
            if set(moved) == {item for item in observations if register.has_had_id(item, former_id)}
        )
        new_id = [create_defect_id(moved[0].id, register.list_used_ids()), *former_ids][-1]
        for observation in moved:
            register.record_event("split", observation.id, {"from": defect.id, "into": new_id}, self.reviewer)


def _check_same_location(register: Register, first_id: str, second_id: str) -> None:
    first, second = (register.placements.get(defect_id) for defect_id in (first_id, second_id))
    if first and second and first.position.location and second.position.location:
        distance = compute_distance(first.position.location, second.position.location)
        if distance > _MAX_MERGE_DISTANCE:
            raise UserError(f"{first_id} and {second_id} are {distance:,.0f} m apart, so they are not one defect.")


def _normalize_id(text: str) -> str:
    characters = text.upper().translate(_CONFUSABLE_CHARACTERS)
    return f"{characters[:4]}-{characters[4:]}"


def find_defects(register: Register, defect_ids: Sequence[str]) -> list[DefectState]:
    """Return the defects that have or had `defect_ids`, without duplicates. Case and hyphens are ignored."""
    states = derive_states(register)
    found = {}
    for text in defect_ids:
        defect_id = register.resolve_defect_id(_normalize_id(text))
        if defect_id not in states:
            hint = format_suggestion(defect_id, states)
            raise UserError(f"There is no defect {text!r}.{hint} Use the defect_id column of findings.csv.")
        found[defect_id] = states[defect_id]
    return list(found.values())
