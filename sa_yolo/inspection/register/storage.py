"""register.sqlite. A report's file is written once and then only replaced, and that of `watch` is appended to in place.

The latter is in WAL mode, so in both cases a reader sees one snapshot and blocks no writer.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import deserialize_polygons, serialize_polygons
from sa_yolo.inspection.register import pictures
from sa_yolo.inspection.register.decisions import apply_decision_events
from sa_yolo.inspection.register.model import Event, Placement, Register
from sa_yolo.inspection.register.pictures import PictureStore
from sa_yolo.inspection.survey import FileStamp, MarkedView, Observation, Position, RunFile, Survey, SurveyImage
from sa_yolo.io.camera import CameraPose, CaptureMetadata
from sa_yolo.storage.review_records import PortablePath

FILE_NAME = "register.sqlite"
FORMAT_VERSION = 2
CAMERAS_TABLE_NAME = "cameras"  # only the register of `watch` has it
_BUSY_TIMEOUT_SECONDS = 60
# Each `data` column is a JSON object. JSON also represents file names that are not valid UTF-8.
_TABLES = (
    "report (data TEXT NOT NULL)",
    "surveys (id TEXT PRIMARY KEY, data TEXT NOT NULL)",
    "images (survey TEXT NOT NULL, id TEXT NOT NULL, content_id TEXT, data TEXT NOT NULL)",
    "observations (survey TEXT NOT NULL, image TEXT NOT NULL, id TEXT NOT NULL, defect TEXT, data TEXT NOT NULL)",
    "defects (id TEXT PRIMARY KEY, data TEXT NOT NULL)",
    """events (kind TEXT NOT NULL, survey TEXT NOT NULL, subject TEXT NOT NULL, data TEXT NOT NULL,
        time TEXT NOT NULL, who TEXT NOT NULL)""",
    pictures.TABLE,
)
# The attributes that `data` stores under their own names.
_REPORT_FIELDS = ("numbers", "earlier_numbers", "comparison_digest", "comparison", "settings", "scale_marks")
_SURVEY_FIELDS = (
    *("name", "time", "class_names", "equipment", "ignored_classes"),
    *("warnings", "facts", "problems", "association_digest", "is_watch"),
)
_IMAGE_FIELDS = (
    *("source", "recorded_path", "run_digest", "model", "width", "height", "page", "frame", "seconds"),
    *("is_heading_checked", "heading_error", "ground_distance", "fixed_view", "marked_view"),
)
_OBSERVATION_FIELDS = ("class_name", "score", "track_id", "equipment_index", "last_seen")


class RegisterFiles:
    """Reads existing registers and writes a new one. Their pictures are available until `close`.

    Args:
        staging_directory: Where to create the new file.
    """

    def __init__(self, staging_directory: Path) -> None:
        self._connections = ExitStack()
        self._target = self._connect(staging_directory / FILE_NAME, "rwc")
        self._target.execute("PRAGMA journal_mode = OFF")  # a failed update discards the whole file
        create_tables(self._target)
        self.pictures = PictureStore(self._target)

    def close(self) -> None:
        self._connections.close()

    def read(self, directory: Path) -> Register:
        with _convert_to_user_error(directory):
            database = self._connect(directory / FILE_NAME, "ro")
            database.execute("BEGIN")  # the snapshot includes the pictures
            register = _read_register(database, directory)
            self.pictures.add_source(database)
        for survey in register.surveys:
            for image in survey.images:
                self.pictures.attach_to(image)
        return register

    def write(self, register: Register, directory: Path) -> None:
        """Write and commit the new file. Its relative paths start at `directory`, where it will be moved."""
        writer = RegisterWriter(self._target, directory)
        writer.write_report_state(register)
        for survey in register.surveys:
            writer.write_survey(survey)
            writer.add_images(survey, survey.images)
            writer.add_observations(survey, survey.observations)
        writer.add_events(register.events)
        self._target.commit()

    def _connect(self, path: Path, mode: str) -> sqlite3.Connection:
        return self._connections.enter_context(closing(connect_database(path, mode)))


class RegisterWriter:
    """Writes rows in the caller's transaction. Relative paths start at `directory`."""

    def __init__(self, database: sqlite3.Connection, directory: Path) -> None:
        self._database = database
        self._paths = _PathSerializer(directory)

    def write_report_state(self, register: Register) -> None:
        """Replace the report's options, finding numbers and placements."""
        self._database.execute("DELETE FROM report")
        self._insert_rows("report", [(_get_fields(register, _REPORT_FIELDS),)])
        placements = register.placements.items()
        self._insert_rows("defects", [(defect_id, placement._asdict()) for defect_id, placement in placements])

    def write_survey(self, survey: Survey) -> None:
        """Add or replace the row of `survey`, without its images."""
        data = _get_fields(survey, _SURVEY_FIELDS)
        data["runs"] = [(self._paths.serialize(run.path), run.digest) for run in survey.runs]
        data["report_directory"] = survey.report_directory and self._paths.serialize(survey.report_directory)
        self._insert_rows("surveys", [(survey.id, data)])

    def add_images(self, survey: Survey, images: Iterable[SurveyImage]) -> None:
        rows = [(survey.id, image.id, image.content_id, _serialize_image(image, self._paths)) for image in images]
        self._insert_rows("images", rows)

    def add_observations(self, survey: Survey, observations: Iterable[Observation]) -> None:
        rows = [
            (survey.id, item.image.id, item.id, item.defect_id, _serialize_observation(item)) for item in observations
        ]
        self._insert_rows("observations", rows)

    def add_events(self, events: Iterable[Event]) -> None:
        self._insert_rows("events", list(events))

    def _insert_rows(self, table: str, rows: list[tuple]) -> None:
        if rows:
            self._database.executemany(
                f"REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})",
                ([json.dumps(value) if isinstance(value, dict) else value for value in row] for row in rows),
            )


