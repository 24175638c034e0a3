"""Find the files of an upload directory that have not been handled. The file lists are in SQLite, not in memory."""

import logging
import os
import sqlite3
import time
from array import array
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from sa_yolo.io.directory import is_system_directory
from sa_yolo.io.file_types import IMAGE_SUFFIXES, get_suffix
from sa_yolo.io.files import OUTPUT_MARKER
from sa_yolo.monitor.sources.capture_order import build_sort_key, get_name_prefix, read_capture_time
from sa_yolo.monitor.sources.captures import UploadedFile

_TEMPORARY_TABLES = (
    "directories (path BLOB PRIMARY KEY, mtime_ns INTEGER, relist_time REAL) WITHOUT ROWID",
    "listing (path BLOB PRIMARY KEY) WITHOUT ROWID",  # of the current scan
    "recent (path BLOB UNIQUE)",  # files that may be overwritten or completed, which changes no directory's mtime
    """pending (path BLOB PRIMARY KEY, size INTEGER, mtime_ns INTEGER, capture_time REAL, arrival_time REAL,
        is_time_recorded INTEGER, sort_key TEXT, prefix TEXT, is_unreadable INTEGER NOT NULL DEFAULT 0)""",
    "queue (path BLOB)",  # the readable `pending` files, in capture order
)
# A bulk copy assigns mtimes in an arbitrary order. So files of one numbered series that were written without a pause
# of half a second, and that record no capture time, are sorted by name.
_FILL_QUEUE = """
WITH gaps AS (
    SELECT *, is_time_recorded OR lag(is_time_recorded) OVER w OR capture_time - lag(capture_time) OVER w >= 0.5
        AS starts_burst
    FROM pending WHERE NOT is_unreadable WINDOW w AS (ORDER BY capture_time, sort_key)
), bursts AS (SELECT *, total(starts_burst) OVER (ORDER BY capture_time, sort_key) AS burst FROM gaps)
INSERT INTO queue SELECT path FROM bursts WINDOW w AS (PARTITION BY burst)
ORDER BY burst, CASE WHEN min(prefix) OVER w = max(prefix) OVER w THEN 0 ELSE capture_time END, sort_key
"""
_BATCH_SIZE = 500
_BUCKET_COUNT = 256
_MIN_BUCKETED_ENTRY_COUNT = 2000
_RECENT_FILE_COUNT = 64
_MTIME_RESOLUTION_SECONDS = 2.0  # of FAT and SMB
_MISSING_FILE_SECONDS = 7 * 86_400  # for how long a deleted file is remembered, in case its share was only unmounted

logger = logging.getLogger(__name__)


class PendingFile(NamedTuple):
    file: UploadedFile
    capture_time: float
    arrival_time: float
    sort_key: str


