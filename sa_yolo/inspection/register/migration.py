"""Read a report that has findings.json version 1 and no register. It needs only the report's own directory."""

import hashlib
import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inspection.finding_rows import BOX_COLUMNS, Row
from sa_yolo.inspection.register.decisions import record_decision
from sa_yolo.inspection.register.model import Placement, Register, create_defect_id
from sa_yolo.inspection.register.pictures import PictureStore, get_region_name, get_view_name
from sa_yolo.inspection.survey import ImageRegion, Observation, Position, Survey, SurveyImage, compute_digest
from sa_yolo.inspection.survey_reader import read_run_file
from sa_yolo.io.camera import CameraPose, CaptureMetadata
from sa_yolo.storage.review_records import Box, BoxDecision, ImageKey, format_box_key
from sa_yolo.storage.review_store import STORE_FILE_NAME

FILE_NAME = "findings.json"
_PAGE_DATA = re.compile(r'<script id="data"[^>]*>(.*?)</script>', re.DOTALL)
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError)
_POSITION_COLUMNS = (
    *("position_kind", "latitude", "longitude", "uncertainty_m"),
    *("width_m", "height_m", "size_uncertainty_m"),
)


class _Detections(NamedTuple):
    """What a detections.json that still exists says about one image."""

    run_digest: str
    has_store: bool
    keys: set[str]


def has_report(directory: Path) -> bool:
    return (directory / FILE_NAME).is_file()


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the report's findings.json, with `results` and `since` as absolute paths."""
    path = directory / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != 1:
            raise UserError(f"{path} has the unknown format version {content['format_version']}. Upgrade.")
        content["results"] = [(directory.resolve() / name).resolve() for name in content["results"]]
        content["since"] = content["since"] and (directory.resolve() / content["since"]).resolve()
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is malformed. Delete it, and regenerate the report with `sa-yolo report`.") from None
    return content


def migrate_report(directory: Path, pictures: PictureStore) -> Register:
    """Return the report's register, with the history of the reports that it was compared with, if they still exist."""
    try:
        return _StoredReport(directory).build_register(pictures, {directory.resolve()})
    except _READ_ERRORS as error:
        raise UserError(
            f"The report in {directory} is incomplete ({error}). Restore its report.html and findings.geojson, or "
            f"delete its {FILE_NAME} and regenerate it with `sa-yolo report`."
        ) from None


