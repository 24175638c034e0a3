"""The results that a source yields."""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np


class UploadedFile(NamedTuple):
    """One version of a file in an upload directory."""

    path: bytes  # relative to the directory. Bytes, because SQLite's text must be valid Unicode
    size: int
    mtime_ns: int

    @classmethod
    def from_status(cls, path: bytes, status: os.stat_result) -> "UploadedFile":
        return cls(path, status.st_size, status.st_mtime_ns % 2**63)  # an unset NTFS time overflows SQLite's integer


class DirectoryCursor(NamedTuple):
    """The progress to store with a file's effects, so that a restart neither repeats nor skips the file."""

    file: UploadedFile
    history: dict[str, Any]  # the fields of `UploadHistory`, including this file


@dataclass(frozen=True, eq=False)
class CapturedImage:
    """A decoded image.

    Attributes:
        camera: The camera's name.
        time: The capture time, with a time zone. It is from the camera's clock, so it is not monotonic.
        pixels: uint8 RGB (H, W, 3).
        content: The encoded file, or None for a stream's frame.
        digest: The hexadecimal SHA-256 of `content`, or else of `pixels`.
        source: The file's path, or the URL without its secrets.
        is_late: Whether it was captured before an image that has been yielded already.
    """

    camera: str
    time: datetime
    pixels: np.ndarray
    content: bytes | None
    digest: str
    source: str
    is_late: bool = False
    cursor: DirectoryCursor | None = None


@dataclass(frozen=True)
class Unreachable:
    """A failed attempt to get an image.

    Attributes:
        camera: The camera's name.
        detail: The cause, without secrets.
        is_final: Whether the source has confirmed the outage itself. Otherwise this is one failure of a series.
    """

    camera: str
    detail: str
    is_final: bool = False
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


Capture = CapturedImage | Unreachable
