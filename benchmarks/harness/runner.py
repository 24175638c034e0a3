"""Run benchmark cases in separate processes with equal thread counts, interleaved one iteration at a time."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.harness import baseline, threads
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import Row
from benchmarks.harness.timer import Timer
from benchmarks.harness.worker import Measurements, WorkerError, WorkerFunction, run_in_process, start_worker


class BenchmarkCase(NamedTuple):
    """One variant of sa_yolo or of the baseline. `function(timer, **arguments)` runs and times its iterations."""

    side: str  # SA_YOLO or ULTRALYTICS
    variant: str
    function: WorkerFunction
    arguments: dict[str, Any]


class BenchmarkResult(NamedTuple):
    """A finished case, with its timer's measurements and the values that its function returned."""

    case: BenchmarkCase
    measurements: Measurements

    def compute_median_seconds(self, warm_up_count: int = 1, **labels: Any) -> float:
        """Return the median time of the iterations that have `labels`, excluding the warm-up."""
        iterations = [iteration for iteration in self.measurements["iterations"] if labels.items() <= iteration.items()]
        return statistics.median(iteration["seconds"] for iteration in iterations[warm_up_count:])

    def build_row(self, **columns: Any) -> Row:
        """Return the case's name, `columns`, and its thread and memory usage."""
        iterations = self.measurements["iterations"]
        busy_cores = sum(iteration["cpu_seconds"] for iteration in iterations) / sum(
            iteration["seconds"] for iteration in iterations
        )
        usage = {"threads": self.measurements["threads"][0], "busy_cores": busy_cores}
        peaks = {key: value for key, value in self.measurements.items() if key.startswith("peak")}
        return {"side": self.case.side, "variant": self.case.variant} | columns | usage | peaks


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `run_cases` and `is_baseline_enabled` read."""
    parser.add_argument("--no-peer", dest="no_baseline", action="store_true", help="omit the Ultralytics baseline")
    parser.add_argument(
        "--one-at-a-time", action="store_true", help="no interleaving, for cases that do not fit in memory together"
    )
    parser.add_argument(
        "--in-process",
        action="store_true",
        help="only sa_yolo, in this process, for profiling; start-up time and memory are then meaningless",
    )


def is_baseline_enabled(options: argparse.Namespace) -> bool:
    """Return whether the baseline runs. Print a notice if it is requested but not installed."""
    if options.no_baseline or options.in_process:
        return False
    if not baseline.is_installed():
        print(baseline.MISSING_MESSAGE)
    return baseline.is_installed()


def run_cases(cases: list[BenchmarkCase], options: argparse.Namespace, one_core: bool = False) -> list[BenchmarkResult]:
    """Run `cases`, and exit if their thread counts differed.

    A failing case is reported and omitted, so that the other results are kept. Call `require_all_finished` last.

    Args:
        cases: The cases to run.
        options: Parsed options that include those of `add_options`.
        one_core: Pins all cases to one core (on Linux), for work whose thread count cannot be set.
    """
    *_, results = run_incrementally(cases, options, one_core)
    return results


def run_incrementally(
    cases: list[BenchmarkCase], options: argparse.Namespace, one_core: bool = False
) -> Iterator[list[BenchmarkResult]]:
    """Like `run_cases`, but yield the results so far whenever a case that runs alone has finished."""
    is_sequential = options.in_process or options.one_at_a_time
    results: list[BenchmarkResult] = []
    for group in [[case] for case in cases] if is_sequential else [cases]:
        results += map(_run_in_process, group) if options.in_process else _run_interleaved(group, one_core)
        require_equal_threads((_format_name(result.case), result.measurements["threads"]) for result in results)
        yield results
    if not results:
        sys.exit("No benchmark case finished.")


def require_equal_threads(used: Iterable[tuple[str, list[int]]]) -> None:
    """Exit unless every case used exactly one thread count, and all used the same."""
    used = list(used)
    counts = {tuple(thread_counts) for _, thread_counts in used}
    if len(counts) > 1 or any(len(thread_counts) != 1 for thread_counts in counts):
        listing = "; ".join(f"{name} used {thread_counts}" for name, thread_counts in used)
        sys.exit(f"The thread counts differed, so the times cannot be compared: {listing}.")


def require_all_finished(cases: list[BenchmarkCase], results: list[BenchmarkResult]) -> None:
    """Exit if a case failed."""
    finished = [result.case for result in results]
    failed = [_format_name(case) for case in cases if case not in finished]
    if failed:
        sys.exit(f"Failed, with the cause printed above: {'; '.join(failed)}.")


def compute_speedups(rows: list[Row], cost: str) -> list[Row]:
    """Return each sa_yolo variant's speedup over the baseline's defaults (its first row) and its fastest variant."""
    baseline_rows = [row for row in rows if row["side"] == ULTRALYTICS]
    if not baseline_rows:
        return []
    best = min(baseline_rows, key=lambda row: row[cost])
    return [
        {
            "variant": row["variant"],
            "over its defaults": baseline_rows[0][cost] / row[cost],
            "over its best": best[cost] / row[cost],
            "its best": best["variant"],
        }
        for row in rows
        if row["side"] == SA_YOLO
    ]


def _run_interleaved(cases: list[BenchmarkCase], one_core: bool) -> list[BenchmarkResult]:
    count = 1 if one_core else threads.get_target_count()
    variables = {"OMP_NUM_THREADS": str(count)}
    # The baseline's exports use every available core, so only CPU affinity can limit their threads.
    cores = sorted(os.sched_getaffinity(0))[:count] if hasattr(os, "sched_getaffinity") else None
    finished = {}
    with ExitStack() as stack:
        running = {
            index: stack.enter_context(start_worker(case.function, case.arguments, variables, cores))
            for index, case in enumerate(cases)
        }
        while running:
            for index, run_step in list(running.items()):
                try:
                    measurements = run_step()
                except WorkerError as failure:
                    print(f"{_format_name(cases[index])} failed:\n{failure}", file=sys.stderr)
                    del running[index]
                    continue
                if measurements is not None:
                    finished[index] = BenchmarkResult(cases[index], measurements)
                    del running[index]
    return [finished[index] for index in sorted(finished)]


def _run_in_process(case: BenchmarkCase) -> BenchmarkResult:
    arguments = json.loads(json.dumps(case.arguments, default=str))  # as a worker receives them
    return BenchmarkResult(case, run_in_process(case.function, arguments, Timer()))


def _format_name(case: BenchmarkCase) -> str:
    return f"{case.side}, {case.variant}"