class _StoredReport:
    """The files of one report. findings.csv is not read, because users edit it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._content = read_settings(directory)
        features = json.loads((directory / "findings.geojson").read_bytes())["features"]
        self._rows: dict[int, Row] = {feature["id"]: feature["properties"] for feature in features}
        self._page = json.loads(_PAGE_DATA.findall((directory / "report.html").read_text("utf-8"))[0])
        self._detections: dict[ImageKey, _Detections] = {}

    def build_register(self, pictures: PictureStore, visited: Collection[Path]) -> Register:
        register = self._load_earlier_register(pictures, visited) or Register()
        register.earlier_numbers, register.numbers = register.numbers, {}
        used_ids = register.list_used_ids()
        if self._content["comparison"] and not register.surveys:
            self._add_survey(register, "an earlier survey")
            for row in self._content["unseen"]:
                register.earlier_numbers[self._add_unseen_row(register, row, pictures, used_ids)] = row["earlier_id"]
        earlier_ids = {number: defect_id for defect_id, number in register.earlier_numbers.items()}

        survey = self._add_survey(register, self._directory.resolve().name)
        survey.report_directory, survey.equipment = self._directory.resolve(), self._content["equipment"]
        self._read_runs(survey)
        images: dict[int, SurveyImage] = {}
        views = {row["id"]: row["views"] for row in self._page["rows"]}
        for entry in self._content["findings"]:
            row = self._rows[entry["id"]]
            if observations := self._add_observations(entry, views[entry["id"]], images, pictures):
                defect_id = self._add_defect(register, row, observations, pictures, used_ids)
                self._add_review(register, entry, observations[0], defect_id)
                self._add_comparison(register, row, defect_id, earlier_ids)
                register.numbers[register.resolve_defect_id(defect_id)] = row["id"]
        survey.images = [image for _, image in sorted(images.items()) if image.observations]
        for observation in survey.observations:
            if decision := observation.decision:
                observation.decision = None
                record_decision(register, survey, observation, decision)
        for row in self._content["unseen"]:
            register.numbers[earlier_ids[row["earlier_id"]]] = row["id"]
            if row["change"] == "not seen again":
                register.record_event("covered", earlier_ids[row["earlier_id"]], {"image": None, "box": None})
        register.comparison = self._content["comparison"]
        register.settings = {name: self._content[name] for name in ("equipment", "assets")}
        register.mark_equipment()
        return register

    def _load_earlier_register(self, pictures: PictureStore, visited: Collection[Path]) -> Register | None:
        """Return the history of the report that this one was compared with, unless another has taken its path."""
        since = self._content["since"]
        if not since or since in visited or not has_report(since):
            return None
        with suppress(UserError, *_READ_ERRORS):
            earlier = _StoredReport(since)
            expected_ids = {row["earlier_id"] for row in self._rows.values()} - {None}
            has_same_rows = expected_ids <= earlier._rows.keys() and all(
                earlier._rows[row["earlier_id"]][column] == row[column]
                for row in self._content["unseen"]
                for column in ("source", "score")
            )
            if expected_ids and has_same_rows:
                register = earlier.build_register(pictures, {*visited, since})
                if expected_ids <= {*register.numbers.values()}:
                    return register
        return None

    def _add_survey(self, register: Register, name: str) -> Survey:
        modified_time = datetime.fromtimestamp((self._directory / FILE_NAME).stat().st_mtime)
        capture_times = filter(None, (capture[0] for capture, *_ in self._content["cameras"].values()))
        sources = [row["source"] for row in self._rows.values()]
        survey = Survey(id=compute_digest(self._content["digest"], sources, len(register.surveys)), name=name)
        survey.time = max(capture_times, default=modified_time.isoformat(timespec="seconds"))
        survey.class_names = list(dict.fromkeys(row["class"] for row in self._rows.values()))
        register.surveys.append(survey)
        return survey

    def _read_runs(self, survey: Survey) -> None:
        """Add the results that are still where the report says, so that their review stores are imported."""
        keys = {key for entry in self._content["findings"] for _, key in entry["sightings"]}
        for path in filter(Path.is_file, self._content["results"]):
            run_file = read_run_file(path)
            has_store = (path.parent / STORE_FILE_NAME).is_file()
            detections = {
                ImageKey(entry["path"], entry.get("frame"), entry.get("page")): _Detections(
                    run_file.digest, has_store, {format_box_key(box["class"], box["xyxy"]) for box in entry["boxes"]}
                )
                for entry in records.read_detections(path)["images"]
            }
            if not keys or any(not keys.isdisjoint(item.keys) for item in detections.values()):
                survey.runs.append(run_file)
                self._detections |= detections

    def _add_observations(
        self, entry: dict[str, Any], views: list[Row], images: dict[int, SurveyImage], pictures: PictureStore
    ) -> list[Observation]:
        """Add a finding's views to `images`, best first. Of a video, only the best frame's index was stored."""
        row = self._rows[entry["id"]]
        keys = dict(entry["sightings"])
        observations: list[Observation] = []
        for view in views:
            index, key = view["image"], keys[view["image"]]
            if observations and self._page["images"][str(index)]["seconds"] is not None:
                continue
            if index not in images:
                images[index] = self._create_image(index, None if observations else row["frame"], row, pictures)
            image = images[index]
            observation = Observation(image, row["class"], tuple(view["box"]), view["score"])
            if view["score"] is None:
                observation.decision = _create_decision(row, key, observation)
            else:
                observation.class_name, *corners = key.rsplit(" ", 4)
                observation.box = cast(Box, tuple(map(float, corners)))
            is_thinned = image.key in self._detections and key not in self._detections[image.key].keys
            if view["score"] is None or row["status"] != "unchecked" or not is_thinned:
                observation.id = compute_digest(image.id, key)
                image.observations.append(observation)
                observations.append(observation)
        return observations

    def _create_image(self, index: int, frame: int | None, row: Row, pictures: PictureStore) -> SurveyImage:
        stored = self._page["images"][str(index)]
        image = SurveyImage(stored["source"], stored["width"], stored["height"], page=stored["page"], frame=frame)
        image.recorded_path, image.seconds, image.model = image.source, stored["seconds"], row["model"]
        if image.key in self._detections:
            image.run_digest = self._detections[image.key].run_digest
        if camera := self._content["cameras"].get(str(index)):
            image.capture, image.pose = CaptureMetadata(*camera[0]), camera[1] and CameraPose(*camera[1])
            image.is_heading_checked, image.heading_error, image.ground_distance = camera[2:]
        view_path = self._directory / f"views/{index + 1:06}.jpg"
        view = view_path.read_bytes() if view_path.is_file() else b""
        image.id = compute_digest(hashlib.sha256(view).hexdigest() if view else self._content["digest"], image.key)
        if view:
            pictures.write(get_view_name(image), view)
        pictures.attach_to(image)
        return image

    def _add_defect(
        self, register: Register, row: Row, observations: list[Observation], pictures: PictureStore, used_ids: set[str]
    ) -> str:
        defect_id = create_defect_id(observations[0].id, used_ids)
        for observation in observations:
            observation.defect_id = defect_id
        register.placements[defect_id] = Placement(Position(*(row[name] for name in _POSITION_COLUMNS)), row["asset"])
        crop_path = self._directory / f"crops/{row['id']:06}.jpg"
        if crop_path.is_file():
            pictures.write(get_region_name(ImageRegion(observations[0].image, _get_box(row))), crop_path.read_bytes())
        return defect_id

    def _add_unseen_row(self, register: Register, row: Row, pictures: PictureStore, used_ids: set[str]) -> str:
        """Add an earlier survey's finding, of which the report has only a row and a crop."""
        box = _get_box(row)
        image = SurveyImage(row["source"], math.ceil(box[2]) + 1, math.ceil(box[3]) + 1, page=row["page"])
        image.recorded_path, image.frame, image.seconds = image.source, row["frame"], row["seconds"]
        image.capture = CaptureMetadata(row["time"], row["camera_latitude"], row["camera_longitude"])
        image.id, image.model = compute_digest(register.current.id, row["id"]), row["model"]
        observation = Observation(image, row["class"], box, row["score"], id=image.id)
        image.observations.append(observation)
        register.current.images.append(image)
        record_decision(register, register.current, observation, _create_decision(row, observation.key, observation))
        return self._add_defect(register, row, [observation], pictures, used_ids)

    def _add_review(self, register: Register, entry: dict[str, Any], best: Observation, defect_id: str) -> None:
        """Record the finding's inherited review, and its own unless a review store will supply that."""
        row = self._rows[entry["id"]]
        inherited = entry["earlier"][3]
        if inherited and inherited[5]:
            status, _, severity, note, who, time = inherited
            data = {"status": None if status == "unchecked" else status, "severity": severity, "note": note}
            register.record_event("review", defect_id, data | {"time": time, "defect_ids": []}, who)
        has_own_review = row["reviewed_at"] and not (inherited and inherited[5] == row["reviewed_at"])
        detections = self._detections.get(best.image.key)
        if has_own_review and not (detections and detections.has_store):
            best.decision = _create_decision(row, best.key, best, tuple(entry["cropped"]))

    def _add_comparison(self, register: Register, row: Row, defect_id: str, earlier_ids: dict[int, str]) -> None:
        if row["earlier_id"] in earlier_ids:
            register.merge_defects(defect_id, earlier_ids[row["earlier_id"]])
        if row["change"] == "still there":
            register.earlier_numbers[register.resolve_defect_id(defect_id)] = row["earlier_id"]
            data = {"earlier_survey": register.surveys[-2].id, "area_ratio": None, "size_change": row["size_change"]}
            register.record_event("match", defect_id, data | {"has_same_appearance": row["status"] == "rejected"})


def _get_box(row: Row) -> Box:
    return cast(Box, tuple(row[name] for name in BOX_COLUMNS))


def _create_decision(row: Row, key: str, observation: Observation, box: Box | None = None) -> BoxDecision:
    """Convert a row's review columns. A box that a reviewer added is listed only if it is accepted."""
    is_added = observation.score is None
    return BoxDecision(
        key,
        "accepted" if is_added else row["status"],
        row["class"],
        box or observation.box,
        "drawn" if is_added else "finding",
        "person" if is_added else "model",
        severity=row["severity"],
        note=row["note"] or "",
        who=row["reviewed_by"] or "",
        time=row["reviewed_at"] or "",
    )
