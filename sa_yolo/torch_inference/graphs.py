"""A `CudaGraphRunner` that any thread may call, under any autograd mode."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sa_yolo.system.cuda_graph import CudaGraphRunner, GraphFunction

# One for the process, because a capture starts with a device synchronization, which invalidates any other capture.
DEVICE_LOCK = threading.RLock()


class _SingleThreadBackend:
    """Runs every warm-up and capture of a backend on one thread.

    cuDNN and cuBLAS create their handles and plans for each thread, which is illegal during a capture.
    """

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        executor = ThreadPoolExecutor(1, "cuda-graph-capture")
        self.warm_up = partial(_call_on_thread, executor, device, backend.warm_up)
        self.capture = partial(_call_on_thread, executor, device, backend.capture)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _call_on_thread(
    executor: ThreadPoolExecutor, device: torch.device, function: Callable[..., Any], *arguments: Any
) -> Any:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def call() -> Any:
        with torch.no_grad(), nullcontext() if stream is None else torch.cuda.stream(stream):
            return function(*arguments)

    return executor.submit(call).result()


class SharedGraphRunner:
    """Runs `function` without gradients, and without the caller's autocast."""

    def __init__(self, function: GraphFunction, device: torch.device) -> None:
        self.device = device
        self.runner = CudaGraphRunner(function, device)
        self.runner.backend = _SingleThreadBackend(self.runner.backend, device)  # type: ignore[assignment]
        self._last_stream: torch.cuda.Stream | None = None

    @contextmanager
    def run(self, *arguments: Tensor | Hashable) -> Iterator[Sequence[Tensor]]:
        """Enqueue the function. Its outputs are valid for work that the block enqueues on the current stream."""
        # Static inputs that were created in inference mode could not be updated outside it.
        with DEVICE_LOCK, torch.inference_mode(False):
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream(self.device)
                if self._last_stream is not None and stream.cuda_stream != self._last_stream.cuda_stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield self.runner(*arguments)
