"""Derive an uploaded file's capture time and its position among files with equal times."""

import os
import re
from contextlib import suppress
from datetime import datetime

from sa_yolo.io.camera import read_capture_metadata

# Year to second, in fixed-width fields with optional separators, which may span directories.
_PATH_TIME = re.compile(r"(?<!\d)(20\d\d)" + r"\D?(\d\d)" * 2 + r"\D{0,2}(\d\d)" + r"\D?(\d\d)" * 2 + r"(Z?)")
_MIN_TIME, _MAX_TIME = 1e9, 4e9  # the years 2001 and 2096. An unset clock starts in 1970 or 2000
_NUMBER_WIDTH = 20


def read_capture_time(absolute_path: str, relative_path: str, status: os.stat_result) -> tuple[float, bool]:
    """Return a file's POSIX capture time, and whether the camera recorded it. A time without a zone is local.

    The first plausible time counts: that in its EXIF or XMP, that in its path, its mtime, or its ctime.
    """
    # The name precedes the path, in which the date of a directory could be joined with the date in the name.
    matches = (_PATH_TIME.search(text) for text in (relative_path.rpartition("/")[2], relative_path))
    path_times = ("{}-{}-{}T{}:{}:{}{}".format(*match.groups()) for match in matches if match)
    for text in filter(None, (read_capture_metadata(absolute_path).time, *path_times)):
        with suppress(ValueError, OverflowError, OSError):
            if _MIN_TIME < (recorded_time := datetime.fromisoformat(text).timestamp()) < _MAX_TIME:
                return recorded_time, True
    return status.st_mtime if 0 <= status.st_mtime < _MAX_TIME else status.st_ctime, False


def build_sort_key(path: str) -> str:
    """Return a key for natural order, in which 9.jpg precedes 10.jpg."""
    return re.sub(r"\d+", lambda match: match[0].zfill(_NUMBER_WIDTH), path.encode(errors="replace").decode())


def get_name_prefix(sort_key: str) -> str:
    """Return the part of a path before its first digit, which the files of one numbered series share."""
    return re.split(r"\d", sort_key, maxsplit=1)[0]
