"""Run one function in a worker process, one scheduled step at a time.

The two processes exchange lines of JSON. The first names the function. The worker answers `null` whenever it waits to
be scheduled, which any line does, and answers with its measurements when the function has returned.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.environment import build_child_environment
from benchmarks.harness.timer import Timer

WorkerFunction = Callable[..., dict[str, Any] | None]  # takes a Timer and keywords; may return more measurements
Measurements = dict[str, Any]


class WorkerError(Exception):
    """The worker exited early. The message is the tail of its log."""


@contextmanager
def start_worker(
    function: WorkerFunction, arguments: dict[str, Any], variables: dict[str, str], cores: list[int] | None = None
) -> Iterator[Callable[[], Measurements | None]]:
    """Yield a function that runs the worker for one step. It returns the measurements after the last, and else None.

    Args:
        function: A module-level function.
        arguments: Its keyword arguments. They are serialized as JSON, so paths arrive as strings and must be absolute.
        variables: Added to the worker's environment.
        cores: Its CPU affinity, or None for all cores.
    """
    module = sys.modules[function.__module__].__spec__.name  # `__module__` alone may be "__main__"
    request = json.dumps([module, function.__name__, arguments, cores], default=str)
    # On Windows, a DataLoader worker may still hold the log for a moment.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        # Every worker starts with empty caches, and leaves nothing in the home directory.
        caches = dict.fromkeys(("SA_YOLO_CACHE", "YOLO_CONFIG_DIR", "TORCHINDUCTOR_CACHE_DIR"), temporary_directory)
        log_path = Path(temporary_directory, "log.txt")
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                env=build_child_environment() | caches | variables,
                cwd=temporary_directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        lines = [request]

        def run_step() -> Measurements | None:
            line = lines.pop() if lines else "go"
            try:
                os.write(process.stdin.fileno(), f"{line}\n".encode())
                answer = process.stdout.readline()
            except OSError:  # it died while it waited, as when memory runs out
                answer = b""
            if not answer:
                raise WorkerError(log_path.read_text("utf-8", "replace")[-4000:])
            measurements = json.loads(answer)
            if measurements is not None:
                process.wait()  # its shutdown must not overlap another case's iteration
            return measurements

        with process:
            try:
                yield run_step
            finally:
                process.kill()


def run_in_worker(
    function: WorkerFunction, arguments: dict[str, Any], variables: dict[str, str] | None = None
) -> Measurements:
    """Run `function` to completion in a worker of its own. The arguments are those of `start_worker`."""
    with start_worker(function, arguments, variables or {}) as run_step:
        measurements = None
        while measurements is None:
            measurements = run_step()
    return measurements


def run_in_process(function: WorkerFunction, arguments: dict[str, Any], timer: Timer) -> Measurements:
    """Run `function` in this process, and return its measurements."""
    extra_measurements = function(timer, **arguments)
    return timer.get_measurements() | (extra_measurements or {})


def _serve_request() -> None:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that reports nothing
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the function's output goes to the log
    module, name, arguments, cores = json.loads(sys.stdin.readline())
    if cores:
        os.sched_setaffinity(0, cores)

    def wait_until_scheduled() -> None:
        print("null", file=answers, flush=True)
        if not sys.stdin.readline():
            sys.exit("The benchmark that started this worker has ended.")

    timer = Timer(wait_until_scheduled)  # before the import, which counts as start-up
    function = getattr(importlib.import_module(module), name)
    print(json.dumps(run_in_process(function, arguments, timer)), file=answers, flush=True)


if __name__ == "__main__":
    _serve_request()
