"""What reports and reviews read from, and add to, the register of an output directory of `watch`, while it runs."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sa_yolo.inspection.register import storage
from sa_yolo.inspection.register.model import Register

UnusableReason = Literal["black", "blurred", "frozen", "covered", "moved", "unreachable"]

TABLES = (
    f"{storage.CAMERAS_TABLE_NAME} (name TEXT PRIMARY KEY, status TEXT NOT NULL, image BLOB)",
    "evidence (image TEXT PRIMARY KEY, data TEXT NOT NULL)",  # `data` is an entry of detections.json's `images`
)


class CameraStatus(NamedTuple):
    """A camera's state.

    Args:
        reason: Why it is unusable, or None.
        detail: The cause of `reason` in words, if there is more to say.
        since: When `reason` last changed, as ISO 8601.
        image_time: The capture time of `image`.
        view_count: The number of its views, such as presets.
        image: Its latest image as a downscaled JPEG.
    """

    name: str
    reason: UnusableReason | None
    detail: str
    since: str
    image_time: str | None
    view_count: int
    image: bytes | None = None


def is_watch_directory(directory: Path) -> bool:
    if not storage.has_register(directory):
        return False
    with storage.open_for_reading(directory) as database:
        return storage.has_table(database, storage.CAMERAS_TABLE_NAME)


def find_watch_directory(directory: Path) -> Path | None:
    """Return the output directory of `watch` that `directory` is, or holds a report of."""
    if is_watch_directory(directory):
        return directory
    survey = storage.read_current_survey(directory) if storage.has_register(directory) else None
    source = survey.report_directory if survey and survey.is_watch else None
    if survey and source and is_watch_directory(source) and storage.read_current_survey(source).id == survey.id:
        return source
    return None


def read_camera_statuses(directory: Path) -> list[CameraStatus]:
    """Return the cameras by name, or none unless `find_watch_directory` finds a directory."""
    watch_directory = find_watch_directory(directory)
    if watch_directory is None:
        return []
    with storage.open_for_reading(watch_directory) as database:
        rows = database.execute("SELECT name, status, image FROM cameras ORDER BY name")
        return [CameraStatus(name, **json.loads(status), image=image) for name, status, image in rows]


def read_evidence_revision(directory: Path) -> int:
    """Return a number that increases whenever `watch` adds an evidence image."""
    with storage.open_for_reading(directory) as database:
        return database.execute("SELECT count(*) FROM images").fetchone()[0]


def read_evidence(directory: Path) -> dict[str, Any]:
    """Return the retained evidence images and their detections, with the keys of detections.json."""
    survey = storage.read_current_survey(directory)
    with storage.open_for_reading(directory) as database:
        images = [json.loads(text) for (text,) in database.execute("SELECT data FROM evidence ORDER BY rowid")]
    header = {"classes": survey.class_names, "equipment": survey.equipment, "settings": {}, "paths_from": "."}
    return header | {"images": images}


@contextmanager
def append_new_facts(directory: Path, register: Register) -> Iterator[None]:
    """Store what the block adds to `register`, which was read from `directory`. The caller must hold its lock."""
    event_count, known_observations = len(register.events), set(register.current.observations)
    yield
    with closing(storage.connect_database(directory / storage.FILE_NAME, "rw")) as database, database:
        database.execute("BEGIN IMMEDIATE")
        stored_marks = json.loads(database.execute("SELECT data FROM report").fetchone()[0])["scale_marks"]
        added_marks = {key: entry for key, entry in stored_marks.items() if key not in register.scale_marks}
        register.scale_marks = added_marks | register.scale_marks  # `watch` may have added some since the snapshot
        writer = storage.RegisterWriter(database, directory)
        writer.write_report_state(register)
        added_observations = [item for item in register.current.observations if item not in known_observations]
        writer.add_observations(register.current, added_observations)
        writer.add_events(register.events[event_count:])
