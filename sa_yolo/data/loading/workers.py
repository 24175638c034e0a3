"""Workers that build batches: forked processes on Linux, and threads elsewhere.

Neither kind imports the user's script again, and neither uses /dev/shm. Workers call neither torch nor CUDA, so they
can run after a fork and during a CUDA graph capture.
"""

import gc
import mmap
import os
import pickle
import signal
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cv2
import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.system.process import keep_freed_memory

# Windows has no fork, and macOS's system libraries are not fork-safe.
CAN_FORK = sys.platform == "linux"
_PARENT_POLL_SECONDS = 1.0

# Takes a request and a flat uint8 buffer. Returns the number of bytes that it wrote there, and a picklable result.
Task = Callable[[Any, np.ndarray], tuple[int, Any]]


class WorkerPool:
    """Runs `task` on `worker_count` workers.

    Each request occupies one thread. With `CAN_FORK`, that thread only waits for an idle process and copies its output,
    both without the GIL. Otherwise it runs `task` itself.

    Args:
        task: The function to run. It must be thread-safe.
        worker_count: The number of requests that run concurrently.
        buffer_size: The maximum number of bytes that `task` writes.
    """

    def __init__(self, task: Task, worker_count: int, buffer_size: int) -> None:
        self._processes: list[_WorkerProcess] = []
        self._idle_workers: SimpleQueue[Task] = SimpleQueue()
        if CAN_FORK:
            # If the system refuses a fork, for lack of memory or of process ids, threads replace the missing processes.
            with _prepare_fork(), suppress(OSError):
                for _ in range(worker_count):
                    self._processes.append(_WorkerProcess(task, buffer_size))
        for index in range(worker_count):
            self._idle_workers.put(self._processes[index] if index < len(self._processes) else task)
        self._executor = ThreadPoolExecutor(worker_count, "sa-yolo-loader")

    def submit(self, request: Any, buffer: np.ndarray) -> Future[tuple[int, Any]]:
        """Schedule `task(request, buffer)`."""
        return self._executor.submit(self._run_request, request, buffer)

    def close(self) -> None:
        """Cancel the pending requests, and return when all processes and threads have exited."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.terminate()
        self._executor.shutdown()

    def _run_request(self, request: Any, buffer: np.ndarray) -> tuple[int, Any]:
        worker = self._idle_workers.get()
        try:
            return worker(request, buffer)
        finally:
            self._idle_workers.put(worker)


class _WorkerProcess:
    """A `Task` that runs in a forked process. Its output returns through an anonymous shared mapping."""

    def __init__(self, task: Task, buffer_size: int) -> None:
        self._shared_buffer = np.frombuffer(mmap.mmap(-1, buffer_size), np.uint8)
        self._connection, child_connection = Pipe()
        parent_pid = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                gc.freeze()  # collecting the parent's garbage could free CUDA objects, which aborts a forked process
                self._connection.close()
                _serve_requests(task, child_connection, self._shared_buffer, parent_pid)
            finally:
                os._exit(0)
        child_connection.close()
        self.terminate = weakref.finalize(self, _kill_process, self._pid, parent_pid)

    def __call__(self, request: Any, buffer: np.ndarray) -> tuple[int, Any]:
        try:
            self._connection.send(request)
            response = self._connection.recv()
        except (EOFError, OSError):
            raise UserError(
                f"Data loader worker {self._pid} exited unexpectedly. "
                "If the system ran out of memory, lower --data.workers or --data.batch_size."
            ) from None
        if isinstance(response, Exception):
            raise response
        byte_count, result = response
        buffer[:byte_count] = self._shared_buffer[:byte_count]
        return byte_count, result


@contextmanager
def _prepare_fork() -> Iterator[None]:
    """Set the state that a worker process inherits, and restore the parent's afterwards."""
    # OpenCV's thread pool does not survive a fork, and resizing it in the child can deadlock.
    opencv_thread_count = cv2.getNumThreads()
    # A terminal or a scheduler sends these to the whole process group. Only the parent handles them.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        cv2.setNumThreads(1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            yield
    finally:
        cv2.setNumThreads(opencv_thread_count)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def _serve_requests(task: Task, connection: Connection, buffer: np.ndarray, parent_pid: int) -> None:
    """Run until the parent exits. EOF alone does not detect that, because later forks inherit the parent's socket."""
    keep_freed_memory()
    while os.getppid() == parent_pid:
        if connection.poll(_PARENT_POLL_SECONDS):
            request = connection.recv()
            try:
                connection.send(task(request, buffer))
            except Exception as error:
                connection.send(_make_picklable(error))


def _make_picklable(error: Exception) -> Exception:
    """Return `error`, or a RuntimeError if pickling loses its message, with the worker's traceback as a note."""
    result: Exception = RuntimeError(f"{type(error).__name__}: {error}")
    with suppress(Exception):
        unpickled = pickle.loads(pickle.dumps(error))
        if str(unpickled) == str(error):
            result = unpickled
    result.add_note(f"In a data loader worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return result


def _kill_process(pid: int, parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # other forks of the parent inherit this finalizer
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
