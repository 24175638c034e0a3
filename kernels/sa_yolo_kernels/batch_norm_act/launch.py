"""Allocate the outputs of the batch norm kernels and launch them."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sa_yolo_kernels import runtime
from sa_yolo_kernels.batch_norm_act.plan import BatchNormVariant, find_outer_stride, plan_launch
from sa_yolo_kernels.batch_norm_act.triton_kernels import batch_norm_silu_backward, batch_norm_silu_forward
from sa_yolo_kernels.compiler import POINTER_TYPES, KernelSpec
from sa_yolo_kernels.layout import allocate_output, is_channels_last
from sa_yolo_kernels.simam.plan import Shape


class _LaunchSequence(NamedTuple):
    launchers: tuple[runtime.Launcher, ...]
    partials_shape: Shape


def run_forward(x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the output and the (2, C) batch statistics, and update `norm`'s buffers. `x` is dense and aligned."""
    sequence = _bind_launches(x.shape, is_channels_last(x), None, x.dtype, x.get_device())
    assert sequence is not None
    output = allocate_output(x)
    statistics = weight.new_empty((2, x.shape[1]))
    partials = weight.new_empty(sequence.partials_shape) if len(sequence.launchers) > 1 else statistics
    state = (norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum, norm.eps)
    for launch in sequence.launchers:
        launch(x, output, partials, statistics, weight, bias, *state)
    return output, statistics


def run_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of `x`, `weight` and `bias`. `grad` is copied only if the kernel cannot read it."""
    sequence = _bind_launches(x.shape, is_channels_last(x), grad.stride(), x.dtype, x.get_device())
    if sequence is None or grad.data_ptr() % 16:
        grad = allocate_output(x).copy_(grad)
        sequence = _bind_launches(x.shape, is_channels_last(x), grad.stride(), x.dtype, x.get_device())
        assert sequence is not None
    grad_x, grad_weight, grad_bias = allocate_output(x), torch.empty_like(weight), torch.empty_like(bias)
    partials = weight.new_empty(sequence.partials_shape) if len(sequence.launchers) > 1 else statistics
    for launch in sequence.launchers:
        launch(x, grad_x, partials, statistics, weight, bias, grad, grad_weight, grad_bias)
    return grad_x, grad_weight, grad_bias


def build_spec(variant: BatchNormVariant, dtype: torch.dtype, is_backward: bool) -> KernelSpec:
    """Describe one binary. Sizes are run-time arguments, so it serves every layer that selects `variant`."""
    kernel = batch_norm_silu_backward if is_backward else batch_norm_silu_forward
    tile = variant.tile
    constants = {
        "CHANNELS_LAST": variant.channels_last,
        "VECTOR": variant.vector,
        "ROWS": tile.rows,
        "STEPS": tile.steps,
        "CHANNELS": tile.channels,
        "PARTIALS": tile.partials,
    }
    activations = ("x_ptr", "out_ptr", "grad_ptr")
    types = {name: "*fp32" if name.endswith("_ptr") else "i32" for name in kernel.arg_names}
    types |= dict.fromkeys(activations, POINTER_TYPES[dtype])
    types |= {"batch_count_ptr": "*i64", "momentum": "fp32", "eps": "fp32", "x_stride": "i64", "grad_stride": "i64"}
    # Parameters and buffers may be views of a flat tensor, so their alignment is not assumed.
    aligned = (*activations, "partials_ptr", "stats_ptr")
    # 128 registers keep PROGRAMS_PER_MULTIPROCESSOR programs resident. The other variants would spill at that limit.
    elements_per_thread = tile.rows * tile.channels // (32 * tile.warps)
    register_limit = 128 if tile.partials and elements_per_thread <= variant.vector else 255
    return KernelSpec.from_arguments(kernel, types, constants, aligned, tile.warps, register_limit)


@lru_cache(maxsize=4096)
def _bind_launches(
    shape: Shape, channels_last: bool, grad_strides: Shape | None, dtype: torch.dtype, device_index: int
) -> _LaunchSequence | None:
    """Bind the forward pass or, given `grad_strides`, the backward pass. None if those strides are unsupported."""
    plan = plan_launch(shape, channels_last, dtype.itemsize, runtime.get_multiprocessor_count(device_index))
    image_count, channel_count, height, width = shape
    strides = [channel_count if channels_last else math.prod(shape[1:])]
    if grad_strides is not None:
        grad_stride = find_outer_stride(shape, grad_strides, plan.variant)
        if grad_stride is None:
            return None
        strides.append(grad_stride)
    spec = build_spec(plan.variant, dtype, is_backward=grad_strides is not None)
    sizes = (channel_count, height * width, image_count * height * width, plan.partition_count, plan.partition_rows)
    launchers = tuple(
        runtime.bind_kernel(spec, device_index, plan.program_count, (int(phase), *sizes, *strides))
        for phase in plan.phases
    )
    return _LaunchSequence(launchers, (plan.partition_count, 2, channel_count))
