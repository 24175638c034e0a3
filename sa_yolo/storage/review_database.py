"""The schema of review.sqlite, its migration, and its transactions."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sa_yolo.core.errors import UserError

FORMAT_VERSION = 3
_BUSY_TIMEOUT_SECONDS = 30  # how long to wait for another process's write lock
_COLUMNS_BY_TABLE = {
    # Version 1. Other programs insert rows by position, so these columns never change.
    "classes": "name TEXT PRIMARY KEY",
    "subject": "kind TEXT NOT NULL, relative_path BLOB NOT NULL, absolute_path BLOB NOT NULL",
    "images": """id INTEGER PRIMARY KEY, source BLOB NOT NULL, frame INTEGER, page INTEGER,
        width INTEGER NOT NULL, height INTEGER NOT NULL""",
    "boxes": """id INTEGER PRIMARY KEY, image INTEGER NOT NULL REFERENCES images, key TEXT NOT NULL,
        status TEXT NOT NULL, class TEXT NOT NULL, x1 REAL NOT NULL, y1 REAL NOT NULL, x2 REAL NOT NULL,
        y2 REAL NOT NULL, origin TEXT NOT NULL, made_by TEXT NOT NULL, severity TEXT, note TEXT NOT NULL,
        who TEXT NOT NULL, time TEXT NOT NULL""",
    "checks": """id INTEGER PRIMARY KEY, image INTEGER NOT NULL REFERENCES images, checked INTEGER NOT NULL,
        relative_path BLOB NOT NULL, absolute_path BLOB NOT NULL, file_bytes INTEGER NOT NULL,
        who TEXT NOT NULL, time TEXT NOT NULL""",
    # Version 2. A row of `images` or `checks` may have no row here.
    "image_contents": """id INTEGER PRIMARY KEY, image INTEGER NOT NULL UNIQUE REFERENCES images,
        content_id TEXT NOT NULL""",
    "check_classes": """id INTEGER PRIMARY KEY, check_id INTEGER NOT NULL UNIQUE REFERENCES checks,
        class_names TEXT NOT NULL""",
    "image_directories": "relative_path BLOB NOT NULL, absolute_path BLOB PRIMARY KEY",
    # Version 3. A row of `boxes` may have no row here.
    "box_polygons": "box INTEGER PRIMARY KEY REFERENCES boxes, rings TEXT NOT NULL, made_by TEXT",
}


class ReviewDatabase:
    """A connection to a review store. Use it inside `read_transaction` or `write_transaction`, one thread at a time.

    Args:
        path: The SQLite file.
        create: Whether to create or migrate the file and allow writes. Otherwise the file is never modified.
    """

    def __init__(self, path: Path, create: bool) -> None:
        self._path = path
        with self._convert_to_user_error():
            self._database = _connect(path, "rwc") if create else _connect_read_only(path)
        try:
            self._initialize_schema(create)
        except UserError:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        """Run the block in a transaction, so that all its reads see one snapshot."""
        with self._convert_to_user_error(), self._database:
            self._database.execute("BEGIN")
            yield

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """Run the block with the write lock. Commit at its end, or roll back if it raises."""
        with self._convert_to_user_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def _initialize_schema(self, create: bool) -> None:
        """Add the missing tables. A read-only connection gets empty temporary ones instead."""
        with self.write_transaction() if create else self.read_transaction():
            existing_tables = {name for (name,) in self._database.execute("SELECT name FROM sqlite_master")}
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self._path} has format version {version}, from a later sa_yolo; this one reads "
                    f"{FORMAT_VERSION}. Upgrade sa_yolo."
                )
            if version < 1 and existing_tables:
                raise UserError(f"{self._path} is not a file that `sa-yolo review` wrote. Move or rename it.")
            for table, columns in _COLUMNS_BY_TABLE.items():
                if table not in existing_tables:
                    self._database.execute(f"CREATE {'' if create else 'TEMP'} TABLE {table} ({columns})")
            if create and version < FORMAT_VERSION:
                self._database.execute("CREATE INDEX IF NOT EXISTS images_by_source ON images (source, frame)")
                self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def _convert_to_user_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"Cannot use {self._path} ({error}). Check that its disk is writable and has free space. "
                "If the file is corrupt, restore it from a backup."
            ) from None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def _connect_read_only(path: Path) -> sqlite3.Connection:
    """Connect without writing. The journal of a writer that was killed mid-transaction is rolled back in a copy."""
    database = _connect(path, "ro")
    try:
        database.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:
        database.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
        database = _connect(path, "memory")
        with tempfile.TemporaryDirectory() as directory:
            for name in (path.name, f"{path.name}-journal"):
                shutil.copyfile(path.with_name(name), Path(directory, name))
            with closing(_connect(Path(directory, path.name), "rw")) as recovered_database:
                recovered_database.backup(database)
    return database