class UploadIndex:
    """Compares the directory `root` with the register's `handled_files` of `camera`. It never writes to `root`.

    A scan calls `on_progress` before each file system operation.
    """

    def __init__(
        self, connection: sqlite3.Connection, camera: str, root: Path, on_progress: Callable[[], None]
    ) -> None:
        self._on_progress = on_progress
        self._connection = connection
        self._camera = camera
        self._root = os.fsencode(root)
        self._unlistable_directories: set[bytes] = set()
        self._bucket_checksums: dict[bytes, array[int]] = {}  # of large directories
        for table in _TEMPORARY_TABLES:
            connection.execute(f"CREATE TEMP TABLE {table}")
        connection.execute("INSERT INTO directories (path) VALUES (?)", (b"",))
        connection.execute(
            "INSERT INTO recent SELECT path FROM handled_files WHERE camera = ? ORDER BY mtime_ns DESC LIMIT ?",
            (camera, _RECENT_FILE_COUNT),
        )

    def get_absolute_path(self, path: bytes) -> str:
        return os.fsdecode(os.path.join(self._root, path))

    def scan_files(self, is_full: bool) -> None:
        """Add new and changed files to the pending ones. Raise OSError if the root cannot be listed.

        Args:
            is_full: Whether to stat every file. Otherwise only changed directories are listed, and only unknown and
                recent files are examined.
        """
        self._connection.execute("BEGIN")  # writes only temporary tables, so it does not lock the register
        with self._connection:
            self._connection.execute("DELETE FROM listing")
            for directory in self._iterate_directories():
                self._scan_directory(*directory, is_full)
            paths = self._connection.execute(
                """SELECT path FROM listing WHERE :is_full OR NOT EXISTS (
                    SELECT 1 FROM handled_files WHERE camera = :camera AND handled_files.path = listing.path)
                UNION ALL SELECT path FROM recent""",
                {"is_full": is_full, "camera": self._camera},
            )
            for (path,) in paths:
                self._examine_file(path)
        if is_full:
            self._forget_deleted_files()

    def iterate_pending_files(self) -> Iterator[PendingFile]:
        """Yield the pending files in capture order. The caller passes each to `resolve_file`."""
        self._connection.execute("DELETE FROM queue")
        self._connection.execute(_FILL_QUEUE)
        position = 0
        while row := self._connection.execute(
            """SELECT queue.rowid, path, size, mtime_ns, capture_time, arrival_time, sort_key
            FROM queue JOIN pending USING (path) WHERE queue.rowid > ? ORDER BY queue.rowid LIMIT 1""",
            (position,),
        ).fetchone():
            position = row[0]
            yield PendingFile(UploadedFile(*row[1:4]), *row[4:])

    def resolve_file(self, path: bytes, is_unreadable: bool) -> None:
        """Record an attempt. An unreadable file is not yielded again until it changes."""
        execute = self._connection.execute
        if is_unreadable:
            execute("UPDATE pending SET is_unreadable = 1 WHERE path = ?", (path,))
        else:
            execute("DELETE FROM pending WHERE path = ?", (path,))
        row_id = execute("INSERT OR REPLACE INTO recent VALUES (?)", (path,)).lastrowid
        execute("DELETE FROM recent WHERE rowid <= ? - ?", (row_id, _RECENT_FILE_COUNT))

    def _iterate_directories(self) -> Iterator[tuple[bytes, int | None, float | None]]:
        """Yield each known directory, including those that the scan adds, which sort after their parent."""
        rows = self._connection.execute("SELECT * FROM directories ORDER BY path LIMIT 1")
        while row := rows.fetchone():
            yield row
            rows = self._connection.execute("SELECT * FROM directories WHERE path > ? ORDER BY path LIMIT 1", row[:1])

    def _scan_directory(
        self, directory: bytes, known_mtime_ns: int | None, relist_time: float | None, is_full: bool
    ) -> None:
        """List `directory` if its mtime changed, and again at `relist_time`, because one mtime can span two changes."""
        self._on_progress()
        absolute_path = os.path.join(self._root, directory)
        try:
            mtime_ns = os.stat(absolute_path).st_mtime_ns
            if mtime_ns != known_mtime_ns:
                relist_time = time.monotonic() + _MTIME_RESOLUTION_SECONDS
            elif relist_time is not None and time.monotonic() >= relist_time:
                relist_time = None
            elif not is_full:
                return
            if not directory or not os.path.exists(os.path.join(absolute_path, os.fsencode(OUTPUT_MARKER))):
                self._list_directory(directory, absolute_path, is_full)
            self._connection.execute(
                "UPDATE directories SET mtime_ns = ?, relist_time = ? WHERE path = ?",
                (mtime_ns, relist_time, directory),
            )
        except OSError as error:
            self._bucket_checksums.pop(directory, None)
            if not directory:
                raise
            if not isinstance(error, FileNotFoundError) and directory not in self._unlistable_directories:
                self._unlistable_directories.add(directory)
                logger.warning("Cannot list %s (%s).", os.fsdecode(absolute_path), error.strerror)
            self._connection.execute("DELETE FROM directories WHERE path = ?", (directory,))

    def _find_changed_buckets(self, directory: bytes, absolute_path: bytes) -> set[int] | None:
        """Return the hash buckets whose names have changed since the last call, or None if that is unknown.

        This saves a lookup for almost every file of a directory that holds months of images.
        """
        checksums, entry_count = [0] * _BUCKET_COUNT, 0
        with os.scandir(absolute_path) as entries:
            for entry in entries:
                name_hash = hash(entry.name)
                checksums[name_hash % _BUCKET_COUNT] ^= name_hash
                entry_count += 1
        previous_checksums = self._bucket_checksums.pop(directory, None)
        if entry_count > _MIN_BUCKETED_ENTRY_COUNT:
            self._bucket_checksums[directory] = array("q", checksums)
        if previous_checksums is None:
            return None
        return {index for index, checksum in enumerate(checksums) if checksum != previous_checksums[index]}

    def _list_directory(self, directory: bytes, absolute_path: bytes, is_full: bool) -> None:
        buckets = None if is_full else self._find_changed_buckets(directory, absolute_path)
        if buckets == set():
            return
        prefix = directory + b"/" if directory else b""
        with os.scandir(absolute_path) as entries:
            for batch in batched(entries, _BATCH_SIZE):
                self._on_progress()
                files, directories = [], []
                for entry in batch:
                    if buckets and hash(entry.name) % _BUCKET_COUNT not in buckets:
                        continue
                    name = os.fsdecode(entry.name)
                    if name.startswith("."):  # rsync's temporary files, and macOS's resource forks
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        if not is_system_directory(name):
                            directories.append((prefix + entry.name,))
                    elif get_suffix(name) in IMAGE_SUFFIXES and entry.is_file():
                        files.append((prefix + entry.name,))
                self._connection.executemany("INSERT OR IGNORE INTO listing VALUES (?)", files)
                self._connection.executemany("INSERT OR IGNORE INTO directories (path) VALUES (?)", directories)

    def _examine_file(self, path: bytes) -> None:
        self._on_progress()
        absolute_path = self.get_absolute_path(path)
        try:
            status = os.stat(absolute_path)
        except OSError:  # deleted since it was listed
            return
        file = UploadedFile.from_status(path, status)
        if self._connection.execute(
            """SELECT 1 FROM handled_files WHERE camera = :camera AND (path, size, mtime_ns) = (:path, :size, :mtime_ns)
            UNION ALL SELECT 1 FROM pending WHERE (path, size, mtime_ns) = (:path, :size, :mtime_ns)""",
            file._asdict() | {"camera": self._camera},
        ).fetchall():
            return
        relative_path = os.fsdecode(path)
        capture_time, is_time_recorded = read_capture_time(absolute_path, relative_path, status)
        sort_key = build_sort_key(relative_path)
        self._connection.execute(
            "INSERT OR REPLACE INTO pending VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)",
            (*file, capture_time, status.st_ctime, is_time_recorded, sort_key, get_name_prefix(sort_key)),
        )

    def _forget_deleted_files(self) -> None:
        """After a full scan, date the rows of the files that are gone, and delete the expired rows."""
        execute = self._connection.execute
        is_missing = "path NOT IN listing"
        execute(f"DELETE FROM pending WHERE {is_missing}")
        now = time.time()
        parameters = {"camera": self._camera, "now": now, "expiry": now - _MISSING_FILE_SECONDS}
        for statement, condition in (
            ("UPDATE handled_files SET missing_since = :now", f"missing_since IS NULL AND {is_missing}"),
            ("UPDATE handled_files SET missing_since = NULL", f"missing_since IS NOT NULL AND NOT {is_missing}"),
            ("DELETE FROM handled_files", "missing_since < :expiry AND EXISTS (SELECT 1 FROM listing)"),
        ):
            where = f"WHERE camera = :camera AND {condition}"
            if execute(f"SELECT 1 FROM handled_files {where} LIMIT 1", parameters).fetchall():  # avoids the write lock
                execute(f"{statement} {where}", parameters)
