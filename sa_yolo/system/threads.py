"""Thread limits for the numerical libraries, and serialization of runtime start-up. It needs no torch."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from sa_yolo.core.errors import UserError
from sa_yolo.system.environment import override_environment
from sa_yolo.system.process import THREADS_VARIABLE

# Each is read once, when its library loads.
_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")

# Held while a runtime opens a model or runs one for the first time.
RUNTIME_STARTUP_LOCK = threading.RLock()


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Limit torch, OpenCV, the export runtimes and new processes to `count` threads each, within the block.

    The previous counts are restored afterwards. A library that is first imported inside the block keeps `count`.

    Args:
        count: The maximum thread count, or None for no change.

    Example:
        >>> with limit_threads(1):
        ...     os.environ["OMP_NUM_THREADS"]
        '1'
    """
    if count is None:
        yield
        return
    if count < 1:
        raise UserError(f"--threads must be 1 or more, got {count}.")
    count = min(count, os.cpu_count() or 1)
    with ExitStack() as restore:
        torch = sys.modules.get("torch")
        if torch is not None:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        opencv = sys.modules.get("cv2")
        if opencv is not None:
            restore.callback(opencv.setNumThreads, opencv.getNumThreads())
            opencv.setNumThreads(count)
        with override_environment(dict.fromkeys((THREADS_VARIABLE, *_COUNT_VARIABLES), str(count))):
            yield


def serialize_first_call[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` so that other threads block until its first successful call has returned.

    OpenVINO's binding initializes C++ statics on first use, and releases the GIL meanwhile. A second thread then takes
    the GIL and waits for the static while the first waits for the GIL: a deadlock. The statics are process-wide, and
    so is the lock.
    """
    has_run = False

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        nonlocal has_run
        if not has_run:
            with RUNTIME_STARTUP_LOCK:
                if not has_run:
                    result = function(*arguments, **keywords)
                    has_run = True
                    return result
        return function(*arguments, **keywords)

    return call
