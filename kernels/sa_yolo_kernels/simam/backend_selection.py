"""Select the Triton or the PyTorch backend of SimAMWS, and cache the result of the kernels' self-check."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import torch

from sa_yolo_kernels import backends
from sa_yolo_kernels.backends import KERNEL_DTYPES, Backend

_logger = logging.getLogger("sa_yolo_kernels")
_lock = threading.Lock()
_check_results: dict[tuple[torch.device, torch.dtype], str | None] = {}
_logged_reasons: set[str] = set()


def resolve_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> Literal["triton", "torch"]:
    """Return the backend that runs for tensors on `device` with `dtype`.

    "auto" selects Triton on a CUDA device where the kernels pass their self-check. A failure is logged once.

    Args:
        backend: The requested backend.
        device: The device of the feature maps.
        dtype: The dtype of the feature maps.

    Example:
        >>> resolve_backend("auto", torch.device("cpu"), torch.float32)
        'torch'
    """
    if backend != "auto":
        return backend
    if device.type != "cuda" or dtype not in KERNEL_DTYPES:
        return "torch"
    if (device, dtype) not in _check_results and _is_capturing_graph():
        return "torch"  # the self-check synchronizes with the GPU, which would invalidate the capture
    reason = _get_check_result(device, dtype)
    if reason is None:
        return "triton"
    with _lock:
        if reason not in _logged_reasons:
            _logged_reasons.add(reason)
            _logger.warning("SimAMWS runs in PyTorch, without its Triton kernels: %s.", reason)
    return "torch"


def why_no_kernel(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str | None:
    """Return the reason why the backend "triton" cannot run on `device`, or None if it can.

    The first call for a device and dtype compiles the kernels, and compares their forward and backward results on a
    small input with the reference implementation. With TRITON_INTERPRET=1 in the environment they also run on a CPU.

    Args:
        device: A device such as "cuda:0".
        dtype: The dtype of the feature maps.

    Example:
        >>> why_no_kernel("cuda", torch.float64)
        'they take float32, float16 and bfloat16, not float64'
    """
    return _get_check_result(torch.device(device), dtype)


def _is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _get_check_result(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    key = (device, dtype)
    if key not in _check_results:
        # A new thread does not inherit the caller's autocast, inference mode, fake tensor mode or tracing.
        with _lock, ThreadPoolExecutor(1) as executor:
            if key not in _check_results:
                _check_results[key] = executor.submit(_run_self_check, device, dtype).result()
    return _check_results[key]


def _run_self_check(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        reason = backends.find_unmet_requirement(device, dtype)
        if reason is not None:
            return reason
        from sa_yolo_kernels.simam import self_check  # imports Triton, which is optional

        return self_check.find_kernel_error(device, dtype)
    except Exception as error:  # Triton, its assembler, the C compiler and the driver share no narrower base class
        lines = str(error).strip().splitlines() or ["no message"]
        # A CompilationError quotes the source first, and ends with the cause.
        cause = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
        return f"they failed to build or start ({type(error).__name__}: {cause[:300]})"
