"""Device selection, hardware capabilities, and time and memory measurement."""

import itertools
import time
from collections.abc import Callable

import torch

from sa_yolo.core.errors import UserError
from sa_yolo.system import nvidia
from sa_yolo.system.process import describe_cpu


def get_default_device() -> torch.device:
    """Return the current GPU if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(name: str) -> torch.device:
    """Resolve a device name such as "auto", "cpu" or "cuda:0". Raise a UserError if it is unavailable."""
    try:
        return get_default_device() if name == "auto" else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        remedy = diagnose_unused_gpu() or "Use auto, cpu, or a GPU such as cuda:0."
        raise UserError(f"There is no device {name!r} here. {remedy}") from None


def diagnose_unused_gpu() -> str | None:
    """Return the cause and remedy if there is an NVIDIA GPU that torch cannot use, or else None."""
    if torch.cuda.is_available():
        return None
    gpus = nvidia.find_gpus()
    if not gpus:
        return None
    return f"The {gpus[0].name} in this machine is unused: {nvidia.explain_unused_gpu(gpus[0], torch.version.cuda)}"


def has_fast_bfloat16(device_type: str) -> bool:
    """Return whether bfloat16 is native. Emulated bfloat16 is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def select_memory_format(device_type: str, half_precision: bool) -> torch.memory_format:
    """Select channels-last for oneDNN at any precision, and for a GPU's tensor cores in half precision."""
    if device_type == "cpu" and torch.backends.mkldnn.is_available():
        return torch.channels_last
    if device_type == "cuda" and half_precision:
        return torch.channels_last
    return torch.contiguous_format


def get_device_name(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's name with torch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return describe_cpu(torch.get_num_threads())
    return device.type


def synchronize_device(device: torch.device) -> None:
    """Block until `device` has finished all enqueued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_peak_megabytes(function: Callable[[], object], device: torch.device) -> float:
    """Return the peak tensor memory of `function` in MiB, beyond what was allocated before the call."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return (torch.cuda.max_memory_allocated(device) - initial_bytes) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    memory_events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: event.start_ns())
    allocated_bytes = itertools.accumulate(event.nbytes() for event in memory_events)
    return max(allocated_bytes, default=0) / 2**20


def measure_seconds(function: Callable[[], object], device: torch.device, call_count: int = 5) -> float:
    """Return the wall time of one call, as the minimum over three rounds of `call_count` calls. Warm up first."""
    durations = []
    for _ in range(3):
        synchronize_device(device)
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize_device(device)
        durations.append((time.perf_counter() - start) / call_count)
    return min(durations)
