"""Capture a function as CUDA graphs, one for each input signature, and replay them with a single launch."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

GraphFunction = Callable[..., Sequence[Tensor]]
Replay = Callable[[], Sequence[Tensor]]
MAX_GRAPH_COUNT = 32
_MAX_SIGNATURE_COUNT = 4096
_BRANCH_COUNT = 6


def is_capturing() -> bool:
    """Return whether the current stream is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def run_concurrently[Result](functions: Sequence[Callable[[], Result]], device: torch.device) -> list[Result]:
    """Call independent functions and return their results. In a CUDA graph they become parallel branches.

    Small kernels leave most of a GPU idle, and only a graph launches them fast enough to overlap. A `CudaGraphRunner`
    also warms up off the default stream, so each branch's stream has its cuBLAS workspace before capture. The
    first function runs on the current stream.
    """
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return [function() for function in functions]
    trunk = torch.cuda.current_stream(device)
    if trunk == torch.cuda.default_stream(device):
        return [function() for function in functions]
    branches = _get_branch_streams(device)[: len(functions) - 1]
    for branch in branches:
        branch.wait_stream(trunk)
    results = []
    for function, stream in zip(functions, cycle([trunk, *branches])):
        with torch.cuda.stream(stream):
            results.append(function())
    for branch in branches:
        trunk.wait_stream(branch)
    return results


@cache
def _get_branch_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_BRANCH_COUNT)]


@contextmanager
def _pause_gc() -> Iterator[None]:
    """The collector could destroy an unreachable graph during a capture, which invalidates that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphBackend:
    """The calls into CUDA. All graphs share one memory pool, so the peak is that of the largest."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.reset_pool()

    def reset_pool(self) -> None:
        """Start a new memory pool. PyTorch cannot reuse a pool once all its graphs are deleted."""
        self.pool = torch.cuda.graph_pool_handle()

    def is_memory_low(self) -> bool:
        """Return whether an eager call might not fit beside the memory that the graphs reserve."""
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return free_bytes < torch.cuda.memory_reserved(self.device)

    def warm_up(self, function: GraphFunction, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Call `function` eagerly on the capture stream, because cuBLAS and autograd keep state for each stream."""
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self.stream):
                return function(*arguments)
        finally:
            current_stream.wait_stream(self.stream)

    def capture(self, function: GraphFunction, arguments: Sequence[Any]) -> Replay:
        """Record `function` without executing it."""
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because other threads pin memory and copy checkpoints meanwhile.
        with (
            _pause_gc(),
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, self.pool, self.stream, "thread_local"),
        ):
            outputs = function(*arguments)

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay


class _Graph(NamedTuple):
    static_arguments: list[Any]
    replay: Replay


class CudaGraphRunner:
    """Call `function` through one CUDA graph for each signature of its arguments. Not thread-safe.

    The first call with a signature runs eagerly, which compiles kernels and initializes lazy state. The second
    captures the graph. Every call therefore executes `function` exactly once, and its side effects need no rollback.

    Args:
        function: Returns tensors. It must not read a tensor's value on the host or copy from the host, and no shape
            may depend on a value. Python values that it reads, other than its arguments, are frozen at capture.
        device: The CUDA device. Tensor arguments are copied to it, asynchronously if they are pinned.
    """

    def __init__(self, function: GraphFunction, device: torch.device) -> None:
        self.function = function
        self.device = device
        self.backend = CudaGraphBackend(device)
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._warm_signatures: set[Hashable] = set()

    def __call__(self, *arguments: Tensor | Hashable) -> Sequence[Tensor]:
        """Return the outputs, which are valid only until the next call.

        The signature is each tensor's shape and dtype, and the value of every other argument.
        """
        signature = tuple((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in arguments)
        if signature in self.graphs:
            self.graphs.move_to_end(signature)
            graph = self.graphs[signature]
            for static, value in zip(graph.static_arguments, arguments, strict=True):
                if isinstance(value, Tensor):
                    static.copy_(value, non_blocking=True)
            return graph.replay()

        copies = [
            value.to(self.device, non_blocking=True, copy=True) if isinstance(value, Tensor) else value
            for value in arguments
        ]
        if signature not in self._warm_signatures:
            return self._warm_up(signature, copies)
        graph = self.graphs[signature] = _Graph(copies, self.backend.capture(self.function, copies))
        if len(self.graphs) > MAX_GRAPH_COUNT:
            evicted_signature, _ = self.graphs.popitem(last=False)
            self._warm_signatures.discard(evicted_signature)  # or a cycle of signatures would capture at every call
        return graph.replay()

    def release_graphs(self) -> None:
        """Free the graphs and their memory. The next call with a known signature captures it again."""
        self.graphs.clear()
        self.backend.reset_pool()

    def _warm_up(self, signature: Hashable, arguments: list[Any]) -> Sequence[Tensor]:
        if self.graphs and self.backend.is_memory_low():
            self.release_graphs()
        if len(self._warm_signatures) >= _MAX_SIGNATURE_COUNT:
            self._warm_signatures.clear()
        outputs = self.backend.warm_up(self.function, arguments)
        self._warm_signatures.add(signature)
        return outputs
