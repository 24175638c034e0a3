"""Write a run's files atomically, and its checkpoints in the background."""

import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from sa_yolo.io.files import open_atomic
from sa_yolo.training.snapshot import Snapshot, Snapshotter

# `torch.save` holds the GIL while it pickles. This pause between writes bounds its cost when epochs are short.
_WRITE_INTERVAL_SECONDS = 2.0
_COPY_CHUNK_BYTES = 2**23


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's writer, which stages the file in the temporary directory, from where a move is not atomic.

    Given a list of paths as `storage_options`, it takes a snapshot and writes that to each in turn, in the background.
    """

    def __init__(self) -> None:
        self._writer: _BackgroundWriter | None = None  # created on use, because `ddp_spawn` pickles this plugin

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is None:
            self.wait()
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            _write_checkpoint(checkpoint, [Path(path)])
        else:
            self._writer = self._writer or _BackgroundWriter()
            self._writer.submit(checkpoint, storage_options)

    def wait(self) -> None:
        """Block until every submitted checkpoint is on disk. Raise the error of a failed write, such as a full disk."""
        if self._writer is not None:
            self._writer.flush()

    def release_buffers(self) -> None:
        """Call `wait`, and then free the snapshots' device and host memory."""
        try:
            self.wait()
        finally:
            self._writer = None


class _BackgroundWriter:
    """Writes snapshots in submission order. A newer snapshot supersedes one that is still pending for the same path."""

    def __init__(self) -> None:
        self._snapshotter = Snapshotter()
        self._executor = ThreadPoolExecutor(1, "sa-yolo-checkpoint")
        self._flush_requested = threading.Event()
        self._error: Exception | None = None
        self._lock = threading.Lock()  # guards the two dicts below
        self._pending: dict[Path, Snapshot] = {}
        self._in_progress: dict[Path, Snapshot] = {}

    def submit(self, checkpoint: dict[str, Any], paths: Sequence[Path]) -> None:
        if self._error is not None:
            self.flush()
        with self._lock:
            live_snapshots = [*self._pending.values(), *self._in_progress.values()]
        snapshot = self._snapshotter.take_snapshot(checkpoint, live_snapshots)
        with self._lock:
            if not self._pending:
                self._executor.submit(self._write_pending)
            retained = {path: earlier for path, earlier in self._pending.items() if path not in paths}
            self._pending = retained | dict.fromkeys(paths, snapshot)

    def flush(self) -> None:
        self._flush_requested.set()
        self._executor.submit(self._write_pending).result()
        self._flush_requested.clear()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _write_pending(self) -> None:
        with self._lock:
            # Nothing is written after a failure, or last.ckpt could refer to a best.ckpt that was not written.
            self._in_progress = self._pending if self._error is None else {}
            self._pending = {}
        try:
            _write_snapshots(self._in_progress)
        except Exception as error:
            self._error = error
        with self._lock:
            self._in_progress = {}
        self._flush_requested.wait(_WRITE_INTERVAL_SECONDS)


def write_with_fallback(
    path: Path, content: bytes | memoryview | Callable[[BinaryIO], object], durable: bool = True
) -> Path:
    """Replace `path` atomically, or write NAME.new.SUFFIX if another program has it open on Windows.

    Args:
        path: The file to replace.
        content: The bytes, or a function that writes them to a file object.
        durable: Whether to call fsync before the rename.

    Returns:
        The path that was written.
    """

    def write_file(destination: Path) -> None:
        with open_atomic(destination, durable) as file:
            if callable(content):
                content(file)
            else:
                file.write(content)

    try:
        write_file(path)
    except PermissionError:
        write_file(_get_fallback_path(path))
        return _get_fallback_path(path)
    _get_fallback_path(path).unlink(missing_ok=True)
    return path


def recover_latest_path(path: Path) -> Path:
    """Move the fallback file to `path` if possible, and return the path that has the latest content."""
    with suppress(FileNotFoundError, PermissionError):
        _get_fallback_path(path).replace(path)
    return _get_fallback_path(path) if _get_fallback_path(path).exists() else path


def _get_fallback_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}.new")


def _write_snapshots(snapshots: Mapping[Path, Snapshot]) -> None:
    for snapshot in dict.fromkeys(snapshots.values()):
        _write_checkpoint(snapshot.get_checkpoint(), [path for path in snapshots if snapshots[path] is snapshot])


def _write_checkpoint(checkpoint: dict[str, Any], paths: Sequence[Path]) -> None:
    """Serialize once, directly to a file: copying into a BytesIO would hold the GIL."""
    source = write_with_fallback(paths[0], partial(_serialize_checkpoint, checkpoint))
    for path in paths[1:]:
        write_with_fallback(path, partial(_copy_file, source))


def _serialize_checkpoint(checkpoint: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        # After a failed write, closing the archive fails too, with a message that omits the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _copy_file(source: Path, file: BinaryIO) -> None:
    with source.open("rb") as source_file:
        shutil.copyfileobj(source_file, file, _COPY_CHUNK_BYTES)
