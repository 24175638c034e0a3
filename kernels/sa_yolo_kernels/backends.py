"""The backend names, and the requirements of the Triton kernels. Importing this module does not import Triton."""

import importlib.util
from functools import cache
from types import ModuleType
from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def find_unmet_requirement(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return a requirement of the kernels that `device`, `dtype` or the installation fails, without compiling them."""
    if dtype not in KERNEL_DTYPES:
        return f"they take float32, float16 and bfloat16, not {str(dtype).removeprefix('torch.')}"
    if not _has_triton():
        return "Triton is not installed (the package is `triton`, or on Windows `triton-windows`)"
    if device.type == "cuda":
        return None
    if device.type == "cpu" and _import_runtime().INTERPRETED:
        return None
    return f"they need a CUDA device, not {device} (TRITON_INTERPRET=1 runs them on a CPU, very slowly)"


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
def _import_runtime() -> ModuleType:
    from sa_yolo_kernels import runtime

    return runtime
