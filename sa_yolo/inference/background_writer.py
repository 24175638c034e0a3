"""Write outputs on background threads during inference. A write error affects only its own input."""

import errno
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from sa_yolo.core.errors import UserError
from sa_yolo.inference.prediction import InputProblem
from sa_yolo.system.process import count_usable_cores

MAX_BUFFERED_PIXELS = 50_000_000  # larger images are processed one at a time
_MAX_THREADS = 4
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class BackgroundWriter:
    """Runs tasks on a thread pool with a bounded queue. A task's exception is raised by a later call.

    Args:
        in_order: Whether to use a single thread, which the frames of a video require.
    """

    def __init__(self, in_order: bool = False) -> None:
        thread_count = 1 if in_order else min(count_usable_cores(), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(thread_count)
        self._max_pending_count = 2 + thread_count
        self._pending: deque[tuple[Future[None], int]] = deque()

    def submit_task(self, task: Callable[[], None], pixel_count: int) -> None:
        """Enqueue `task`, which holds an image of `pixel_count` pixels in memory. Block while the queue is full."""
        while self._pending and not self._has_capacity(pixel_count):
            self._wait_for_oldest()
        self._pending.append((self._pool.submit(task), pixel_count))
        if pixel_count > MAX_BUFFERED_PIXELS:
            self._wait_for_oldest()

    def wait(self) -> None:
        while self._pending:
            self._wait_for_oldest()

    def close(self) -> None:
        self._pool.shutdown()
        self.wait()

    def _has_capacity(self, pixel_count: int) -> bool:
        pending_pixel_count = sum(size for _, size in self._pending)
        return len(self._pending) < self._max_pending_count and pending_pixel_count + pixel_count <= MAX_BUFFERED_PIXELS

    def _wait_for_oldest(self) -> None:
        future, _ = self._pending.popleft()
        future.result()


class WriteErrorCollector:
    """Collects write errors from any thread, once for each input and output kind."""

    def __init__(self) -> None:
        self.problems: list[InputProblem] = []
        self._recorded: set[tuple[str, str]] = set()

    @contextmanager
    def catch_errors(self, source: str, output: str) -> Iterator[None]:
        """Record and suppress an error in the block. A full disk affects every input, so that error propagates."""
        try:
            yield
        except (OSError, ValueError, MemoryError, UserError) as error:
            if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
                raise
            cause = getattr(error, "strerror", None) or str(error) or "out of memory"
            if (source, output) not in self._recorded:
                self._recorded.add((source, output))
                self.problems.append(
                    InputProblem(source, f"it was inspected, but its {output} cannot be written ({cause})")
                )
