"""`simam_ws`: connects the backends to autograd and to `torch.compile`."""

from functools import cache
from types import ModuleType
from typing import Any, cast, get_args

import torch
from torch import Tensor

from sa_yolo_kernels import backends
from sa_yolo_kernels.backends import Backend
from sa_yolo_kernels.layout import allocate_output, allocate_statistics
from sa_yolo_kernels.simam import reference
from sa_yolo_kernels.simam.backend_selection import resolve_backend
from sa_yolo_kernels.tracing import has_storage, is_exporting

_BACKENDS = get_args(Backend)


def simam_ws(x: Tensor, grid: int = 3, lam: float = 1e-4, backend: Backend = "auto") -> Tensor:
    """Apply SimAM attention within each slice of a feature map.

    Args:
        x: A floating-point tensor of shape (N, C, H, W).
        grid: The feature map is split into `grid` x `grid` slices. 1 is plain SimAM.
        lam: Added to each slice's variance.
        backend: "auto" runs the Triton kernels on a CUDA device where they work, and PyTorch elsewhere. "triton" and
            "torch" force one.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> simam_ws(torch.randn(2, 64, 40, 40)).shape
        torch.Size([2, 64, 40, 40])
    """
    check_settings(grid, lam, backend)
    if x.dim() != 4 or not x.is_floating_point():
        raise ValueError(f"x must be a floating-point (N, C, H, W) tensor, got {x.dtype} {tuple(x.shape)}")
    if is_exporting() or torch.jit.is_tracing() or x.numel() == 0:
        return reference.simam_ws_reference(x, grid, lam)
    if torch.compiler.is_compiling() or not has_storage(x):
        return _forward_op(x, grid, lam, backend)[0]
    # The dispatcher costs more than the kernel on a small map, so eager calls bypass it.
    if x.requires_grad and torch.is_grad_enabled():
        return _SimAMWSFunction.apply(x, grid, lam, backend)
    return _select_implementation(backend, x).forward(x, grid, lam)[0]


def check_settings(grid: int, lam: float, backend: str) -> None:
    """Raise a ValueError for an invalid `grid`, `lam` or `backend`."""
    if not isinstance(grid, int) or grid < 1:
        raise ValueError(f"grid must be an integer >= 1, got {grid!r}")
    if not lam > 0:
        raise ValueError(f"lam must be > 0, got {lam!r}: a constant slice would divide by zero")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, got {backend!r}")


def _select_implementation(backend: str, x: Tensor) -> ModuleType:
    """Return the backend's module. Only real tensors reach this, so tracing never starts the kernels' self-check.

    Both backends store the same statistics, so the forward and backward passes may select different ones.
    """
    if backend == "triton":
        reason = backends.find_unmet_requirement(x.device, x.dtype)
        if reason is not None:
            raise ValueError(f"backend 'triton' cannot run its kernels: {reason}; use 'auto'")
    return _import_launcher() if resolve_backend(cast(Backend, backend), x.device, x.dtype) == "triton" else reference


@cache
def _import_launcher() -> ModuleType:
    from sa_yolo_kernels.simam import launch  # imports Triton, which is optional

    return launch


@torch.library.custom_op("sa_yolo_kernels::simam_ws", mutates_args=())
def _forward_op(x: Tensor, grid: int, lam: float, backend: str) -> tuple[Tensor, Tensor]:
    return _select_implementation(backend, x).forward(x, grid, lam)


@torch.library.custom_op("sa_yolo_kernels::simam_ws_backward", mutates_args=())
def _backward_op(grad: Tensor, x: Tensor, statistics: Tensor, grid: int, backend: str) -> Tensor:
    return _select_implementation(backend, x).backward(grad, x, statistics, grid)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, int, float, str], output: tuple[Tensor, Tensor]) -> None:
    x, *settings = inputs
    _, statistics = output
    ctx.settings = settings
    ctx.save_for_backward(x, statistics)
    ctx.mark_non_differentiable(statistics)


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, None, None, None]:
    x, statistics = ctx.saved_tensors
    grid, lam, backend = ctx.settings
    if torch.is_grad_enabled():  # create_graph=True: the result must itself be differentiable
        (result,) = torch.autograd.grad(reference.simam_ws_reference(x, grid, lam), x, grad, create_graph=True)
    elif has_storage(x) and has_storage(grad):
        result = _select_implementation(backend, x).backward(grad, x, statistics, grid)
    else:
        result = _backward_op(grad, x, statistics, grid, backend)
    return result, None, None, None


_forward_op.register_fake(lambda x, grid, lam, backend: (allocate_output(x), allocate_statistics(x, grid)))
_backward_op.register_fake(lambda grad, x, statistics, grid, backend: allocate_output(x))
_forward_op.register_autograd(_differentiate, setup_context=_save_for_backward)


class _SimAMWSFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: int, lam: float, backend: str) -> Tensor:
        output = _select_implementation(backend, x).forward(x, grid, lam)
        _save_for_backward(ctx, (x, grid, lam, backend), output)
        return output[0]

    backward = staticmethod(_differentiate)
