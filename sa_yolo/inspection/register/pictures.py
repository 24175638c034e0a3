"""The register's binary data: downscaled views, crops, and the registration data of earlier images."""

import sqlite3
import threading
from collections.abc import Iterable
from functools import partial

from sa_yolo.inspection.survey import ImageRegion, SurveyImage, compute_digest

TABLE = "pictures (name TEXT PRIMARY KEY, content BLOB NOT NULL)"


def get_view_name(image: SurveyImage) -> str:
    """Return the name of an image's view, which is also its path in the report directory."""
    return f"views/{image.id}.jpg"


def get_region_name(region: ImageRegion) -> str:
    """Return the name of a region's crop, which is also its path in the report directory."""
    return f"crops/{compute_digest(region.image.id, [round(float(value), 1) for value in region.box])}.jpg"


def get_scene_name(image: SurveyImage) -> str:
    return f"scenes/{image.id}"


class PictureStore:
    """Reads from any number of registers, and writes to a new one. Names identify content. It is thread-safe.

    Args:
        target: The new register's database.
    """

    def __init__(self, target: sqlite3.Connection) -> None:
        self._target = target
        self._database_by_name: dict[str, sqlite3.Connection] = {}
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._database_by_name

    def add_source(self, database: sqlite3.Connection) -> None:
        for (name,) in database.execute("SELECT name FROM pictures"):
            self._database_by_name.setdefault(name, database)

    def read(self, name: str) -> bytes:
        with self._lock:
            query = "SELECT content FROM pictures WHERE name = ?"
            return self._database_by_name[name].execute(query, (name,)).fetchone()[0]

    def write(self, name: str, content: bytes) -> None:
        with self._lock:
            self._target.execute("INSERT OR REPLACE INTO pictures VALUES (?, ?)", (name, content))
            self._database_by_name[name] = self._target

    def attach_to(self, image: SurveyImage) -> None:
        """Set the `stored_view` and `stored_scene` of `image`, where they exist."""
        view_name, scene_name = get_view_name(image), get_scene_name(image)
        image.stored_view = partial(self.read, view_name) if view_name in self else None
        image.stored_scene = partial(self.read, scene_name) if scene_name in self else None

    def copy_to_target(self, names: Iterable[str]) -> None:
        """Copy those of `names` that exist to the new register. Anything else in the sources is dropped."""
        for name in names:
            if self._database_by_name.get(name, self._target) is not self._target:
                self.write(name, self.read(name))
