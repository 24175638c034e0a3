"""Create the register of an output directory, and append each confirmed change with its evidence."""

import json
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.inspection.register import cameras, storage
from sa_yolo.inspection.register.cameras import CameraStatus
from sa_yolo.inspection.register.model import Event, EventKind, Register, create_defect_id
from sa_yolo.inspection.register.pictures import get_view_name
from sa_yolo.inspection.survey import Survey, SurveyImage, compute_digest
from sa_yolo.monitor import state
from sa_yolo.monitor.database import connect_register, write_transaction
from sa_yolo.monitor.outbox import create_outbox_tables
from sa_yolo.monitor.sources.cursors import create_cursor_tables

_STAGING_NAME = ".register-staging.sqlite"
_INDEXES = (
    "observations_by_id ON observations (id)",
    "observations_by_defect ON observations (defect)",
    "manual_events ON events (who) WHERE who != ''",
)
_MAX_WAL_BYTES = 2**23  # to which the log is truncated after a long-running reader has let it grow


class WatchRegister:
    """The rows that reports read. Every method runs in the caller's transaction."""

    def __init__(self, database: sqlite3.Connection, directory: Path) -> None:
        self.database = database
        self.directory = directory
        self.survey = storage.read_current_survey(directory)
        self._writer = storage.RegisterWriter(database, directory)

    def set_model(self, class_names: Sequence[str], equipment: Sequence[str], facts: dict[str, str]) -> None:
        """Add the model's classes to those of any earlier one."""
        survey = self.survey
        earlier_equipment = (name for name in survey.equipment if name not in class_names)
        survey.equipment = [*earlier_equipment, *equipment]
        survey.class_names = list(dict.fromkeys([*survey.class_names, *class_names]))
        survey.facts = facts
        self._writer.write_survey(survey)

    def allocate_defect_id(self, seed: str, reserved_ids: set[str]) -> str:
        while True:
            defect_id = create_defect_id(seed, reserved_ids)
            if not self.database.execute("SELECT 1 FROM observations WHERE defect = ?", (defect_id,)).fetchone():
                return defect_id

    def add_image(self, image: SurveyImage, view_jpeg: bytes, entry: dict[str, Any]) -> None:
        """Add an evidence image with its observations. `entry` is its form in detections.json."""
        self._writer.add_images(self.survey, [image])
        self._writer.add_observations(self.survey, image.observations)
        self.database.execute("REPLACE INTO pictures VALUES (?, ?)", (get_view_name(image), view_jpeg))
        self.database.execute("REPLACE INTO evidence VALUES (?, ?)", (image.id, json.dumps(entry)))
        self.survey.time = image.capture.time or self.survey.time
        self._writer.write_survey(self.survey)

    def add_event(self, kind: EventKind, defect_id: str, data: dict[str, Any], who: str = "") -> None:
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        self._writer.add_events([Event(kind, self.survey.id, defect_id, data, time, who)])

    def add_scale_marks(self, marks: ScaleMarks) -> str:
        """Store a camera's `marks`, and return their id."""
        marks_id = compute_digest(marks.points, marks.points_m)
        patch = {"scale_marks": {marks_id: {"points": marks.points, "points_m": marks.points_m}}}
        self.database.execute("UPDATE report SET data = json_patch(data, ?)", (json.dumps(patch),))
        return marks_id

    def set_last_seen(self, observation_id: str, time: str) -> None:
        query = "UPDATE observations SET data = json_set(data, '$.last_seen', ?) WHERE id = ?"
        self.database.execute(query, (time, observation_id))

    def read_status(self, camera: str) -> CameraStatus | None:
        """Return the camera's status, without its image."""
        row = self.database.execute("SELECT status FROM cameras WHERE name = ?", (camera,)).fetchone()
        return row and CameraStatus(camera, **json.loads(row[0]))

    def write_status(self, status: CameraStatus) -> None:
        """Store `status`. If it has no image, the previous one stays."""
        values = {key: value for key, value in status._asdict().items() if key not in ("name", "image")}
        self.database.execute(
            """INSERT INTO cameras VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET status = excluded.status, image = coalesce(excluded.image, image)""",
            (status.name, json.dumps(values), status.image),
        )


@contextmanager
def open_watch_register(directory: Path) -> Iterator[WatchRegister]:
    """Open the register of `directory`, which the caller must have locked, and create it if there is none."""
    try:
        if not storage.has_register(directory):
            _create_register(directory)
        with closing(connect_register(directory)) as database:
            database.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
            register = WatchRegister(database, directory)
            with write_transaction(database):
                create_outbox_tables(database)
                create_cursor_tables(database)
            yield register
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot write to {directory / storage.FILE_NAME} ({error}). Free disk space, or choose an --out on a "
            "local disk. No confirmed event is lost."
        ) from None


def _create_register(directory: Path) -> None:
    """Create the file under another name, so that a kill cannot leave a partial one."""
    staging_path = directory / _STAGING_NAME
    for path in directory.glob(f"{_STAGING_NAME}*"):
        path.unlink()
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    survey = Survey(id=uuid.uuid4().hex, name=directory.resolve().name, time=time, is_watch=True)
    with closing(storage.connect_database(staging_path, "rwc")) as database:
        with write_transaction(database):
            storage.create_tables(database)
            for table in (*cameras.TABLES, state.TABLE):
                database.execute(f"CREATE TABLE {table}")
            for index in _INDEXES:
                database.execute(f"CREATE INDEX {index}")
            writer = storage.RegisterWriter(database, directory)
            writer.write_report_state(Register(settings={"equipment": []}))
            writer.write_survey(survey)
        database.execute("PRAGMA journal_mode = WAL")
    staging_path.replace(directory / storage.FILE_NAME)