def create_tables(database: sqlite3.Connection) -> None:
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    for table in _TABLES:
        database.execute(f"CREATE TABLE {table}")


def has_table(database: sqlite3.Connection, name: str) -> bool:
    return database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None


def has_register(directory: Path) -> bool:
    return (directory / FILE_NAME).is_file()


def read_register(directory: Path) -> Register:
    """Read the register of `directory` without its pictures."""
    with open_for_reading(directory) as database:
        return _read_register(database, directory)


def read_current_survey(directory: Path) -> Survey:
    """Read the survey that the report in `directory` describes, without its images."""
    with open_for_reading(directory) as database:
        return _read_surveys(database, directory)[-1]


def read_manual_events(directory: Path) -> list[Event]:
    """Read the events that `sa-yolo defects` recorded in the register of `directory`."""
    with open_for_reading(directory) as database:
        return _read_events(database, "WHERE kind != 'decision' AND who != ''")


def read_scale_marks(directory: Path) -> dict[str, dict[str, Any]]:
    """Read only the `scale_marks` of the register of `directory`."""
    with open_for_reading(directory) as database:
        (data,) = database.execute("SELECT data FROM report").fetchone()
        return json.loads(data).get("scale_marks", {})


@contextmanager
def open_for_reading(directory: Path) -> Iterator[sqlite3.Connection]:
    with _convert_to_user_error(directory), closing(connect_database(directory / FILE_NAME, "ro")) as database:
        database.execute("BEGIN")
        yield database


def connect_database(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True, check_same_thread=False)


def _read_surveys(database: sqlite3.Connection, directory: Path) -> list[Survey]:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise UserError(f"{directory / FILE_NAME} has format version {version}, from a later sa_yolo. Upgrade.")
    paths = _PathSerializer(directory)
    surveys = []
    for survey_id, text in database.execute("SELECT * FROM surveys ORDER BY rowid"):
        data = json.loads(text)
        data["runs"] = _deserialize_runs(data, paths)
        data["report_directory"] = data["report_directory"] and paths.deserialize(data["report_directory"])
        if has_table(database, CAMERAS_TABLE_NAME):
            data["report_directory"] = directory.resolve()
        surveys.append(Survey(id=survey_id, **data))
    return surveys


