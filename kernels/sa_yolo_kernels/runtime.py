"""Launch compiled kernels, bypassing the argument inspection that Triton's JIT repeats on every call."""

from collections.abc import Callable
from functools import cache

import torch
import triton
from triton.compiler import CompiledKernel

from sa_yolo_kernels.compiler import KernelSpec, compile_kernel

Launcher = Callable[..., None]

INTERPRETED = triton.knobs.runtime.interpret


def bind_kernel(spec: KernelSpec, device_index: int, program_count: int, integers: tuple[int, ...]) -> Launcher:
    """Compile and load `spec` if necessary, and return a function that launches it on the current stream.

    Args:
        spec: The binary to launch.
        device_index: The CUDA device. The interpreter ignores it.
        program_count: The size of the one-dimensional grid.
        integers: The last arguments before the constexpr ones. The returned function takes those before them.
    """
    bound = (*integers, *(value for _, value in spec.constants))
    if INTERPRETED:
        return lambda *arguments: spec.kernel[(program_count,)](*arguments, *bound)

    with torch.cuda.device(device_index):
        run = _load_kernel(spec, device_index)[(program_count, 1, 1)]

    def launch(*arguments: torch.Tensor | float) -> None:
        if torch.cuda.current_device() == device_index:
            run(*arguments, *bound)
        else:
            with torch.cuda.device(device_index):
                run(*arguments, *bound)

    return launch


def get_multiprocessor_count(device_index: int) -> int:
    """Return the device's number of streaming multiprocessors, or 1 for the CPU, whose index is -1."""
    return 1 if device_index < 0 else torch.cuda.get_device_properties(device_index).multi_processor_count


@cache
def _load_kernel(spec: KernelSpec, device_index: int) -> CompiledKernel:
    """One object per device, because it holds the binary that is loaded there."""
    return compile_kernel(spec, triton.runtime.driver.active.get_current_target())
