"""Append events to a JSON Lines file."""

import mmap
import os
from pathlib import Path
from typing import BinaryIO

from sa_yolo.monitor.outbox import FILE_SINK_NAME, OutboxMessage
from sa_yolo.monitor.sinks.base import DeliveryError, EventSink

FILE_NAME = "events.jsonl"


class JsonLinesSink(EventSink):
    """Writes each event exactly once. It reopens the file for each event, so the file may be rotated."""

    name = FILE_SINK_NAME

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._path.touch()
        self.label = str(self._path)

    def send_message(self, message: OutboxMessage) -> None:
        line = f"{message.body}\n".encode()
        try:
            with self._path.open("a+b", buffering=0) as file:
                size, last_line = _read_last_line(file)
                file.truncate(size)  # a power failure can leave a partial line, whose event is still in the outbox
                # A kill between the write and the acknowledgement leaves the event as the last line.
                if last_line != line and file.write(line) != len(line):
                    file.truncate(size)
                    raise DeliveryError("the disk is full")
                os.fsync(file.fileno())
        except OSError as error:
            raise DeliveryError(error.strerror) from None


def _read_last_line(file: BinaryIO) -> tuple[int, bytes]:
    """Return the offset after the last complete line, and that line."""
    if not file.seek(0, os.SEEK_END):
        return 0, b""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        return end, content[content.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]