def _read_register(database: sqlite3.Connection, directory: Path) -> Register:
    paths = _PathSerializer(directory)
    surveys = {survey.id: survey for survey in _read_surveys(database, directory)}
    register = Register(**json.loads(database.execute("SELECT data FROM report").fetchone()[0]))
    images = {}
    for survey_id, image_id, content_id, text in database.execute("SELECT * FROM images ORDER BY rowid"):
        data = json.loads(text)
        data["capture"] = CaptureMetadata(*data["capture"])
        data["pose"] = data["pose"] and CameraPose(*data["pose"])
        data["marked_view"] = MarkedView(*data["marked_view"]) if data.get("marked_view") else None
        data["stamp"] = data["stamp"] and FileStamp(paths.deserialize(data["stamp"][0]), *data["stamp"][1:])
        images[survey_id, image_id] = SurveyImage(id=image_id, content_id=content_id, **data)
        surveys[survey_id].images.append(images[survey_id, image_id])
    for *image_key, observation_id, defect_id, text in database.execute("SELECT * FROM observations ORDER BY rowid"):
        data = json.loads(text)
        data["box"] = tuple(data["box"])
        data["polygons"] = deserialize_polygons(data.get("polygons") or ()) or None
        image = images[image_key[0], image_key[1]]
        image.observations.append(Observation(image, id=observation_id, defect_id=defect_id, **data))
    for defect_id, text in database.execute("SELECT * FROM defects"):
        data = json.loads(text)
        register.placements[defect_id] = Placement(Position(*data["position"]), data["asset"])
    register.surveys = list(surveys.values())
    for survey in register.surveys:
        if survey.is_watch and survey.report_directory:
            for image in survey.images:  # the file's name identifies its content
                file = survey.report_directory / image.recorded_path
                image.file = file if file.is_file() else None
    for event in _read_events(database):
        register.add_event(event)
    apply_decision_events(register)
    register.mark_equipment()
    return register


def _read_events(database: sqlite3.Connection, condition: str = "") -> list[Event]:
    rows = database.execute(f"SELECT * FROM events {condition} ORDER BY rowid")
    return [Event(*row)._replace(data=json.loads(row[3])) for row in rows]


class _PathSerializer:
    """Converts paths to and from `PortablePath`s, which survive a move of `directory`. It resolves each parent once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._serialized: dict[Path, PortablePath] = {}
        self._deserialized: dict[tuple[str, str], Path] = {}

    def serialize(self, path: Path) -> tuple[str, str, str]:
        if path.parent not in self._serialized:
            self._serialized[path.parent] = PortablePath.from_path(path.parent, self._directory)
        return *self._serialized[path.parent], path.name

    def deserialize(self, value: list[str]) -> Path:
        relative, absolute, name = value
        if (relative, absolute) not in self._deserialized:
            existing_paths = PortablePath(relative, absolute).find_existing_paths(self._directory)
            self._deserialized[relative, absolute] = existing_paths[0] if existing_paths else Path(absolute)
        return self._deserialized[relative, absolute] / name


def _deserialize_runs(survey_data: dict[str, Any], paths: _PathSerializer) -> list[RunFile]:
    return [RunFile(paths.deserialize(path), digest) for path, digest in survey_data["runs"]]


def _serialize_image(image: SurveyImage, paths: _PathSerializer) -> dict[str, Any]:
    stamp = image.stamp and (paths.serialize(image.stamp.path), *image.stamp[1:])
    return _get_fields(image, _IMAGE_FIELDS) | {"capture": image.capture, "pose": image.pose, "stamp": stamp}


def _serialize_observation(observation: Observation) -> dict[str, Any]:
    polygons = observation.polygons and serialize_polygons(observation.polygons)
    return _get_fields(observation, _OBSERVATION_FIELDS) | {"box": observation.box, "polygons": polygons}


def _get_fields(item: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


@contextmanager
def _convert_to_user_error(directory: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"Cannot read {directory / FILE_NAME} ({error}). It holds the defects' history, so restore it from a "
            "backup. If there is none, delete it and run `sa-yolo report` with the same --since as before."
        ) from None
