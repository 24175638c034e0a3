"""Select the inputs of a `predict` job."""

import os
from collections.abc import Sequence
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.inference.sources import FileInput, StreamInput


def select_shard(
    inputs: list[FileInput | StreamInput], shard_index: int, shard_count: int
) -> list[FileInput | StreamInput]:
    """Assign `inputs` to shards round-robin, sorted by path, and return shard `shard_index`, counted from 1."""
    if not 1 <= shard_index <= shard_count:
        raise UserError(f"--shard requires 1 <= INDEX <= COUNT, got {shard_index}/{shard_count}.")
    if isinstance(inputs[-1], StreamInput):
        raise UserError("--shard applies only to files, and the last source is a stream. Omit --shard.")
    shard_paths = set(sorted(item.path for item in inputs)[shard_index - 1 :: shard_count])
    return [item for item in inputs if item.path in shard_paths]


def is_same_path(path: str, directory: Path | None) -> bool:
    return directory is not None and os.path.abspath(path) == os.path.abspath(directory)


def find_input_directories(
    sources: Sequence[str], inputs: list[FileInput | StreamInput], output_directory: Path | None
) -> list[Path]:
    """Return the directories in `sources`, and `output_directory` if it directly contains an input."""
    directories = [Path(source).expanduser() for source in sources if os.path.isdir(os.path.expanduser(source))]
    parents = {os.path.dirname(item.path) for item in inputs if isinstance(item, FileInput)}
    if output_directory is not None and os.path.realpath(output_directory) in map(os.path.realpath, parents):
        directories.append(output_directory)
    return directories
