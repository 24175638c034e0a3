"""Atomic file writes, and the creation and locking of output and cache directories."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from sa_yolo.core.errors import UserError

OUTPUT_MARKER = ".sa-yolo-output"
_LOCK_FILE_NAME = ".lock"


class CacheDirectoryError(UserError, OSError):
    """A cache directory cannot be created. It is an `OSError` too, which callers with an optional cache suppress."""


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block succeeds.

    Args:
        path: The destination, in an existing directory.
        durable: Whether to fsync the file before renaming it.
    """
    temporary_path = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, errors: str = "surrogateescape") -> None:
    """Write UTF-8 text atomically. The default `errors` preserves the bytes of file names that are not UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode("utf-8", errors))


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write `content` atomically as UTF-8 JSON. NaN and infinity raise ValueError."""
    write_text(path, json.dumps(content, ensure_ascii=False, allow_nan=False, indent=indent) + "\n", "backslashreplace")


def get_relative_path(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, in POSIX form, or its absolute path if it is on another drive."""
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:  # different Windows drives
        return path.resolve().as_posix()


def get_cache_directory(subdirectory_name: str) -> Path:
    """Create and return a cache subdirectory, with mode 0700 because it holds copies of the user's images."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sa_yolo"
    directory = Path(os.environ.get("SA_YOLO_CACHE") or default_root) / subdirectory_name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CacheDirectoryError(
            f"Cannot create the cache directory {directory} ({error.strerror}). Set SA_YOLO_CACHE to a writable "
            "directory. If the home directory is read-only, also set HF_HOME and TRITON_CACHE_DIR."
        ) from None
    return directory


def create_output_directory(directory: Path) -> None:
    """Create an output directory. A new or empty one gets `OUTPUT_MARKER`, so that dataset readers skip it."""
    try:
        is_new = not directory.exists() or not any(directory.iterdir())
        directory.mkdir(parents=True, exist_ok=True)
        if is_new:
            (directory / OUTPUT_MARKER).touch()
    except OSError as error:
        raise UserError(f"Cannot write to {directory} ({error.strerror}). Choose another --out.") from None


def check_no_overwrite(directory: Path, file_names: Iterable[str]) -> None:
    """Raise UserError if `directory` contains any of `file_names`."""
    existing_names = [name for name in file_names if (directory / name).exists()]
    if existing_names:
        raise UserError(f"{directory} already holds {', '.join(existing_names)}. Choose another --out, or omit it.")


def check_output_directory(
    out: Path | None, file_names: Iterable[str] = (), input_directories: Iterable[Path] = ()
) -> None:
    """Raise UserError if writing to `out` would overwrite a file or modify an input directory.

    Args:
        out: The requested output directory. None always passes.
        file_names: The files that will be written, none of which may exist.
        input_directories: The directories that are read. `out` may not be one of them, nor a subdirectory of one that
            contains the user's files.
    """
    if out is None:
        return
    resolved_output = out.resolve()
    has_user_files = (
        resolved_output.is_dir() and any(resolved_output.iterdir()) and not _is_in_output_directory(resolved_output)
    )
    for input_directory in (path.resolve() for path in input_directories):
        if resolved_output == input_directory or (has_user_files and resolved_output.is_relative_to(input_directory)):
            raise UserError(
                f"--out {out} is among the files that are read, and sa_yolo never writes to those. "
                "Choose a new directory, or omit --out."
            )
    check_no_overwrite(out, file_names)


@contextmanager
def lock_output_directory(
    out: Path | None,
    command: str,
    file_names: Sequence[str] = (),
    input_directories: Sequence[Path] = (),
    timeout: float = 0,
) -> Iterator[Path]:
    """Create an output directory, and hold an inter-process lock on it until the block ends.

    Args:
        out: The requested output directory, or None for a new runs/COMMAND-N.
        command: The prefix of a new directory's name.
        file_names: The files that will be written, none of which may exist.
        input_directories: The directories that are read, as for `check_output_directory`.
        timeout: How many seconds to wait for another process to release the lock.

    Yields:
        The output directory.
    """
    check_output_directory(out, file_names, input_directories)
    directory = out or create_run_directory(command)
    create_output_directory(directory)
    with hold_lock(directory, _LOCK_FILE_NAME, timeout):
        check_no_overwrite(directory, file_names)  # another process may have finished here since the check above
        yield directory


@contextmanager
def hold_lock(directory: Path, file_name: str, timeout: float = 0) -> Iterator[None]:
    """Hold an inter-process lock on the output `directory`. The OS releases it if the process dies."""
    lock = FileLock(directory / file_name, timeout=timeout)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Output directory {directory} is locked by another process. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _is_in_output_directory(directory: Path) -> bool:
    return any((parent / OUTPUT_MARKER).exists() for parent in (directory, *directory.parents))


def create_run_directory(command: str) -> Path:
    """Create runs/COMMAND-N, with N above that of every earlier run. The atomic mkdir reserves the name."""
    parent = Path("runs")
    create_output_directory(parent)
    suffixes = (path.name.removeprefix(f"{command}-") for path in parent.glob(f"{command}-*"))
    run_index = max((int(text) for text in suffixes if text.isdecimal()), default=0)
    while True:
        run_index += 1
        with suppress(FileExistsError):
            directory = parent / f"{command}-{run_index}"
            directory.mkdir()
            create_output_directory(directory)
            return directory
