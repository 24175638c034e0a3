"""Derive a defect's state and history from its observations and events. Nothing here is stored."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sa_yolo.inspection.area.growth import AreaRatio
from sa_yolo.inspection.register.model import Defect, Event, Register
from sa_yolo.inspection.register.survey_growth import ObservationIndex, SurveyGrowth, measure_fixed_views, measure_match
from sa_yolo.inspection.survey import (
    Finding,
    FindingReview,
    HistoryEntry,
    ImageRegion,
    Observation,
    ReviewStatus,
    Survey,
    SurveyImage,
)
from sa_yolo.storage.review_records import SEVERITIES

_MAX_REFERENCE_COUNT = 3  # per defect and survey
_MIN_GROWTH_MARGIN = 1.25  # over several surveys, where small errors of each step could accumulate


class _Vote(NamedTuple):
    """A person's decision on one observation or, if `observation` is None, on the whole defect."""

    status: ReviewStatus | None  # None leaves the status unchanged
    severity: str | None
    note: str
    who: str
    time: str
    survey_id: str
    defect_ids: Sequence[str]  # the ids that it was made on, before any later merge
    observation: Observation | None = None
    repair_date: str | None = None  # ISO 8601
    image_ids: Collection[str] = ()  # those that showed the defect in that survey when a repair was recorded

    def describe(self, value: str | None) -> str:
        location = f" in {self.observation.image.source}" if self.observation else ""
        return f"{value} by {self.who or 'a reviewer'}{location}"


