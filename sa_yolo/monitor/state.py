"""Each camera's working state. It is read and written with every image, so a restart continues exactly."""

import io
import json
import sqlite3
from typing import Any

import numpy as np

TABLE = """camera_state (camera TEXT NOT NULL, view INTEGER NOT NULL, key TEXT NOT NULL, content BLOB NOT NULL,
    PRIMARY KEY (camera, view, key))"""
_NO_VIEW = -1


class CameraStore:
    """The values of one camera, by key and view index, in the caller's transaction."""

    def __init__(self, database: sqlite3.Connection, camera: str) -> None:
        self._database = database
        self._camera = camera

    def read_bytes(self, key: str, view_index: int = _NO_VIEW) -> bytes:
        """Return the value, which is empty if there is none."""
        query = "SELECT content FROM camera_state WHERE camera = ? AND view = ? AND key = ?"
        row = self._database.execute(query, (self._camera, view_index, key)).fetchone()
        return row[0] if row else b""

    def write_bytes(self, key: str, content: bytes, view_index: int = _NO_VIEW) -> None:
        self._database.execute(
            "INSERT INTO camera_state VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET content = excluded.content",
            (self._camera, view_index, key, content),
        )

    def read_json(self, key: str, view_index: int = _NO_VIEW) -> Any:
        return json.loads(self.read_bytes(key, view_index) or "null")

    def write_json(self, key: str, value: Any, view_index: int = _NO_VIEW) -> None:
        """Write `value`, whose dataclasses become objects and whose named tuples become lists."""
        self.write_bytes(key, json.dumps(value, default=vars).encode(), view_index)

    def read_array(self, key: str, view_index: int) -> np.ndarray:
        return np.load(io.BytesIO(self.read_bytes(key, view_index)))

    def write_array(self, key: str, array: np.ndarray, view_index: int) -> None:
        np.save(buffer := io.BytesIO(), array)
        self.write_bytes(key, buffer.getvalue(), view_index)

    def delete_view(self, view_index: int) -> None:
        self._database.execute("DELETE FROM camera_state WHERE camera = ? AND view = ?", (self._camera, view_index))


def list_views(database: sqlite3.Connection, key: str) -> list[tuple[str, int]]:
    """Return the camera and the index of each view that has a value for `key`."""
    return database.execute("SELECT camera, view FROM camera_state WHERE key = ?", (key,)).fetchall()
