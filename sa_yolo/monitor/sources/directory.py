"""Submit the images that a camera uploads to a directory."""

import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.io.image_loading import UnreadableImageError
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.monitor.config import CameraConfig
from sa_yolo.monitor.sources import cursors
from sa_yolo.monitor.sources.captures import DirectoryCursor, Unreachable, UploadedFile
from sa_yolo.monitor.sources.channel import (
    MAX_IMAGE_BYTES,
    OVERSIZED_MESSAGE,
    SourceChannel,
    build_image,
    compute_digest,
)
from sa_yolo.monitor.sources.upload_history import UploadHistory
from sa_yolo.monitor.sources.upload_index import PendingFile, UploadIndex

_DEFAULT_INTERVAL_SECONDS = 2.0
# A scan is followed by a pause of this multiple of its CPU time, so that a large directory is polled less often.
_SCAN_PAUSE_FACTOR = 100
_FULL_SCAN_PAUSE_FACTOR = 2000
_MAX_SCAN_PAUSE_SECONDS = 30.0
_REPORT_INTERVAL_SECONDS = 20.0  # between the reports of one outage
_UPLOAD_SECONDS = 300.0  # an unreadable file that is younger may still be incomplete

logger = logging.getLogger(__name__)


class DirectorySource:
    """Polls one camera's directory. A file is complete when it decodes; until then it waits, and blocks no other."""

    def __init__(self, camera: CameraConfig, channel: SourceChannel, connection: sqlite3.Connection) -> None:
        self._camera = camera
        self._channel = channel
        self._connection = connection
        self._index = UploadIndex(connection, camera.name, Path(camera.source), self._record_io_start)
        cursors.save_camera_directory(connection, camera.name, Path(camera.source))
        self._history = UploadHistory(**cursors.read_upload_history(connection, camera.name))
        self._full_scan_time = self._report_time = 0.0  # when each is next due, from time.monotonic
        self._is_overdue = False
        self._unreadable_cause = ""  # of the last file, if it was unreadable

    def run_polling(self, once: bool) -> None:
        """Poll until the channel stops, or a single time with `once`."""
        while True:
            pause_seconds = self._poll_directory(once)
            if once or self._channel.stop_event.wait(pause_seconds):
                return

    def _poll_directory(self, once: bool) -> float:
        """Return the seconds until the next poll."""
        interval = self._camera.interval or _DEFAULT_INTERVAL_SECONDS
        # Only a full scan proves an outage, because a camera may overwrite a ring of file names.
        is_full = time.monotonic() >= self._full_scan_time or (self._compute_is_overdue() and not self._is_overdue)
        start_cpu_time = time.thread_time()
        try:
            with self._monitor_io():
                self._index.scan_files(is_full)
        except OSError as error:
            self._report_outage(f"cannot list {self._camera.source} ({error.strerror})", is_final=False)
            return interval
        cpu_seconds = time.thread_time() - start_cpu_time
        if is_full:
            self._full_scan_time = time.monotonic() + _FULL_SCAN_PAUSE_FACTOR * cpu_seconds
        for pending_file in self._index.iterate_pending_files():
            if self._channel.stop_event.is_set():
                return interval
            self._handle_file(pending_file, once)
        self._is_overdue = self._compute_is_overdue() and (is_full or self._is_overdue)
        if self._is_overdue:
            since = datetime.fromtimestamp(self._history.handled_time, UTC).isoformat(timespec="seconds")
            cause = self._unreadable_cause and f"; the last file: {self._unreadable_cause}"
            self._report_outage(f"no readable upload since {since}{cause}", is_final=True)
        return max(interval, 0 if is_full else min(_SCAN_PAUSE_FACTOR * cpu_seconds, _MAX_SCAN_PAUSE_SECONDS))

    def _record_io_start(self) -> None:
        self._channel.io_start_times[self._camera.name] = time.monotonic()

    @contextmanager
    def _monitor_io(self) -> Iterator[None]:
        self._record_io_start()
        try:
            yield
        finally:
            self._channel.io_start_times.pop(self._camera.name, None)

    def _compute_is_overdue(self) -> bool:
        return time.time() - self._history.handled_time > (self._camera.timeout or self._history.estimate_timeout())

    def _report_outage(self, detail: str, is_final: bool) -> None:
        if time.monotonic() >= self._report_time:
            self._report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
            self._channel.submit_capture(partial(Unreachable, self._camera.name, detail, is_final))

    def _handle_file(self, pending_file: PendingFile, once: bool) -> None:
        file = pending_file.file
        path = self._index.get_absolute_path(file.path)
        is_unreadable = False
        try:
            with self._monitor_io():
                content = _read_unchanged_file(path, file)
            if content is not None:
                self._submit_content(pending_file, path, content)
        except (OSError, UserError) as error:
            cause = str(getattr(error, "strerror", error))
            is_uploading = isinstance(error, UserError) and time.time() - pending_file.arrival_time < _UPLOAD_SECONDS
            if once or not (is_uploading or cause == self._unreadable_cause):
                logger.warning("%s", escape_control_characters(f"Skipping {path} until it is readable: {cause}."))
            self._unreadable_cause = cause
            is_unreadable = isinstance(error, UserError)  # a permission or a lock changes without the file's mtime
        self._index.resolve_file(file.path, is_unreadable)

    def _is_touched_or_moved(self, pending_file: PendingFile, digest: str) -> bool:
        """Return whether the file has been handled with another mtime, or before a move, such as into an archive."""
        arguments = self._connection, self._camera.name, pending_file.file, digest
        # The latest file, rewritten with equal content, is the next image of a frozen camera.
        if pending_file.sort_key != self._history.sort_key and cursors.is_content_handled(*arguments):
            return True
        original_paths = map(self._index.get_absolute_path, cursors.find_original_paths(*arguments))
        return not all(map(os.path.exists, original_paths))

    def _submit_content(self, pending_file: PendingFile, path: str, content: bytes) -> None:
        file, capture_time, arrival_time, sort_key = pending_file
        name, digest = self._camera.name, compute_digest(content)
        if self._is_touched_or_moved(pending_file, digest):
            cursors.mark_file_handled(self._connection, name, file, digest)
            return
        is_late = self._history.is_late(capture_time, sort_key)
        history = self._history.add_upload(capture_time, arrival_time, sort_key, time.time())
        cursor = DirectoryCursor(file, asdict(history))
        timestamp = datetime.fromtimestamp(capture_time, UTC)
        self._channel.submit_capture(partial(build_image, name, timestamp, content, path, is_late, cursor))
        self._history = history
        self._report_time, self._unreadable_cause = 0.0, ""


def _read_unchanged_file(path: str, file: UploadedFile) -> bytes | None:
    """Return the content at `path`, or None if it has changed or gone since the scan that found `file`."""
    if file.size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(OVERSIZED_MESSAGE)
    try:
        with open(path, "rb") as stream:
            content = stream.read(file.size)
            status = os.fstat(stream.fileno())
    except FileNotFoundError:
        return None
    return content if UploadedFile.from_status(file.path, status) == file else None
