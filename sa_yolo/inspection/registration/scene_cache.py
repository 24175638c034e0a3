"""The scenes that `predict` stores in its output directory. The file is disposable, so every error is a cache miss."""

import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

FILE_NAME = ".features.sqlite"
_MAX_BYTES = 2**30  # about 25,000 images
_PAGE_BYTES = 4096
_TRANSACTION_SIZE = 32

SceneKey = tuple[str, int | None]  # the content id and the page


class SceneCacheWriter:
    """Adds scenes to the cache of `directory` from any thread, until it reaches its size limit or a write fails."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._lock = threading.Lock()
        self._pending_rows: list[tuple[str, int, bytes]] = []
        self.is_full = False

    def add_scene(self, content_id: str, page: int | None, scene: bytes) -> None:
        with self._lock:
            self._pending_rows.append((content_id, page or 0, scene))
            if len(self._pending_rows) >= _TRANSACTION_SIZE:
                self._write_rows()

    def close(self) -> None:
        if self._pending_rows:
            self._write_rows()

    def _write_rows(self) -> None:
        try:
            with closing(sqlite3.connect(self._path)) as connection, connection:
                connection.executescript(f"""
                    PRAGMA page_size = {_PAGE_BYTES};
                    PRAGMA max_page_count = {_MAX_BYTES // _PAGE_BYTES};
                    PRAGMA synchronous = OFF;
                    CREATE TABLE IF NOT EXISTS scenes (content_id, page, scene, UNIQUE (content_id, page));
                """)
                # A copy of a file has no features, so the larger scene is kept.
                connection.executemany(
                    "INSERT INTO scenes VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET scene = excluded.scene "
                    "WHERE length(excluded.scene) > length(scene)",
                    self._pending_rows,
                )
        except sqlite3.Error:
            self.is_full = True
        self._pending_rows = []


def read_cached_scenes(directory: Path, keys: list[SceneKey]) -> dict[SceneKey, bytes]:
    """Return the serialized scene of each of `keys` that the cache of `directory` has."""
    scenes = {}
    uri = f"{(directory / FILE_NAME).resolve().as_uri()}?mode=ro"
    query = "SELECT scene FROM scenes WHERE content_id = ? AND page = ?"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        for content_id, page in keys:
            for (scene,) in connection.execute(query, (content_id, page or 0)):
                scenes[content_id, page] = scene
    return scenes
