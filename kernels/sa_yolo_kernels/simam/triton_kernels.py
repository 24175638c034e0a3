"""The fused SimAMWS kernels. docs/architecture.md derives them.

A region of up to STEPS steps is read once and stays in registers. With STREAM it is larger, and is read twice.
The loops over such a region are `while` loops, because Triton 3.6's interpreter cannot count up to a tensor.
"""

import triton
import triton.language as tl
from triton.language import tensor as Int
from triton.language import tensor as Pointer
from triton.language import tensor as Tile

from sa_yolo_kernels.simam.triton_tiles import (
    load_steps,
    locate_region,
    mask_slice,
    mask_step,
    reduce_slice_mean,
    reduce_slice_means,
    store_step,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _compute_gate(centred: Tile, scale: Tile) -> Tile:
    """Compute sigmoid(centred^2 scale + 1/2). The divisor lies between 1 and 2, so it needs no range checks."""
    root = tl.rsqrt(1.0 + tl.exp2(centred * centred * (scale * -LOG2_E) - 0.5 * LOG2_E))
    return root * root


@triton.jit
def _compute_local_terms(x: Tile, grad: Tile, mean: Tile, scale: Tile) -> tl.tuple:
    """Return the centred input, the gradient at constant statistics, and the term that their gradients sum."""
    centred = x - mean
    gate = _compute_gate(centred, scale)
    direct = grad * gate
    gate_term = (direct - direct * gate) * x * centred
    return centred, direct + gate_term * (2.0 * scale), gate_term


@triton.jit
def simam_ws_forward(
    x_ptr: Pointer,  # input, (N, C, H, W)
    out_ptr: Pointer,  # output
    stats_ptr: Pointer,  # (N, ROWS, COLUMNS, 2, C): each slice's mean and 1 / (4 (variance + lam))
    lam: tl.tensor,  # added to each slice's variance
    channels: Int,  # C
    height: Int,  # H
    width: Int,  # W
    x_n: Int,  # stride of x between images
    x_c: Int,  # stride of x between channels
    x_h: Int,  # stride of x between rows
    x_w: Int,  # stride of x between columns
    out_n: Int,  # stride of out between images
    out_c: Int,  # stride of out between channels
    out_h: Int,  # stride of out between rows
    out_w: Int,  # stride of out between columns
    ACCESS: tl.constexpr,  # the plan.Access of x and out
    VECTOR: tl.constexpr,  # elements per memory access
    ROWS: tl.constexpr,  # slices along H
    COLUMNS: tl.constexpr,  # slices along W
    SPAN: tl.constexpr,  # adjacent slices per program
    PIXELS: tl.constexpr,  # lanes per step
    STEPS: tl.constexpr,  # steps held in registers
    CHANNELS: tl.constexpr,  # channels per program
    STREAM: tl.constexpr,  # whether the region exceeds STEPS steps and is read twice
) -> None:
    x_strides = (x_n, x_c, x_h, x_w)
    out_strides = (out_n, out_c, out_h, out_w)
    region, traversal, stats_offset = locate_region(
        channels, height, width, ACCESS, VECTOR, ROWS, COLUMNS, SPAN, PIXELS, CHANNELS
    )
    _, step, size, channel_mask = traversal
    sums = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)

    if STREAM:
        # Welford's update in each lane, and then Chan's rule to merge the lanes.
        counts = tl.zeros((PIXELS, 1), tl.float32)
        lane_mean = tl.zeros((PIXELS, CHANNELS), tl.float32)
        step_count = 0.0
        start = tl.zeros_like(size)
        while start < size:
            tiles = load_steps(x_ptr, x_strides, region, traversal, start, ACCESS, VECTOR, STEPS)
            for index in tl.static_range(STEPS):
                has_pixel = mask_step(traversal, start + index * step, ACCESS, VECTOR)
                delta = tl.where(has_pixel, tiles[index] - lane_mean, 0.0)
                step_count += 1.0
                counts = tl.where(has_pixel, step_count, counts)
                lane_mean += delta * (1.0 / step_count)
                squares += delta * (tiles[index] - lane_mean)
            start += STEPS * step
        sums = counts * lane_mean
    else:
        tiles = load_steps(x_ptr, x_strides, region, traversal, 0, ACCESS, VECTOR, STEPS)
        for index in tl.static_range(STEPS):
            sums += tiles[index]

    mean = tl.zeros((1, CHANNELS), tl.float32)
    scale = tl.zeros((1, CHANNELS), tl.float32)
    for part in tl.static_range(SPAN):
        slice_mean = reduce_slice_mean(sums, region, traversal, part, SPAN)
        tl.store(stats_ptr + stats_offset + 2 * part * channels, slice_mean, channel_mask)
        mean = tl.where(mask_slice(region, traversal, part, SPAN), slice_mean, mean)
    if STREAM:
        squares += counts * (lane_mean - mean) * (lane_mean - mean)
    else:
        for index in tl.static_range(STEPS):
            centred = tl.where(mask_step(traversal, index * step, ACCESS, VECTOR), tiles[index] - mean, 0.0)
            squares += centred * centred
    for part in tl.static_range(SPAN):
        slice_scale = 0.25 / (reduce_slice_mean(squares, region, traversal, part, SPAN) + lam)
        tl.store(stats_ptr + stats_offset + (2 * part + 1) * channels, slice_scale, channel_mask)
        scale = tl.where(mask_slice(region, traversal, part, SPAN), slice_scale, scale)

    if STREAM:
        # In reverse order, because the pixels that were read last are the most likely to be cached.
        while start > 0:
            start -= STEPS * step
            tiles = load_steps(x_ptr, x_strides, region, traversal, start, ACCESS, VECTOR, STEPS)
            for index in tl.static_range(STEPS):
                result = tiles[index] * _compute_gate(tiles[index] - mean, scale)
                store_step(out_ptr, out_strides, region, traversal, start + index * step, result, ACCESS, VECTOR)
    else:
        for index in tl.static_range(STEPS):
            result = tiles[index] * _compute_gate(tiles[index] - mean, scale)
            store_step(out_ptr, out_strides, region, traversal, index * step, result, ACCESS, VECTOR)


