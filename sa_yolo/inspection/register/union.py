"""Combine registers. Facts are only ever added, so a union loses no observation and no decision."""

from collections.abc import Iterable, Mapping
from typing import Any

from sa_yolo.inspection.register.model import Event, Register
from sa_yolo.inspection.survey import Observation, Survey, SurveyImage, compute_digest


class RegisterUnion:
    """Collects earlier surveys with `add_surveys`, and then the current one with `set_current` and `absorb_current`."""

    def __init__(self) -> None:
        self._register = Register()
        self._events: list[Event] = []
        self._equal_ids: list[tuple[str, str]] = []

    def add_surveys(self, source: Register, surveys: Iterable[Survey]) -> None:
        """Add `surveys`, which belong to `source`, with their events."""
        known_surveys = {survey.id: survey for survey in self._register.surveys}
        survey_ids = set()
        for survey in surveys:
            survey_ids.add(survey.id)
            if survey.id in known_surveys:
                known_images = {image.id: image for image in known_surveys[survey.id].images}
                for image in survey.images:
                    if image.id in known_images:
                        self._absorb_observations(image, known_images[image.id])
                    else:
                        known_surveys[survey.id].images.append(image)
            else:
                self._register.surveys.append(survey)
        self._events += [event for event in source.events if event.survey_id in survey_ids]
        self._register.placements = source.placements | self._register.placements
        self.add_scale_marks(source.scale_marks)

    def add_scale_marks(self, entries: Mapping[str, dict[str, Any]]) -> None:
        """Keep the latest entry of each id, oldest first, so that another register's copy cannot undo a correction."""
        items = [*self._register.scale_marks.items(), *entries.items()]
        items.sort(key=lambda item: item[1].get("time", ""))
        self._register.scale_marks = {}
        for marks_id, entry in items:
            self._register.set_scale_marks(marks_id, entry)

    def set_current(self, survey: Survey, stored_id: str | None) -> None:
        """Add the current survey, with the id that it had in an earlier report or else one from its images."""
        survey.id = stored_id or compute_digest(
            sorted(image.id for image in survey.images), sorted(item.id for item in survey.observations)
        )
        while any(earlier.id == survey.id for earlier in self._register.surveys):  # as for a copy of a survey
            survey.id = compute_digest(survey.id)
        self._register.surveys.append(survey)

    def absorb_current(self, source: Register, successors: Mapping[SurveyImage, SurveyImage]) -> None:
        """Transfer the facts of the current survey of `source`, which is an earlier report of the same results.

        Args:
            source: The register of that report.
            successors: The current survey's image for each of the images that it continues.
        """
        survey_id = self._register.current.id
        new_ids = {}
        for image in source.current.images:
            if image in successors:
                new_ids[image.id] = successors[image].id
                new_ids |= self._absorb_observations(image, successors[image])
        for event in source.events:
            if event.survey_id == source.current.id:
                data = event.data
                if event.kind == "covered":
                    data = data | {"image": new_ids.get(data["image"])}
                subject = new_ids.get(event.subject, event.subject)
                self._events.append(event._replace(survey_id=survey_id, subject=subject, data=data))

    def add_events(self, events: Iterable[Event]) -> None:
        """Add those of `events` that belong to a known survey."""
        survey_ids = {survey.id for survey in self._register.surveys}
        self._events += [event for event in events if event.survey_id in survey_ids]

    def list_surveys(self) -> list[Survey]:
        return self._register.surveys

    def build_register(self) -> Register:
        register = self._register
        for event in sorted({event.identity: event for event in self._events}.values(), key=lambda event: event.time):
            register.add_event(event)
        earlier_observations = (item for survey in register.surveys[:-1] for item in survey.observations)
        earlier_ids = set(map(register.get_defect_id, earlier_observations))
        for kept_id, other_id in self._equal_ids:
            is_other_older = register.resolve_defect_id(other_id) in earlier_ids
            register.merge_defects(*(kept_id, other_id) if is_other_older else (other_id, kept_id))
        return register

    def _absorb_observations(self, source: SurveyImage, target: SurveyImage) -> dict[str, str]:
        """Copy the defect ids and the added boxes of `source`, and return the new id of each of its observations."""
        by_id = {observation.id: observation for observation in target.observations}
        new_ids = {}
        for observation in source.observations:
            new_id = compute_digest(target.id, observation.key)
            if new_id not in by_id and observation.score is None:
                by_id[new_id] = Observation(target, observation.class_name, observation.box, None, id=new_id)
                by_id[new_id].decision = observation.decision
                target.observations.append(by_id[new_id])
            if successor := by_id.get(new_id):
                new_ids[observation.id] = new_id
                if successor.defect_id and observation.defect_id:
                    self._equal_ids.append((successor.defect_id, observation.defect_id))
                successor.defect_id = successor.defect_id or observation.defect_id
        return new_ids
