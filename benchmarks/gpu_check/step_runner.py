"""Run the steps of one part, each with a timeout."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gpu_check.steps import CheckStep
from benchmarks.harness.environment import build_child_environment

PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "out of time"


class StepResult(NamedTuple):
    """The status and duration of a step."""

    name: str
    title: str
    status: str
    seconds: float


def run_steps(steps: list[CheckStep], work_directory: Path, variables: dict[str, str]) -> Iterator[StepResult]:
    """Run every step, even after a failure. Each writes its log to `get_log_path`.

    A step has its own timeout plus the time that earlier steps left unused, so a hang cannot starve later steps.
    """
    deadline = time.monotonic()
    for step in steps:
        started = time.monotonic()
        deadline += step.timeout_seconds
        with get_log_path(work_directory, step.name).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *step.arguments],
                env=build_child_environment() | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            status = PASSED if process.wait(max(deadline - started, 0)) == 0 else FAILED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
        finally:
            if process.poll() is None:
                _kill_with_children(process)
        yield StepResult(step.name, step.title, status, time.monotonic() - started)


def get_log_path(work_directory: Path, name: str) -> Path:
    """Return the file with a step's standard output and error."""
    return work_directory / f"{name}.log"


def read_log_tail(work_directory: Path, name: str, line_count: int) -> str:
    """Return the last `line_count` lines of a step's log, with only the final state of each progress bar."""
    text = get_log_path(work_directory, name).read_bytes().decode("utf-8", "replace")
    final_lines = [line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return "\n".join(final_lines[-line_count:])


def _kill_with_children(process: subprocess.Popen) -> None:
    """DataLoader, compiler and benchmark workers would otherwise keep their GPU memory."""
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()
