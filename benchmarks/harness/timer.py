"""Time the iterations of one benchmark case."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import threads


class Timer:
    """Records each iteration's time and thread count. An iteration starts when the runner schedules this case.

    Example:
        with timer.time_iteration(input="one photo"):
            list(detector.predict(path))
    """

    def __init__(self, wait_until_scheduled: Callable[[], object] | None = None) -> None:
        self.iterations: list[dict[str, Any]] = []
        self.count_threads: Callable[[], int] = threads.get_current_count
        self._wait_until_scheduled = wait_until_scheduled
        self._creation_time = time.perf_counter()
        self._waited_seconds = 0.0
        self._background_seconds = 0.0
        self._iteration_start: tuple[float, float] | None = None  # wall time, CPU time
        self._threads: set[int] = set()

    @property
    def is_running(self) -> bool:
        return self._iteration_start is not None

    @contextmanager
    def time_iteration(self, **labels: Any) -> Iterator[None]:
        """Time the block as one iteration, with `labels`."""
        self.start()
        yield
        self.stop(**labels)

    def start(self) -> None:
        """Stop any running iteration, wait to be scheduled, and start a new iteration."""
        self.skip_iteration()
        self._iteration_start = _read_clocks()

    def skip_iteration(self) -> None:
        """Stop any running iteration and wait to be scheduled, without timing what follows."""
        self.stop()
        wall, cpu = _read_clocks()
        if self._wait_until_scheduled:
            self._wait_until_scheduled()
        later_wall, later_cpu = _read_clocks()
        self._waited_seconds += later_wall - wall
        self._background_seconds += later_cpu - cpu

    def record_threads(self) -> None:
        """Record the thread count. Call it within long iterations, because a library may change it temporarily."""
        self._threads.add(self.count_threads())

    def stop(self, **labels: Any) -> None:
        """Stop the running iteration, if there is one."""
        if self._iteration_start is None:
            return
        wall, cpu = _read_clocks()
        self.record_threads()
        self.iterations.append(
            labels | {"seconds": wall - self._iteration_start[0], "cpu_seconds": cpu - self._iteration_start[1]}
        )
        self._iteration_start = None

    def get_measurements(self) -> dict[str, Any]:
        """Return all measurements, with this process's peak memory."""
        measurements = {
            "iterations": self.iterations,
            "threads": sorted(self._threads),
            "total_seconds": time.perf_counter() - self._creation_time - self._waited_seconds,
            "background_seconds": self._background_seconds,  # CPU time used while other cases were scheduled
            "peak_mb": get_peak_process_megabytes(),
        }
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            measurements["peak_gpu_mb"] = torch.cuda.max_memory_reserved() / 2**20
        return measurements


def get_peak_process_megabytes() -> float:
    """Return this process's peak RSS, or NaN outside Linux. `ru_maxrss` would include the parent's."""
    status = Path("/proc/self/status")
    if not status.exists() or "VmHWM:" not in status.read_text():
        return float("nan")
    kilobytes = status.read_text().split("VmHWM:")[1].split()[0]
    return int(kilobytes) / 1024


def _read_clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()
