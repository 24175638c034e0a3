"""The register's record of the uploaded files that have been handled."""

import json
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sa_yolo.monitor.database import connect_register
from sa_yolo.monitor.sources.captures import Capture, CapturedImage, UploadedFile

_STATEMENTS = (
    """CREATE TABLE IF NOT EXISTS handled_files (camera TEXT NOT NULL, path BLOB NOT NULL, size INTEGER NOT NULL,
        mtime_ns INTEGER NOT NULL, digest BLOB NOT NULL, missing_since REAL,
        PRIMARY KEY (camera, path)) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS handled_files_by_mtime ON handled_files (camera, mtime_ns)",
    "CREATE TABLE IF NOT EXISTS upload_histories (camera TEXT PRIMARY KEY, data TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS camera_directories (camera TEXT PRIMARY KEY, path BLOB NOT NULL)",
)
_DIGEST_BYTES = 8


def create_cursor_tables(connection: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        connection.execute(statement)


def save_cursor(connection: sqlite3.Connection, capture: Capture) -> None:
    """Mark `capture` as handled, inside the caller's transaction. Only a directory's image has a cursor."""
    if isinstance(capture, CapturedImage) and capture.cursor:
        mark_file_handled(connection, capture.camera, capture.cursor.file, capture.digest)
        connection.execute(
            "INSERT OR REPLACE INTO upload_histories VALUES (?, ?)",
            (capture.camera, json.dumps(capture.cursor.history)),
        )


def mark_file_handled(connection: sqlite3.Connection, camera: str, file: UploadedFile, digest: str) -> None:
    connection.execute(
        "INSERT OR REPLACE INTO handled_files VALUES (?, ?, ?, ?, ?, NULL)", (camera, *file, _truncate_digest(digest))
    )


def is_content_handled(connection: sqlite3.Connection, camera: str, file: UploadedFile, digest: str) -> bool:
    """Return whether the content with `digest` has been handled at the path of `file`."""
    query = "SELECT 1 FROM handled_files WHERE camera = ? AND path = ? AND digest = ?"
    return bool(connection.execute(query, (camera, file.path, _truncate_digest(digest))).fetchall())


def find_original_paths(connection: sqlite3.Connection, camera: str, file: UploadedFile, digest: str) -> list[bytes]:
    """Return handled paths with the mtime of `file` and the content `digest`, where it may have been before."""
    query = "SELECT path FROM handled_files WHERE camera = ? AND mtime_ns = ? AND digest = ? LIMIT 4"
    return [path for (path,) in connection.execute(query, (camera, file.mtime_ns, _truncate_digest(digest)))]


def read_upload_history(connection: sqlite3.Connection, camera: str) -> dict[str, Any]:
    row = connection.execute("SELECT data FROM upload_histories WHERE camera = ?", (camera,)).fetchone()
    return json.loads(row[0])


def save_camera_directory(connection: sqlite3.Connection, camera: str, directory: Path) -> None:
    """Record the camera's directory, and start its history, so that a camera that never uploads becomes overdue."""
    history = json.dumps({"handled_time": time.time()})
    connection.execute("INSERT OR IGNORE INTO upload_histories VALUES (?, ?)", (camera, history))
    connection.execute(
        "INSERT OR REPLACE INTO camera_directories VALUES (?, ?)", (camera, os.fsencode(directory.resolve()))
    )


def read_camera_directories(output_directory: Path) -> dict[str, Path]:
    """Return the upload directory of each camera that has been watched into `output_directory`."""
    # Before the first run there is no register or no table. The runner reports a damaged register.
    with suppress(sqlite3.DatabaseError), closing(connect_register(output_directory)) as connection:
        rows = connection.execute("SELECT * FROM camera_directories ORDER BY rowid DESC")
        return {camera: Path(os.fsdecode(path)) for camera, path in rows}
    return {}


def _truncate_digest(digest: str) -> bytes:
    return bytes.fromhex(digest)[:_DIGEST_BYTES]
