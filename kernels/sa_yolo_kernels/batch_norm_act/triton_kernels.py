"""The fused batch norm and SiLU kernels. docs/architecture.md derives them.

The loops are `while` loops, because Triton 3.6's interpreter does not accept a tensor as the bound of `range`.
"""

import triton
import triton.language as tl
from triton.language import tensor as Float
from triton.language import tensor as Int
from triton.language import tensor as Pointer
from triton.language import tensor as Tile

from sa_yolo_kernels.batch_norm_act.plan import Phase
from sa_yolo_kernels.batch_norm_act.triton_tiles import load_pair, load_steps, locate_partition, store_pair, store_step
from sa_yolo_kernels.simam.triton_kernels import LOG2_E
from sa_yolo_kernels.simam.triton_tiles import mark_aligned

REDUCE = tl.constexpr(Phase.REDUCE.value)
APPLY = tl.constexpr(Phase.APPLY.value)
FUSED = tl.constexpr(Phase.FUSED.value)


@triton.jit
def _compute_sigmoid(z: Tile) -> Tile:
    """Two special-function instructions and no division. If exp2 overflows, rsqrt returns 0."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -LOG2_E))
    return root * root


@triton.jit
def _backpropagate_silu(x: Tile, grad: Tile, mean: Tile, scale: Tile, bias: Tile) -> tl.tuple:
    """Return x - mean, and the gradient with respect to SiLU's input."""
    centered = x.to(tl.float32) - mean
    z = centered * scale + bias
    sigmoid = _compute_sigmoid(z)
    return centered, grad.to(tl.float32) * sigmoid * (1.0 + (z - z * sigmoid))


@triton.jit
def _merge_lanes(counts: Tile, means: Tile, squares: Tile, total_count: Int) -> tl.tuple:
    """Chan's formula: merge the lanes' means and sums of squared deviations into one pair per channel."""
    counts = counts.to(tl.float32)
    mean = tl.sum(counts * means, 0, keep_dims=True) / total_count.to(tl.float32)
    return mean, tl.sum(squares + counts * (means - mean) * (means - mean), 0, keep_dims=True)


