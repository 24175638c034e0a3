"""Time several callables against each other within one process."""

import time
from collections.abc import Callable

import numpy as np
import torch

from sa_yolo.system import hardware

Work = Callable[[], object]

DEVICE = hardware.get_default_device()
ON_GPU = DEVICE.type == "cuda"
WARM_UP_ROUNDS = 2
_FLUSH_BYTES = (256 if ON_GPU else 96) * 2**20  # more than the last-level cache


def time_interleaved(
    works: dict[str, Work], rounds: int, cold_cache: bool = False, on_device: bool = False
) -> dict[str, np.ndarray]:
    """Return each callable's milliseconds in each round. Calls are interleaved, so that drift affects all equally.

    Args:
        works: The callables, by name.
        rounds: The number of timed calls of each, after the warm-up.
        cold_cache: Flushes the processor's cache before each call.
        on_device: Times with CUDA events, which excludes Python's launch overhead.
    """
    flush_buffer = torch.zeros(_FLUSH_BYTES // 4 if cold_cache else 0, device=DEVICE)
    time_call = _time_on_device if on_device else _time_on_host
    times: dict[str, list[float]] = {name: [] for name in works}
    order = list(works)
    random = np.random.default_rng(0)
    for _ in range(WARM_UP_ROUNDS + rounds):
        random.shuffle(order)
        for name in order:
            if cold_cache:
                flush_buffer.sum()  # reading leaves no dirty lines for the work to write back
            times[name].append(time_call(works[name]))
    return {name: np.array(values[WARM_UP_ROUNDS:]) for name, values in times.items()}


def time_by_each_clock(
    works: dict[str, Work], rounds: int, cold_cache: bool = False
) -> dict[str, dict[str, np.ndarray]]:
    """Time by the "wall" clock and, on a GPU, by the "graph" clock: device time of a CUDA graph replay."""
    timings = {"wall": time_interleaved(works, rounds, cold_cache)}
    if ON_GPU:
        graphs = {name: _capture_cuda_graph(work) for name, work in works.items()}
        timings["graph"] = time_interleaved(graphs, rounds, cold_cache, on_device=True)
    return timings


def compute_percentiles(milliseconds: np.ndarray) -> dict[str, float]:
    """Return the 10th, 50th and 90th percentiles and the number of rounds, as result columns."""
    columns = {f"p{rank}_ms": float(np.percentile(milliseconds, rank)) for rank in (10, 50, 90)}
    return columns | {"rounds": len(milliseconds)}


def measure_peak_megabytes(work: Work) -> float:
    """Return the peak tensor memory of `work`, above what was allocated before it."""
    return hardware.measure_peak_megabytes(work, DEVICE)


def _time_on_host(work: Work) -> float:
    hardware.synchronize_device(DEVICE)
    started = time.perf_counter()
    work()
    hardware.synchronize_device(DEVICE)
    return 1000 * (time.perf_counter() - started)


def _time_on_device(work: Work) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _capture_cuda_graph(work: Work) -> Work:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_ROUNDS):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay
