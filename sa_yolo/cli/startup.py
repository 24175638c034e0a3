"""Checks and output that precede a command's slow imports. torch and Lightning take seconds to import."""

import glob
import os
import sys
from collections.abc import Iterable

from sa_yolo.core.errors import UserError


def print_first_line(message: str) -> None:
    """Print `message` on standard error, so that piped output is unaffected. Under DDP only rank 0 prints."""
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        print(message, file=sys.stderr, flush=True)


def path_exists(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` exists, after the normalization that the settings apply to paths."""
    return os.path.exists(path) or os.path.exists(os.path.abspath(os.path.expanduser(path)))


def require_path(path: str | os.PathLike[str] | None, remedy: str, flag: str = "") -> None:
    """Raise a UserError that names `flag`, `path` and `remedy` if `path` is provided and does not exist."""
    if path is not None and not path_exists(path):
        raise UserError(f"{flag} {path} does not exist. {remedy}".lstrip())


def require_datasets(paths: Iterable[str] | None) -> None:
    """Raise a UserError if any of the dataset `paths` does not exist."""
    for path in paths or ():
        require_path(path, "Give the directory that contains the images and their labels.")


def require_model(path: str) -> None:
    """Raise a UserError if there is no checkpoint, export or export directory at `path`."""
    if not path_exists(path):
        raise UserError(f"There is no model file at {path}. Give its path, such as runs/fit-1/best.ckpt.")


def require_sources(sources: Iterable[str]) -> None:
    """Raise a UserError for a source that is not an existing path, a glob with a match, a stream or a camera."""
    for source in sources:
        if not path_exists(source) and not any(glob.iglob(os.path.expanduser(source), recursive=True)):
            from sa_yolo.inference.sources import list_inputs

            list_inputs([source])  # accepts streams and cameras, and raises otherwise
