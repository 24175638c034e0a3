"""Copy the decisions of review stores into the register, where they outlive the results directories."""

from dataclasses import asdict, replace
from pathlib import Path

from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.survey import Observation, Survey, SurveyImage, compute_digest
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.storage.review_records import BoxDecision, ImageReview
from sa_yolo.storage.review_store import read_decisions


def apply_decision_events(register: Register) -> None:
    """Set each observation's `decision` to the last one that the register recorded."""
    latest = {(event.survey_id, event.subject): event.data for event in register.events if event.kind == "decision"}
    for survey in register.surveys:
        for observation in survey.observations:
            data = latest.get((survey.id, observation.id))
            observation.decision = None if data is None else replace(BoxDecision(**data), xyxy=tuple(data["xyxy"]))


def import_decisions(register: Register, survey: Survey, run_digest: str | None, directory: Path) -> None:
    """Record the new decisions of the review store in `directory`, on the images of the run `run_digest`."""
    images = {image.key: image for image in survey.images if image.run_digest == run_digest}
    for key, review in read_decisions(directory).items():
        image = images.get(key)
        if image and _is_review_of(review, image):
            _import_review(register, survey, image, review)


def record_decision(register: Register, survey: Survey, observation: Observation, decision: BoxDecision) -> None:
    if observation.decision != decision:
        observation.decision = decision
        register.record_event("decision", observation.id, asdict(decision), decision.who, survey)


def _is_review_of(review: ImageReview, image: SurveyImage) -> bool:
    """Return whether the reviewer saw `image`, or the re-encoded copy that is now its file."""
    if None in (review.content_id, image.content_id) or review.content_id == image.content_id:
        return True
    return image.file is not None and ContentLocator().get_content_id(image.file) == review.content_id


def _import_review(register: Register, survey: Survey, image: SurveyImage, review: ImageReview) -> None:
    known_keys = set()
    for observation in image.observations:
        known_keys.add(observation.key)
        if observation.key in review.boxes:
            record_decision(register, survey, observation, review.boxes[observation.key])
    for decision in review.list_added_boxes():
        if decision.key not in known_keys:
            observation_id = compute_digest(image.id, decision.key)
            image.observations.append(Observation(image, decision.class_name, decision.xyxy, None, id=observation_id))
            record_decision(register, survey, image.observations[-1], decision)
