"""Replace a report's files only after all new ones are complete."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sa_yolo.inspection.register import cameras, migration, storage
from sa_yolo.reports.crops import CROPS_DIRECTORY, VIEWS_DIRECTORY

_STAGING_NAME = ".report-staging"
_GENERATED_NAME = re.compile(r"(\d{6,}|[0-9a-f]{24})\.jpg")


@contextmanager
def stage_report(directory: Path) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, its report replaces that of `directory`, which is locked.

    A failure or a kill within the block leaves the previous report untouched. The replacement itself is a series of
    renames, which Ctrl-C does not stop. After a kill between two of them every file is valid, and the register, from
    which the next command regenerates the others, is complete.
    """
    staging_directory = directory / _STAGING_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        yield staging_directory
        moves = [path.relative_to(staging_directory) for path in _list_report_files(staging_directory)]
        if cameras.is_watch_directory(directory):  # its register is appended to in place
            moves.remove(Path(storage.FILE_NAME))
        stale_paths = _list_stale_files(directory, set(moves))
        try:
            _move_files(staging_directory, directory, moves, stale_paths)
        except KeyboardInterrupt:
            _move_files(staging_directory, directory, moves, stale_paths)
            raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _list_report_files(staging_directory: Path) -> list[Path]:
    """List the register first, and pictures before the files that refer to them."""
    register_path = staging_directory / storage.FILE_NAME
    pictures = [path for name in (CROPS_DIRECTORY, VIEWS_DIRECTORY) for path in (staging_directory / name).iterdir()]
    others = [path for path in staging_directory.iterdir() if path.is_file() and path != register_path]
    return [register_path, *pictures, *sorted(others)]


def _list_stale_files(directory: Path, new_paths: set[Path]) -> list[Path]:
    pictures = (path for name in (CROPS_DIRECTORY, VIEWS_DIRECTORY) for path in (directory / name).glob("*.jpg"))
    stale_paths = [
        path
        for path in pictures
        if _GENERATED_NAME.fullmatch(path.name) and path.relative_to(directory) not in new_paths
    ]
    return [directory / migration.FILE_NAME, *stale_paths]


def _move_files(source: Path, target: Path, moves: list[Path], stale_paths: list[Path]) -> None:
    """Move the files and delete the stale ones. A second call completes an interrupted one."""
    for name in (CROPS_DIRECTORY, VIEWS_DIRECTORY):
        (target / name).mkdir(exist_ok=True)
    for relative_path in moves:
        if (source / relative_path).exists():
            (source / relative_path).replace(target / relative_path)
    for path in stale_paths:
        path.unlink(missing_ok=True)