@triton.jit
def simam_ws_backward(
    x_ptr: Pointer,  # input, (N, C, H, W)
    out_ptr: Pointer,  # output: the gradient of x
    stats_ptr: Pointer,  # (N, ROWS, COLUMNS, 2, C): each slice's mean and 1 / (4 (variance + lam))
    grad_ptr: Pointer,  # gradient of the forward pass's output
    channels: Int,  # C
    height: Int,  # H
    width: Int,  # W
    x_n: Int,  # stride of x between images
    x_c: Int,  # stride of x between channels
    x_h: Int,  # stride of x between rows
    x_w: Int,  # stride of x between columns
    out_n: Int,  # stride of out between images
    out_c: Int,  # stride of out between channels
    out_h: Int,  # stride of out between rows
    out_w: Int,  # stride of out between columns
    grad_n: Int,  # stride of grad between images
    grad_c: Int,  # stride of grad between channels
    grad_h: Int,  # stride of grad between rows
    grad_w: Int,  # stride of grad between columns
    ACCESS: tl.constexpr,  # the plan.Access of x and out
    VECTOR: tl.constexpr,  # elements per memory access
    ROWS: tl.constexpr,  # slices along H
    COLUMNS: tl.constexpr,  # slices along W
    SPAN: tl.constexpr,  # adjacent slices per program
    PIXELS: tl.constexpr,  # lanes per step
    STEPS: tl.constexpr,  # steps held in registers
    CHANNELS: tl.constexpr,  # channels per program
    STREAM: tl.constexpr,  # whether the region exceeds STEPS steps and is read twice
    GRAD_ACCESS: tl.constexpr,  # the plan.Access of grad
) -> None:
    x_strides = (x_n, x_c, x_h, x_w)
    out_strides = (out_n, out_c, out_h, out_w)
    grad_strides = (grad_n, grad_c, grad_h, grad_w)
    region, traversal, stats_offset = locate_region(
        channels, height, width, ACCESS, VECTOR, ROWS, COLUMNS, SPAN, PIXELS, CHANNELS
    )
    _, step, size, channel_mask = traversal
    mean = tl.zeros((1, CHANNELS), tl.float32)
    scale = tl.zeros((1, CHANNELS), tl.float32)
    for part in tl.static_range(SPAN):
        slice_mask = mask_slice(region, traversal, part, SPAN)
        mean = tl.where(
            slice_mask, tl.load(stats_ptr + stats_offset + 2 * part * channels, channel_mask, other=0.0), mean
        )
        scale = tl.where(
            slice_mask, tl.load(stats_ptr + stats_offset + (2 * part + 1) * channels, channel_mask, other=0.0), scale
        )

    # A lane with no pixel loads a zero gradient, and so adds nothing to either sum.
    gate_sums = tl.zeros((PIXELS, CHANNELS), tl.float32)
    moments = tl.zeros((PIXELS, CHANNELS), tl.float32)
    if STREAM:
        start = tl.zeros_like(size)
        while start < size:
            tiles = load_steps(x_ptr, x_strides, region, traversal, start, ACCESS, VECTOR, STEPS)
            grads = load_steps(grad_ptr, grad_strides, region, traversal, start, GRAD_ACCESS, VECTOR, STEPS)
            for index in tl.static_range(STEPS):
                centred, partial, gate_term = _compute_local_terms(tiles[index], grads[index], mean, scale)
                gate_sums += gate_term
                moments += gate_term * centred
            start += STEPS * step
    else:
        tiles = load_steps(x_ptr, x_strides, region, traversal, 0, ACCESS, VECTOR, STEPS)
        grads = load_steps(grad_ptr, grad_strides, region, traversal, 0, GRAD_ACCESS, VECTOR, STEPS)
        for index in tl.static_range(STEPS):
            centred, partial, gate_term = _compute_local_terms(tiles[index], grads[index], mean, scale)
            gate_sums += gate_term
            moments += gate_term * centred

    shift = 2.0 * scale * reduce_slice_means(gate_sums, region, traversal, SPAN)
    slope = 8.0 * scale * (scale * reduce_slice_means(moments, region, traversal, SPAN))

    if STREAM:
        while start > 0:
            start -= STEPS * step
            tiles = load_steps(x_ptr, x_strides, region, traversal, start, ACCESS, VECTOR, STEPS)
            grads = load_steps(grad_ptr, grad_strides, region, traversal, start, GRAD_ACCESS, VECTOR, STEPS)
            for index in tl.static_range(STEPS):
                centred, partial, gate_term = _compute_local_terms(tiles[index], grads[index], mean, scale)
                result = partial - shift - slope * centred
                store_step(out_ptr, out_strides, region, traversal, start + index * step, result, ACCESS, VECTOR)
    else:
        for index in tl.static_range(STEPS):
            # The compiler reuses the values from above.
            centred, partial, gate_term = _compute_local_terms(tiles[index], grads[index], mean, scale)
            result = partial - shift - slope * centred
            store_step(out_ptr, out_strides, region, traversal, index * step, result, ACCESS, VECTOR)
