"""Measure how many of this process's CPU cores other processes keep busy."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class _CpuSample(NamedTuple):
    clock: float
    core_count: int
    busy_seconds: float  # summed over those cores
    process_seconds: float


class CpuLoadMeter:
    """Each call of `measure_free_cores` covers the interval since the previous measurement."""

    def __init__(self) -> None:
        self._last = _sample_cpu_times()

    def measure_free_cores(self, min_seconds: float) -> float | None:
        """Return the mean number of cores that other processes left idle, or None before `min_seconds` elapse."""
        if time.monotonic() - self._last.clock < min_seconds:
            return None
        previous = self._last
        current = self._last = _sample_cpu_times()
        other_seconds = (current.busy_seconds - previous.busy_seconds) - (
            current.process_seconds - previous.process_seconds
        )
        return current.core_count - max(0, other_seconds) / (current.clock - previous.clock)


def _sample_cpu_times() -> _CpuSample:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        # Some containers list only their own cores, with new indices.
        if max(allowed) < len(cores):
            cores = [cores[index] for index in allowed]
    busy_seconds = sum(core.user + core.system + getattr(core, "nice", 0) for core in cores)
    return _CpuSample(time.monotonic(), len(cores), busy_seconds, _get_process_tree_seconds())


def _get_process_tree_seconds() -> float:
    """Return the CPU time of this process and its children, such as data loader workers."""
    seconds = 0.0
    current_process = psutil.Process()
    for process in [current_process, *current_process.children(recursive=True)]:
        with suppress(psutil.Error):  # the process has just exited
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds
