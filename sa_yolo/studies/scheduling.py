"""Schedule runs on the available GPUs in worker processes, so that a crash ends only one run."""

import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

import torch

from sa_yolo.core.errors import UserError
from sa_yolo.core.logs import log_to_console
from sa_yolo.studies.directory import StudyRun
from sa_yolo.system.environment import override_environment
from sa_yolo.system.process import THREADS_VARIABLE, count_usable_cores

LOG_FILE = "log.txt"
_WORKER_DIED = "its process died, perhaps for lack of memory"

_logger = logging.getLogger(__name__)


def create_worker_environments(jobs: int | None, uses_gpus: bool) -> list[dict[str, str]]:
    """Return the environment variables of each worker process: its GPU, and its thread count."""
    gpu_count = torch.cuda.device_count() if uses_gpus else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else [str(index) for index in range(gpu_count)])[:gpu_count]
    jobs = jobs or len(gpus) or 1
    environments: list[dict[str, str]] = [{} for _ in range(jobs)]
    for job, variables in enumerate(environments):
        if jobs > 1:
            variables |= dict.fromkeys(("OMP_NUM_THREADS", THREADS_VARIABLE), str(max(1, count_usable_cores() // jobs)))
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[job % len(gpus)]
    return environments


class _StudyWorker:
    _start_lock = threading.Lock()

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables = variables
        self._pid = 0
        self._pool: ProcessPoolExecutor | None = None

    def execute_run(self, task: Callable[[StudyRun], None], run: StudyRun) -> str | None:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._start_process(self._pool)
        try:
            failure = self._pool.submit(_run_task, task, run).result()
        except BrokenProcessPool:
            failure = _WORKER_DIED
        if failure == _WORKER_DIED or (failure and "CUDA_VISIBLE_DEVICES" in self.variables):  # CUDA errors are sticky
            self.stop_process()
        return failure

    def _start_process(self, pool: ProcessPoolExecutor) -> int:
        """Start the process with `variables` inherited, because they must be set before it imports torch."""
        with self._start_lock, override_environment(self.variables):
            pid_future = pool.submit(_initialize_worker)
        return pid_future.result()

    def stop_process(self, kill: bool = False) -> None:
        pool = self._pool
        self._pool = None
        if pool is None:
            return
        for child in multiprocessing.active_children():
            if kill and child.pid == self._pid:
                child.kill()
        pool.shutdown()


def execute_runs(
    task: Callable[[StudyRun], None], runs: Sequence[StudyRun], environments: list[dict[str, str]]
) -> Iterator[tuple[StudyRun, str | None]]:
    """Call `task` on each run, with one worker process for each of `environments`.

    Yields:
        Each run as it ends, with the cause of its failure or None. Its output is appended to its `LOG_FILE`.
    """
    workers = [_StudyWorker(variables) for variables in environments]
    idle = queue.SimpleQueue[_StudyWorker]()
    for worker in workers:
        idle.put(worker)

    def execute_on_idle_worker(run: StudyRun) -> tuple[StudyRun, str | None]:
        worker = idle.get()
        try:
            return run, worker.execute_run(task, run)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    is_finished = False
    try:
        yield from (
            future.result() for future in as_completed([threads.submit(execute_on_idle_worker, run) for run in runs])
        )
        is_finished = True
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop_process(kill=not is_finished)


def _initialize_worker() -> int:
    """Make the worker exit with its parent, so that it cannot keep training beside a resumed study. Return its pid."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    return os.getpid()


def _run_task(task: Callable[[StudyRun], None], run: StudyRun) -> str | None:
    with (run.folder / LOG_FILE).open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    with log_to_console():
        try:
            task(run)
        except UserError as error:
            _logger.error("%s", error)
            return str(error)
        except (Exception, SystemExit) as error:
            _logger.exception("%s failed.", run)
            return f"{type(error).__name__}: {error}"
    return None