@triton.jit
def batch_norm_silu_forward(
    x_ptr: Pointer,  # input, dense
    out_ptr: Pointer,  # output, with the strides of x
    partials_ptr: Pointer,  # (partition_count, 2, C) workspace: mean, sum of squared deviations
    stats_ptr: Pointer,  # (2, C) output: mean, 1 / sqrt(variance + eps)
    weight_ptr: Pointer,  # (C,)
    bias_ptr: Pointer,  # (C,)
    running_mean_ptr: Pointer,  # (C,), updated in place
    running_var_ptr: Pointer,  # (C,), updated in place with the unbiased variance
    batch_count_ptr: Pointer,  # num_batches_tracked, incremented in place
    momentum: Float,  # weight of this batch in the running statistics
    eps: Float,  # added to the variance
    phase: Int,  # a plan.Phase
    channel_count: Int,  # C
    pixel_count: Int,  # H * W
    row_count: Int,  # N * H * W
    partition_count: Int,  # programs per block of channels
    partition_rows: Int,  # rows per partition, a multiple of ROWS * STEPS
    x_stride: Int,  # elements between pixels (channels-last) or images (NCHW)
    CHANNELS_LAST: tl.constexpr,  # the memory format; otherwise NCHW
    VECTOR: tl.constexpr,  # elements per memory access
    ROWS: tl.constexpr,  # rows per step
    STEPS: tl.constexpr,  # steps per loop iteration
    CHANNELS: tl.constexpr,  # channels per program
    PARTIALS: tl.constexpr,  # partial results per loop iteration; 0 implies Phase.FUSED
) -> None:
    partition, first_row, region = locate_partition(
        channel_count, pixel_count, row_count, partition_rows, CHANNELS_LAST, VECTOR, ROWS, CHANNELS
    )
    lane, end_row, channel, channel_mask, _ = region
    if CHANNELS_LAST:
        channel_count = mark_aligned(channel_count, VECTOR)
    if PARTIALS == 0:
        phase = tl.full((), FUSED, tl.int32)
    # Loaded first, so that their latency overlaps the reduction.
    weight = tl.load(weight_ptr + channel, channel_mask, other=0.0)
    bias = tl.load(bias_ptr + channel, channel_mask, other=0.0)

    mean = tl.zeros((1, CHANNELS), tl.float32)
    squares = tl.zeros((1, CHANNELS), tl.float32)
    if phase != APPLY:
        # Welford's update in each lane. A lane is masked only after its last row.
        lane_means = tl.zeros((ROWS, CHANNELS), tl.float32)
        lane_squares = tl.zeros((ROWS, CHANNELS), tl.float32)
        step_count = 0.0
        start = first_row
        while start < end_row:
            tiles = load_steps(x_ptr, x_stride, region, start, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            for index in tl.static_range(STEPS):
                x = tiles[index].to(tl.float32)
                row_mask = start + index * ROWS + lane < end_row
                step_count += 1.0
                delta = tl.where(row_mask, x - lane_means, 0.0)
                lane_means += delta * (1.0 / step_count)
                lane_squares += delta * (x - lane_means)
            start += STEPS * ROWS
        # Counts are not carried through the loops, where the compiler would convert their layout in shared memory.
        lane_counts = tl.cdiv(end_row - first_row - lane, ROWS)
        mean, squares = _merge_lanes(lane_counts, lane_means, lane_squares, end_row - first_row)
    elif PARTIALS > 0:
        # The same update, weighted by each partition's row count. Only the last partition can be short.
        partial_lane = tl.arange(0, PARTIALS)[:, None]
        merged_means = tl.zeros((PARTIALS, CHANNELS), tl.float32)
        merged_squares = tl.zeros((PARTIALS, CHANNELS), tl.float32)
        first_partial = tl.zeros_like(partition_count)
        while first_partial < partition_count:
            partial = first_partial + partial_lane
            partial_mask = partial < partition_count
            means, sums = load_pair(partials_ptr, partial, channel_count, channel, partial_mask & channel_mask)
            remaining_rows = row_count - tl.minimum(partial, partition_count) * partition_rows
            counts = tl.where(partial_mask, tl.minimum(remaining_rows, partition_rows), 0).to(tl.float32)
            previous_count = (first_partial // PARTIALS * partition_rows).to(tl.float32)
            fraction = counts / tl.maximum(previous_count + counts, 1.0)
            difference = means - merged_means
            merged_means += difference * fraction
            merged_squares += sums + difference * (difference * (previous_count * fraction))
            first_partial += PARTIALS
        merged_counts = tl.cdiv(partition_count - partial_lane, PARTIALS) * partition_rows
        missing_rows = partition_count * partition_rows - row_count
        merged_counts -= tl.where(partial_lane == (partition_count - 1) % PARTIALS, missing_rows, 0)
        mean, squares = _merge_lanes(merged_counts, merged_means, merged_squares, row_count)

    if phase == REDUCE:
        store_pair(partials_ptr, partition, channel_count, channel, (mean, squares), channel_mask)
    else:
        inverse_std = tl.rsqrt(squares / row_count.to(tl.float32) + eps)
        scale = weight * inverse_std
        # In reverse order, because the rows that the reduction read last are the most likely to be cached.
        cursor = first_row + tl.cdiv(end_row - first_row, STEPS * ROWS) * (STEPS * ROWS)
        while cursor > first_row:
            cursor -= STEPS * ROWS
            inputs = load_steps(x_ptr, x_stride, region, cursor, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            for index in tl.static_range(STEPS):
                z = (inputs[index].to(tl.float32) - mean) * scale + bias
                output = z * _compute_sigmoid(z)
                store_step(out_ptr, x_stride, region, cursor + index * ROWS, output, CHANNELS_LAST, VECTOR)

        if partition == partition_count - 1:  # the shortest partition
            running_mean = tl.load(running_mean_ptr + channel, channel_mask, other=0.0)
            running_var = tl.load(running_var_ptr + channel, channel_mask, other=0.0)
            batch_count = tl.load(batch_count_ptr, tl.program_id(0) == tl.num_programs(0) - 1, other=0)
            variance = squares / (row_count - 1).to(tl.float32)
            store_pair(stats_ptr, 0, channel_count, channel, (mean, inverse_std), channel_mask)
            tl.store(running_mean_ptr + channel, (1.0 - momentum) * running_mean + momentum * mean, channel_mask)
            tl.store(running_var_ptr + channel, (1.0 - momentum) * running_var + momentum * variance, channel_mask)
            tl.store(batch_count_ptr, batch_count + 1, tl.program_id(0) == tl.num_programs(0) - 1)


@triton.jit
def batch_norm_silu_backward(
    x_ptr: Pointer,  # input of the forward pass, dense
    out_ptr: Pointer,  # output: the gradient of x, with the strides of x
    partials_ptr: Pointer,  # (partition_count, 2, C) workspace: sum of grad_z, sum of grad_z * (x - mean)
    stats_ptr: Pointer,  # (2, C), written by the forward pass
    weight_ptr: Pointer,  # (C,)
    bias_ptr: Pointer,  # (C,)
    grad_ptr: Pointer,  # gradient of the forward pass's output
    grad_weight_ptr: Pointer,  # (C,) output
    grad_bias_ptr: Pointer,  # (C,) output
    phase: Int,  # a plan.Phase
    channel_count: Int,  # C
    pixel_count: Int,  # H * W
    row_count: Int,  # N * H * W
    partition_count: Int,  # programs per block of channels
    partition_rows: Int,  # rows per partition, a multiple of ROWS * STEPS
    x_stride: Int,  # elements between pixels (channels-last) or images (NCHW)
    grad_stride: Int,  # the same for grad, which may be a channel slice
    CHANNELS_LAST: tl.constexpr,  # the memory format; otherwise NCHW
    VECTOR: tl.constexpr,  # elements per memory access
    ROWS: tl.constexpr,  # rows per step
    STEPS: tl.constexpr,  # steps per loop iteration
    CHANNELS: tl.constexpr,  # channels per program
    PARTIALS: tl.constexpr,  # partial results per loop iteration; 0 implies Phase.FUSED
) -> None:
    partition, first_row, region = locate_partition(
        channel_count, pixel_count, row_count, partition_rows, CHANNELS_LAST, VECTOR, ROWS, CHANNELS
    )
    _lane, end_row, channel, channel_mask, _ = region
    if CHANNELS_LAST:
        channel_count = mark_aligned(channel_count, VECTOR)
    if PARTIALS == 0:
        phase = tl.full((), FUSED, tl.int32)
    mean, inverse_std = load_pair(stats_ptr, 0, channel_count, channel, channel_mask)
    scale = tl.load(weight_ptr + channel, channel_mask, other=0.0) * inverse_std
    bias = tl.load(bias_ptr + channel, channel_mask, other=0.0)

    grad_sum = tl.zeros((1, CHANNELS), tl.float32)
    product_sum = tl.zeros((1, CHANNELS), tl.float32)
    if phase != APPLY:
        # A masked lane loads a zero gradient, so it adds nothing to either sum.
        lane_grads = tl.zeros((ROWS, CHANNELS), tl.float32)
        lane_products = tl.zeros((ROWS, CHANNELS), tl.float32)
        start = first_row
        while start < end_row:
            tiles = load_steps(x_ptr, x_stride, region, start, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            grads = load_steps(grad_ptr, grad_stride, region, start, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            for index in tl.static_range(STEPS):
                centered, grad_z = _backpropagate_silu(tiles[index], grads[index], mean, scale, bias)
                lane_grads += grad_z
                lane_products += grad_z * centered
            start += STEPS * ROWS
        grad_sum = tl.sum(lane_grads, 0, keep_dims=True)
        product_sum = tl.sum(lane_products, 0, keep_dims=True)
    elif PARTIALS > 0:
        merged_grads = tl.zeros((PARTIALS, CHANNELS), tl.float32)
        merged_products = tl.zeros((PARTIALS, CHANNELS), tl.float32)
        first_partial = tl.zeros_like(partition_count)
        while first_partial < partition_count:
            partial = first_partial + tl.arange(0, PARTIALS)[:, None]
            pair = load_pair(partials_ptr, partial, channel_count, channel, (partial < partition_count) & channel_mask)
            merged_grads += pair[0]
            merged_products += pair[1]
            first_partial += PARTIALS
        grad_sum = tl.sum(merged_grads, 0, keep_dims=True)
        product_sum = tl.sum(merged_products, 0, keep_dims=True)

    if phase == REDUCE:
        store_pair(partials_ptr, partition, channel_count, channel, (grad_sum, product_sum), channel_mask)
    else:
        grad_weight = product_sum * inverse_std
        if partition == partition_count - 1:
            tl.store(grad_weight_ptr + channel, grad_weight, channel_mask)
            tl.store(grad_bias_ptr + channel, grad_sum, channel_mask)
        inverse_count = 1.0 / row_count.to(tl.float32)
        shift = grad_sum * inverse_count
        slope = grad_weight * inverse_count * inverse_std
        cursor = first_row + tl.cdiv(end_row - first_row, STEPS * ROWS) * (STEPS * ROWS)
        while cursor > first_row:
            cursor -= STEPS * ROWS
            tiles = load_steps(x_ptr, x_stride, region, cursor, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            grads = load_steps(grad_ptr, grad_stride, region, cursor, CHANNELS_LAST, VECTOR, ROWS, STEPS)
            for index in tl.static_range(STEPS):
                centered, grad_z = _backpropagate_silu(tiles[index], grads[index], mean, scale, bias)
                grad_x = (grad_z - shift - slope * centered) * scale
                store_step(out_ptr, x_stride, region, cursor + index * ROWS, grad_x, CHANNELS_LAST, VECTOR)
