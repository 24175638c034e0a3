"""Allocate the outputs of the SimAMWS kernels and launch them."""

from functools import lru_cache

import torch
from torch import Tensor

from sa_yolo_kernels import runtime
from sa_yolo_kernels.compiler import POINTER_TYPES, KernelSpec
from sa_yolo_kernels.layout import allocate_output, allocate_statistics
from sa_yolo_kernels.simam.plan import Access, Shape, SimAMVariant, plan_simam_launch
from sa_yolo_kernels.simam.triton_kernels import simam_ws_backward, simam_ws_forward


def forward(x: Tensor, grid: int, lam: float) -> tuple[Tensor, Tensor]:
    """Return the output and the slice statistics."""
    output = allocate_output(x)
    statistics = allocate_statistics(x, grid)
    aligned = x.data_ptr() % 16 == 0
    launch = _bind_launch(x.shape, x.stride(), None, x.dtype, x.get_device(), grid, aligned)
    launch(x, output, statistics, lam)
    return output, statistics


def backward(grad: Tensor, x: Tensor, statistics: Tensor, grid: int) -> Tensor:
    """Return the gradient of `x`, given the output's gradient and the statistics that `forward` returned."""
    grad_input = allocate_output(x)
    aligned = x.data_ptr() % 16 == 0 and grad.data_ptr() % 16 == 0 and statistics.data_ptr() % 16 == 0
    launch = _bind_launch(x.shape, x.stride(), grad.stride(), x.dtype, x.get_device(), grid, aligned)
    launch(x, grad_input, statistics, grad)
    return grad_input


def build_spec(variant: SimAMVariant, dtype: torch.dtype) -> KernelSpec:
    """Describe one binary. Sizes and strides are run-time arguments, so it serves every size that fits its tile."""
    kernel = simam_ws_forward if variant.grad_access is None else simam_ws_backward
    pointers = [name for name in kernel.arg_names if name.endswith("_ptr")]
    types = dict.fromkeys(kernel.arg_names, "i64")  # the strides keep this type
    types |= dict.fromkeys(("channels", "height", "width"), "i32")
    types |= dict.fromkeys(pointers, POINTER_TYPES[dtype])
    types |= {"stats_ptr": "*fp32", "lam": "fp32"}
    aligned = [] if variant.access == Access.STRIDED else pointers  # the plan has checked the addresses
    return KernelSpec.from_arguments(
        kernel, types, variant.get_constants(), aligned, variant.tile.warps, variant.get_register_limit()
    )


@lru_cache(maxsize=4096)
def _bind_launch(
    shape: Shape,
    strides: Shape,
    grad_strides: Shape | None,
    dtype: torch.dtype,
    device_index: int,
    grid: int,
    aligned: bool,
) -> runtime.Launcher:
    variant, program_count, integers = plan_simam_launch(shape, strides, grad_strides, dtype.itemsize, grid, aligned)
    return runtime.bind_kernel(build_spec(variant, dtype), device_index, program_count, integers)
