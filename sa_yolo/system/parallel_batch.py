"""Run a PyTorch network on a CPU as two concurrent half batches, each with half of the threads.

Intra-op threads synchronize after each operator, and all but one idle while Python dispatches the next.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

Candidates = tuple[np.ndarray, ...]
_WORKER_COUNT = 2
_THREAD_COUNT_LOCK = threading.Lock()


class ParallelBatchRunner:
    """Runs the halves of a batch on two worker threads, which start on first use."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKER_COUNT)

    def run_batch(self, network: Callable[[np.ndarray], Candidates], inputs: np.ndarray) -> Candidates:
        """Run `network` on `inputs`. A single image, or an odd thread count, is not split.

        `network` must set its own autocast and gradient mode, because these are thread-local.
        """
        with _THREAD_COUNT_LOCK:  # a new thread must not inherit its count while a worker sets its own
            thread_count, remainder = divmod(torch.get_num_threads(), _WORKER_COUNT)
        if len(inputs) < _WORKER_COUNT or remainder or not torch.backends.openmp.is_available():
            return network(inputs)

        def run_part(part: np.ndarray) -> Candidates:
            _limit_current_thread(thread_count)
            return network(part)

        parts = self._pool.map(run_part, np.array_split(inputs, _WORKER_COUNT))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _limit_current_thread(count: int) -> None:
    """Set this thread's OpenMP thread count. torch also makes it the default for new threads, so restore that."""
    with _THREAD_COUNT_LOCK:
        if torch.get_num_threads() != count:
            default_count = _call_on_new_thread(torch.get_num_threads)
            torch.set_num_threads(count)
            _call_on_new_thread(lambda: torch.set_num_threads(default_count))


def _call_on_new_thread[Result](function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
