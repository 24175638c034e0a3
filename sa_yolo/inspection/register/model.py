"""The register's facts in memory: surveys with their observations, and an append-only list of events."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import count
from typing import Any, Literal, NamedTuple

from sa_yolo.inspection.area.growth import AreaRatio
from sa_yolo.inspection.register.trends import compute_trends, group_fixed_views, select_end_samples
from sa_yolo.inspection.survey import Observation, Position, Survey, compute_digest

_ID_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's Base32

# The subject of "decision" and "split" is an observation, and that of the others is a defect. docs/formats.md lists
# each kind's data.
EventKind = Literal["decision", "review", "merge", "split", "match", "covered", "change"]


class Event(NamedTuple):
    """One fact about the observation or defect whose id is `subject`."""

    kind: EventKind
    survey_id: str
    subject: str
    data: dict[str, Any]
    time: str  # when it was recorded, in UTC
    who: str = ""  # empty for an automatic event

    @property
    def identity(self) -> str:
        return json.dumps(self, sort_keys=True)


class Placement(NamedTuple):
    """A defect's position and asset in the last survey that detected it."""

    position: Position
    asset: str


@dataclass(eq=False)
class Defect:
    """The observations and events of one permanent id, after merges and splits.

    Args:
        observations: By survey id, oldest survey first. Each list is sorted best first.
        series: For each observation in a fixed view, those of that view and survey, oldest first.
        trends: The result of `compute_trends` for each series.
    """

    id: str
    observations: dict[str, list[Observation]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    merged_ids: list[str] = field(default_factory=list)
    series: dict[Observation, list[Observation]] = field(default_factory=dict)
    trends: dict[Observation, AreaRatio] = field(default_factory=dict)

    @property
    def image_keys(self) -> set[tuple[str, str]]:
        """The survey id and the image id of each observation."""
        return {
            (survey_id, observation.image.id)
            for survey_id, observations in self.observations.items()
            for observation in observations
        }

    def is_outgrown(self, observation: Observation) -> bool:
        """Return whether later images of the same view and survey show the defect larger."""
        return observation in self.trends and self.trends[observation].change == "larger"

    def is_outdated(self, observation: Observation) -> bool:
        """Return whether they show it larger, or its mask smaller."""
        trend = self.trends.get(observation)
        return trend is not None and (trend.change == "larger" or (trend.is_mask and trend.change == "smaller"))

    def get_last_samples(self, observation: Observation) -> Sequence[Observation]:
        """Return the observations that show the defect's latest state in the view and survey of `observation`."""
        return select_end_samples(self.series.get(observation, [observation]))[1]

    def get_rank_key(self, observation: Observation) -> tuple[bool | str | float, ...]:
        """Rank by pixels, by being up to date and not rejected, by a reviewed or else a whole mask, and by score."""
        region = observation.region
        return (
            *(observation.image.has_pixels, observation.last_seen or ""),
            *(not self.is_outdated(observation), not observation.is_rejected),
            *(observation.has_reviewed_polygons, region.is_mask, region.is_mask and not region.is_cut),
            observation.score or 0,
        )


@dataclass(eq=False)
class Register:
    """The surveys and events of one report directory.

    Args:
        surveys: Oldest first. The last one is the current survey, which the report describes.
        events: In order of recording. Add to it with `add_event`.
        placements: By defect id.
        numbers: The `id` of each defect in this report's files, by defect id.
        earlier_numbers: The same for the earlier report.
        comparison_digest: The digest of the input from which the current survey was last compared.
        comparison: A summary of that comparison.
        settings: The report's options, as JSON values.
        scale_marks: By id, oldest first: the `points` and `points_m` of `ScaleMarks`, the marked image's features, and
            the `time` at which they were added, in UTC. Those of `watch` have only the points.
    """

    surveys: list[Survey] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    placements: dict[str, Placement] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    earlier_numbers: dict[str, int] = field(default_factory=dict)
    comparison_digest: str = ""
    comparison: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    scale_marks: dict[str, dict[str, Any]] = field(default_factory=dict)
    _merged_into: dict[str, str] = field(default_factory=dict)
    _split_into: dict[str, str] = field(default_factory=dict)  # by observation id

    @property
    def current(self) -> Survey:
        return self.surveys[-1]

    def add_event(self, event: Event) -> None:
        self.events.append(event)
        if event.kind == "merge":
            source, target = self.resolve_defect_id(event.subject), self.resolve_defect_id(event.data["into"])
            if source != target:
                self._merged_into[source] = target
        elif event.kind == "split":
            self._split_into[event.subject] = event.data["into"]
            self._merged_into.pop(event.data["into"], None)  # a split into a former id undoes its merge

    def record_event(
        self, kind: EventKind, subject: str, data: dict[str, Any], who: str = "", survey: Survey | None = None
    ) -> None:
        """Add an event to `survey`, by default the current one. Event times always increase."""
        time = create_timestamp(self.events[-1].time if self.events else "")
        self.add_event(Event(kind, (survey or self.current).id, subject, data, time, who))

    def set_scale_marks(self, marks_id: str, entry: dict[str, Any]) -> None:
        """Make `entry` the last of `scale_marks`, because the last one of a view counts."""
        self.scale_marks.pop(marks_id, None)
        self.scale_marks[marks_id] = entry

    def merge_defects(self, source_id: str, target_id: str, who: str = "") -> None:
        """Make `source_id` a former id of `target_id`."""
        if self.resolve_defect_id(source_id) != self.resolve_defect_id(target_id):
            self.record_event("merge", source_id, {"into": target_id}, who)

    def resolve_defect_id(self, defect_id: str) -> str:
        """Return the current id of a defect that has or had `defect_id`."""
        while defect_id in self._merged_into:
            defect_id = self._merged_into[defect_id]
        return defect_id

    def has_had_id(self, observation: Observation, defect_id: str) -> bool:
        """Return whether `observation` was part of the defect `defect_id` when that was merged into another."""
        current_id = self.get_assigned_id(observation)
        while current_id is not None and current_id != defect_id:
            current_id = self._merged_into.get(current_id)
        return current_id == defect_id

    def get_assigned_id(self, observation: Observation) -> str | None:
        """Return the defect id that `observation` was assigned or split into, before any merge."""
        return self._split_into.get(observation.id, observation.defect_id)

    def get_defect_id(self, observation: Observation) -> str | None:
        assigned_id = self.get_assigned_id(observation)
        return assigned_id and self.resolve_defect_id(assigned_id)

    def list_non_defect_classes(self, survey: Survey) -> set[str]:
        return {*survey.equipment, *survey.ignored_classes, *self.current.equipment}

    def mark_equipment(self) -> None:
        """Set each observation's `is_equipment`. An equipment box that is corrected to a defect class is a defect."""
        for survey in self.surveys:
            classes = self.list_non_defect_classes(survey)
            for observation in survey.observations:
                observation.is_equipment = classes >= {observation.class_name, observation.corrected_class}

    def get_earlier_part(self) -> "Register":
        """Return a read-only view without the current survey."""
        return replace(self, surveys=self.surveys[:-1])

    def list_used_ids(self) -> set[str]:
        assigned_ids = {observation.defect_id for survey in self.surveys for observation in survey.observations}
        return {*filter(None, assigned_ids), *self._merged_into, *self._split_into.values()}

    def group_defects(self) -> dict[str, Defect]:
        """Return every defect by id, in order of first observation. Equipment and withdrawn boxes are excluded."""
        defects: dict[str, Defect] = {}
        for survey in self.surveys:
            for observation in survey.observations:
                defect_id = self.get_defect_id(observation)
                if defect_id and not (observation.is_equipment or observation.is_withdrawn):
                    defect = defects.setdefault(defect_id, Defect(defect_id))
                    defect.observations.setdefault(survey.id, []).append(observation)
        events: dict[str, list[Event]] = defaultdict(list)
        for event in self.events:
            if event.kind != "decision":
                subject = event.data["from"] if event.kind == "split" else event.subject
                events[self.resolve_defect_id(subject)].append(event)
        for defect in defects.values():
            defect.events = events[defect.id]
            for observations in defect.observations.values():
                if len(observations) > 1:
                    for series in group_fixed_views(observations):
                        defect.series |= dict.fromkeys(series, series)
                        defect.trends |= compute_trends(series)
                    observations.sort(key=defect.get_rank_key, reverse=True)
        for former_id in self._merged_into:
            if target := defects.get(self.resolve_defect_id(former_id)):
                target.merged_ids.append(former_id)
        return defects


def create_timestamp(previous: str) -> str:
    """Return the time in UTC. It is later than the timestamp `previous`, if any, even if the clock was set back."""
    time = datetime.now(UTC)
    if previous:
        time = max(time, datetime.fromisoformat(previous) + datetime.resolution)
    return time.isoformat(timespec="microseconds")


def create_defect_id(seed: str, used_ids: set[str]) -> str:
    """Derive an id such as K73M-9QXA from `seed`, and add it to `used_ids`.

    The id depends on an observation and not on a counter, so every report of the same results assigns the same one. It
    starts with a letter, so that a spreadsheet keeps it as text.
    """
    for attempt in count():
        number = int(compute_digest(seed, attempt), 16)
        letters = _ID_ALPHABET[10:]
        text = letters[(number >> 35) % len(letters)] + "".join(_ID_ALPHABET[number >> 5 * i & 31] for i in range(7))
        defect_id = f"{text[:4]}-{text[4:]}"
        if defect_id not in used_ids:
            used_ids.add(defect_id)
            return defect_id
    raise AssertionError