class DefectState:
    """Replays one defect's surveys in order.

    Attributes:
        finding: The result, without a number, a position or a priority.
        is_listed: Whether the current report lists the defect. It omits those that an earlier report closed.
        growth_by_survey: For each survey that detected it, oldest first.
    """

    def __init__(
        self, register: Register, defect: Defect, images: dict[str, SurveyImage], observations: ObservationIndex
    ) -> None:
        self.defect = defect
        self.finding = Finding(0, [], defect_id=defect.id, merged_ids=defect.merged_ids)
        self._register = register
        self.growth_by_survey: list[SurveyGrowth] = []
        self._images = images
        self._observations = observations
        self._acceptances: list[_Vote] = []
        self._rejections: list[_Vote] = []
        self._repair: _Vote | None = None
        self._severities: list[_Vote] = []
        self._votes: list[_Vote] = []
        self._seen_ids: set[str] = set()  # of observations and of images
        self._last_survey_id: str | None = None
        self._rejected_survey_id: str | None = None
        for survey in register.surveys:
            self._replay_survey(survey)
        self.finding.review = self._build_review()
        current_id = register.current.id
        is_decided_now = any(vote.survey_id == current_id for vote in self._votes)
        self.is_listed = self._last_survey_id == current_id or is_decided_now or not self.finding.review.is_closed

    def select_references(self, survey_count: int = 1) -> list[Observation]:
        """Return the observations that a later survey is compared with.

        They are the best views in each of the last `survey_count` surveys that detected the defect, and in the one in
        which it was last rejected, or else accepted, or else first detected. So one poor box cannot move the defect.
        """
        by_survey = self.defect.observations
        references = []
        accepted_ids = [vote.survey_id for vote in self._acceptances if vote.observation]
        anchor_id = self._rejected_survey_id if self._rejections else None
        for survey_id in (*list(by_survey)[-survey_count:], anchor_id or [next(iter(by_survey)), *accepted_ids][-1]):
            best, *others = by_survey[survey_id]
            views = [best, *sorted(others, key=lambda observation: observation.decision is None)]
            references += [view for view in views if view.image.has_pixels][:_MAX_REFERENCE_COUNT]
        return list(dict.fromkeys(references))

    def _replay_survey(self, survey: Survey) -> None:
        observations = self.defect.observations.get(survey.id, [])
        events = [event for event in self.defect.events if event.survey_id == survey.id]
        self.finding.age += self._last_survey_id is not None
        self.finding.covering_region = None
        self._set_ratio(None)
        if observations:
            self._replay_detection(survey, observations, events)
        elif self._last_survey_id is not None:
            self._replay_absence(survey, events)
        for event in events:
            if event.kind == "change":
                self._replay_change(event)
        votes = [self._convert_decision(observation, survey) for observation in observations if observation.decision]
        votes += [_convert_event(event) for event in events if event.kind == "review"]
        history = self.finding.history
        first_decision_index = len(history)
        for vote in sorted(votes, key=lambda vote: vote.time):
            self._replay_vote(vote)
        repair = self._repair
        if repair and repair.survey_id == survey.id:  # results may have been added to the survey since the repair
            added_images = (item.image for item in observations if item.image.id not in repair.image_ids)
            if any(map(self._is_after_repair_date, added_images)):
                self._repair, self.finding.change = None, "reopened"
                self._add_history(repair.time, "Reopened, because it was detected in images that were added later.")
        for event in events:
            if event.kind in ("merge", "split") and event.who:
                action = f"Merged with {event.subject}" if event.kind == "merge" else f"Split off {event.data['into']}"
                self._add_history(event.time, f"{action} by {event.who}.")
        history[first_decision_index:] = sorted(history[first_decision_index:], key=lambda entry: entry.time[:19])

    def _replay_detection(self, survey: Survey, observations: list[Observation], events: list[Event]) -> None:
        finding = self.finding
        matches = {event.data["earlier_survey"]: event.data for event in events if event.kind == "match"}
        finding.change = "still there" if self._last_survey_id or matches else "new"
        text = "Detected again" if finding.change == "still there" else "First detected"
        text += f" in {survey.name}, in {len(observations):,} image(s)"
        # The last match is used if the defect's previous survey has none, as in a migrated report.
        text += self._replay_growth(survey, matches.get(self._last_survey_id) or next(reversed(matches.values()), None))

        new_images = (observation.image for observation in observations if observation.image.id not in self._seen_ids)
        if self._repair and any(map(self._is_after_repair_date, new_images)):
            self._repair = None
            self._acceptances, self._rejections = [], []
            finding.change = "reopened"
            text += ". Reopened, because it was marked as repaired"
        if self._rejections and not self._seen_ids.issuperset(observation.id for observation in observations):
            match = matches.get(self._rejected_survey_id)
            if not match or not match["has_same_appearance"] or self._has_grown(survey, match):
                self._votes = [vote for vote in self._votes if vote.status != "rejected"]  # the history keeps them
                self._rejections = []
                text += ". The rejection is not inherited, because it has grown or looks different"

        times = [observation.image.capture.time or survey.time for observation in observations]
        finding.first_seen = finding.first_seen or min(times)
        finding.last_seen = max(*times, *(observation.last_seen or "" for observation in observations))
        finding.observations = observations
        self._add_history(min(times), f"{text}.", ImageRegion(finding.best.image, finding.best.corrected_box))
        self._seen_ids.update(*((observation.id, observation.image.id) for observation in observations))
        self._last_survey_id = survey.id

    def _replay_growth(self, survey: Survey, match: dict[str, Any] | None) -> str:
        """Apply the data of a `match` event, or else the growth within `survey`, and return text for the history."""
        finding = self.finding
        if match:
            growth = measure_match(self.defect, survey, match, self._observations)
            self.growth_by_survey.append(growth)
            if growth.ratio is None:  # a migrated report may have only this
                finding.size_change = match["size_change"]
                return ""
            self._set_ratio(growth.ratio)
            # The error of each area between the first and the last cancels, so the margins do not multiply.
            earlier_margin = finding.growth_margin if finding.growth != 1 else _MIN_GROWTH_MARGIN
            finding.growth_margin = max(growth.ratio.margin, earlier_margin)
            finding.growth *= growth.ratio.value
            text = f", at {growth.ratio.value:.2f} times its previous area"
            part_counts = [len(parts) for pair in growth.pairs[:1] for parts in pair.find_parts()]
            if max(part_counts, default=1) > 1:
                text += f" (in total, of {part_counts[0]} part(s) then and {part_counts[1]} now)"
            return text
        growth = measure_fixed_views(self.defect, survey)
        self.growth_by_survey.append(growth._replace(ratio=None))
        ratio = growth.ratio
        if ratio is None or ratio.change == "no clear change" or (ratio.change == "smaller" and not ratio.is_mask):
            return ""
        self._set_ratio(ratio)
        finding.growth, finding.growth_margin = ratio.value, ratio.margin
        return f", during which it {'grew' if ratio.value > 1 else 'shrank'} to {ratio.value:.2f} times its area"

    def _has_grown(self, survey: Survey, match: dict[str, Any]) -> bool:
        ratio = measure_match(self.defect, survey, match, self._observations).ratio
        return (ratio.change if ratio else match["size_change"]) == "larger"

    def _set_ratio(self, ratio: AreaRatio | None) -> None:
        self.finding.area_ratio = None if ratio is None else round(ratio.value, 3)
        self.finding.area_ratio_interval = None if ratio is None else (ratio.low, ratio.high)
        self.finding.size_change = None if ratio is None else ratio.change

    def _is_after_repair_date(self, image: SurveyImage) -> bool:
        """Return False only if `image` is known to predate the repair."""
        repair_date = self._repair and self._repair.repair_date
        return not (repair_date and image.capture.time and image.capture.time < repair_date)

    def _replay_absence(self, survey: Survey, events: list[Event]) -> None:
        coverage = next((event.data for event in reversed(events) if event.kind == "covered"), None)
        self.finding.change = "not photographed" if coverage is None else "not seen again"
        if coverage and coverage["image"] in self._images:
            self.finding.covering_region = ImageRegion(self._images[coverage["image"]], tuple(coverage["box"]))
        text = f"{self.finding.change.capitalize()} in {survey.name}."
        if coverage and "joined" in coverage:
            self.finding.change = "joined another"
            text = f"Part of {self._register.resolve_defect_id(coverage['joined'])} in {survey.name}."
        self._add_history(survey.time, text, self.finding.covering_region)

    def _replay_change(self, event: Event) -> None:
        """Apply a change that `watch` confirmed after the first detection."""
        finding, data = self.finding, event.data
        image = self._images.get(data["image"])
        region = ImageRegion(image, tuple(data["box"])) if image else None
        if data["type"] == "defect.cleared":
            finding.change, finding.covering_region, text = "not seen again", region, "Cleared"
        elif data["type"] == "defect.grown":
            finding.change, finding.covering_region = "still there", None
            finding.area_ratio, finding.size_change = data["area_ratio"], "larger"
            finding.area_ratio_interval = data.get("area_ratio_interval")
            finding.growth = max(finding.growth, data["area_ratio"])
            text = f"Grown to {data['area_ratio']:.2f} times its previous area"
        else:
            finding.change, finding.covering_region, text = "still there", None, "Detected again"
            finding.growth = 1.0  # any earlier growth was that of the stain that it replaces
            self._set_ratio(None)
        self._add_history(data["time"], f"{text}, in camera {data['camera']}.", region)

    def _replay_vote(self, vote: _Vote) -> None:
        self._votes.append(vote)
        if vote.observation is None and vote.status:
            self._clear_status(vote)
        if vote.status == "accepted":
            self._acceptances.append(vote)
        elif vote.status == "rejected" and vote.observation and self.defect.is_outgrown(vote.observation):
            self._votes.pop()
            vote = vote._replace(note=f"{vote.note}; " * bool(vote.note) + "it has grown since, so it stays open")
        elif vote.status == "rejected":
            self._rejections.append(vote)
            self._rejected_survey_id = self._last_survey_id
        if vote.severity:  # a later survey's rating replaces an earlier one, except that of a rejected box
            is_replacing = vote.status != "rejected" or vote.observation is None
            self._severities = [
                other
                for other in self._severities
                if not is_replacing or (vote.observation and other.survey_id == vote.survey_id and other.observation)
            ] + [vote]
        details = [
            f"on {vote.repair_date}" if vote.repair_date else "",
            f"severity {vote.severity}" if vote.severity else "",
            vote.note,
        ]
        action = "Reopened" if vote.status == "unchecked" and not vote.observation else vote.status or "unchecked"
        text = vote.describe("Edited" if action == "unchecked" else action.capitalize())
        if action != "unchecked" or any(details):
            self._add_history(vote.time, f"{text}: {'; '.join(filter(None, details))}" if any(details) else f"{text}.")

    def _clear_status(self, vote: _Vote) -> None:
        """Apply a decision on the whole defect. A rejection does not cover the acceptances of a later merge."""
        self._repair = vote if vote.status == "repaired" else None
        self._rejections = []
        self._acceptances = [
            acceptance
            for acceptance in self._acceptances
            if vote.status == "rejected" and set(acceptance.defect_ids).isdisjoint(vote.defect_ids)
        ]

    def _convert_decision(self, observation: Observation, survey: Survey) -> _Vote:
        decision = observation.decision
        assert decision is not None
        # A box that is corrected to an equipment class is not a defect.
        is_equipment = decision.class_name in self._register.list_non_defect_classes(survey)
        status = "rejected" if is_equipment else decision.status
        defect_ids = [self._register.get_assigned_id(observation) or ""]
        return _Vote(
            status, decision.severity, decision.note, decision.who, decision.time, survey.id, defect_ids, observation
        )

    def _build_review(self) -> FindingReview:
        deciding_votes = [self._repair] if self._repair else self._acceptances or self._rejections
        edits = [vote for vote in self._votes if vote.status in (None, "unchecked")]
        last_vote = next(reversed(deciding_votes or edits), None)
        return FindingReview(
            (deciding_votes and deciding_votes[-1].status) or "unchecked",
            self._select_class_name(),
            max((vote.severity for vote in self._severities), key=(None, *SEVERITIES).index, default=None),
            "; ".join(dict.fromkeys(vote.note for vote in self._votes if vote.note)),
            last_vote.who if last_vote else "",
            last_vote.time if last_vote else "",
            "" if self._repair else self._describe_conflicts(),
        )

    def _select_class_name(self) -> str | None:
        """Return the last class that a reviewer chose or accepted. An overridden rejection's does not count."""
        votes = [vote for vote in self._votes if vote.status != "rejected"]
        votes += [] if self._acceptances else self._rejections
        observations = [vote.observation for vote in votes if vote.observation]
        accepted = [vote.observation for vote in votes if vote.observation and vote.status == "accepted"]
        corrected = [item for item in observations if item.corrected_class != item.class_name]
        selected = corrected or accepted
        return selected[-1].corrected_class if selected else None

    def _describe_conflicts(self) -> str:
        conflicts: list[Iterable[str]] = []
        if self._acceptances and self._rejections:
            conflicts.append([self._acceptances[-1].describe("accepted"), self._rejections[-1].describe("rejected")])
        classes = {vote.observation.corrected_class: vote for vote in self._acceptances if vote.observation}
        for name, votes in (("class", classes), ("severity", {vote.severity: vote for vote in self._severities})):
            if len(votes) > 1:
                conflicts.append([vote.describe(f"{name} {value}") for value, vote in votes.items()])
        return "; ".join(", but ".join(conflict) for conflict in conflicts)

    def _add_history(self, time: str, text: str, region: ImageRegion | None = None) -> None:
        self.finding.history.append(HistoryEntry(time, text, region))


def derive_states(register: Register) -> dict[str, DefectState]:
    """Return the state of every defect, by id."""
    images = {image.id: image for survey in register.surveys for image in survey.images}
    observations = {(survey.id, item.id): item for survey in register.surveys for item in survey.observations}
    defects = register.group_defects().values()
    return {defect.id: DefectState(register, defect, images, observations) for defect in defects}


def _convert_event(event: Event) -> _Vote:
    data = event.data
    vote = _Vote(
        data["status"], data["severity"], data["note"], event.who, data["time"], event.survey_id, data["defect_ids"]
    )
    return vote._replace(repair_date=data.get("repair_date"), image_ids=set(data.get("image_ids", ())))
