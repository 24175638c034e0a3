"""Compile the kernels on a device, and compare them with the reference implementation on a small input."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from sa_yolo_kernels import runtime
from sa_yolo_kernels.simam import launch, reference

_SHAPE = (1, 8, 7, 8)  # slices of unequal sizes, with channels and rows that allow the wide accesses
_GRID = 3
_LAM = 1e-4
# Relative to the largest value. Rounding to the dtype accounts for up to a fifth of each.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def find_kernel_error(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return a description of a missing tool or a wrong result, or None. Compilation and launch errors propagate."""
    if not runtime.INTERPRETED:
        missing = _find_missing_build_tool()
        if missing is not None:
            return f"Triton needs {missing}"
    generator = torch.Generator().manual_seed(0)  # the global one would change the caller's random sequence
    x, grad = torch.randn((2, *_SHAPE), generator=generator, device="cpu").to(dtype)
    expected_output, statistics = reference.forward(x.double(), _GRID, _LAM)
    expected_gradient = reference.backward(grad.double(), x.double(), statistics, _GRID)

    for layout in (torch.contiguous_format, torch.channels_last):
        output, gradient = _run_kernels(x.to(device, memory_format=layout), grad.to(device, memory_format=layout))
        for name, result, expected in (("output", output, expected_output), ("gradient", gradient, expected_gradient)):
            error = ((result.cpu().double() - expected).abs().max() / expected.abs().max()).item()
            if not error <= _TOLERANCES[dtype]:  # also catches NaN
                return f"their {name} for a test input is off by {error:.2%}"
    return None


def _run_kernels(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    output, statistics = launch.forward(x, _GRID, _LAM)
    return output, launch.backward(grad, x, statistics, _GRID)


def _find_missing_build_tool() -> str | None:
    """Triton compiles a C module to access the driver. Check first, because a failing compiler floods the terminal."""
    if sys.platform != "linux":  # triton-windows bundles a compiler
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "a C compiler (on Debian and Ubuntu, `apt install gcc`)"
    directories = [sysconfig.get_path("include", "posix_prefix"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(directory, "Python.h").is_file() for directory in directories):
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Python's header file Python.h (on Debian and Ubuntu, `apt install {package}`)"
    return None
