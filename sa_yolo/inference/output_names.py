"""Unique output names for each input's annotated images and label files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sa_yolo.inference.prediction import Prediction
from sa_yolo.inference.sources import FileInput, StreamInput
from sa_yolo.io.directory import normalize_case

_MAX_STREAM_NAME_LENGTH = 80


def assign_output_names(inputs: Sequence[FileInput | StreamInput]) -> dict[str, Path]:
    """Map each input's path to a relative path without a suffix that is unique on any file system.

    Files keep their subdirectories below their common parent, so their names are unchanged and LabelImg finds them.

    Example:
        >>> names = assign_output_names([FileInput("in/a.jpg"), FileInput("in/a.png")])
        >>> [name.as_posix() for name in names.values()]
        ['a', 'a (2)']
    """
    common_directory = _find_common_directory([item.path for item in inputs if isinstance(item, FileInput)])
    names: dict[str, Path] = {}
    used_names: set[str] = set()
    for item in inputs:
        if isinstance(item, StreamInput):
            base_name = Path(re.sub(r"\W+", "_", item.path)[:_MAX_STREAM_NAME_LENGTH])
        else:
            path = Path(os.path.abspath(item.path))
            base_name = path.relative_to(common_directory or path.anchor).with_suffix("")
        name = base_name
        copy_number = 1
        while (
            normalize_case(str(name)) in used_names or normalize_case(name.name) == "classes"
        ):  # YOLO labels reserve classes.txt
            copy_number += 1
            name = base_name.with_name(f"{base_name.name} ({copy_number})")
        used_names.add(normalize_case(str(name)))
        names[item.path] = name
    return names


def get_image_output_name(prediction: Prediction, name: Path) -> Path:
    """Return `name` for a still image, or a numbered path in a subdirectory for a video frame or a page."""
    if prediction.frame is not None:
        return Path(f"{name} frames", f"{name.name}_{prediction.frame:06}")
    if prediction.page is not None:
        return Path(f"{name} pages", f"{name.name}_{prediction.page:04}")
    return name


def is_written(path: Path) -> bool:
    """Return whether an interrupted run wrote `path`. Writes are atomic, but a power failure can leave it empty."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _find_common_directory(paths: list[str]) -> str | None:
    try:
        return os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    except ValueError:  # no files, or files on several drives
        return None
