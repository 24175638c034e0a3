"""Latency and memory rows, shared by the benchmarks of the fused ops."""

import torch

from benchmarks.harness import timing
from benchmarks.harness.report import Row
from benchmarks.harness.timing import Work

LAYOUTS = {"channels_last": torch.channels_last, "nchw": torch.contiguous_format}


def measure_implementations(works: dict[str, Work], rounds: int, labels: Row) -> list[Row]:
    """Return a row per implementation and clock, with `labels`, cold-cache latency percentiles and peak memory."""
    timings = timing.time_by_each_clock(works, rounds, cold_cache=True)
    rows = []
    for name, work in works.items():
        peak = timing.measure_peak_megabytes(work)
        for clock, times in timings.items():
            rows.append(
                labels | {"clock": clock, "form": name} | timing.compute_percentiles(times[name]) | {"peak_mb": peak}
            )
    return rows
