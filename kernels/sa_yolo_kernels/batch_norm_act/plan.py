"""Select the kernel variant and the launch size from a table, without timing and without Triton.

The kernels view an (N, C, H, W) tensor as a matrix of N * H * W rows and C channels. A program processes one
partition of the rows for one block of channels.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from sa_yolo_kernels.simam.plan import PLANE_VECTOR, Shape

MAX_ROW_COUNT = 2**31 - 2**26  # row indices are int32, and the last partition's masked lanes exceed the row count
PROGRAMS_PER_MULTIPROCESSOR = 4  # all resident at once, so that a launch is a single wave
# Up to these row counts, a second launch costs more than partitioning the rows saves.
MAX_FUSED_ROWS_CHANNELS_LAST = 1024
MAX_FUSED_ROWS_NCHW = 8192


class Phase(IntEnum):
    """The work of one launch. It is a run-time argument, so one binary serves all phases."""

    REDUCE = 0  # write each partition's partial result
    APPLY = 1  # merge the partial results, then write the output
    FUSED = 2  # reduce and write the output; requires a single partition


class BatchNormTile(NamedTuple):
    rows: int  # per step
    steps: int  # loaded together in one loop iteration
    channels: int
    warps: int
    partials: int  # partial results merged per loop iteration; 0 compiles only Phase.FUSED


NARROW_TILE = BatchNormTile(256, 4, 8, 8, 0)  # small channels-last tensors, whose only parallelism is across channels
WIDE_TILE = BatchNormTile(32, 4, 32, 4, 64)
NCHW_TILE = BatchNormTile(512, 4, 1, 4, 128)


class BatchNormVariant(NamedTuple):
    """The compile-time parameters of a kernel, apart from its direction and dtype."""

    channels_last: bool
    vector: int  # elements per memory access
    tile: BatchNormTile


class BatchNormPlan(NamedTuple):
    variant: BatchNormVariant
    phases: tuple[Phase, ...]  # one launch each
    program_count: int
    partition_count: int
    partition_rows: int


def plan_launch(shape: Shape, channels_last: bool, item_size: int, multiprocessor_count: int) -> BatchNormPlan:
    """Plan the forward or the backward pass of a dense tensor."""
    image_count, channel_count, height, width = shape
    row_count = image_count * height * width
    if channels_last:
        is_fused = row_count <= MAX_FUSED_ROWS_CHANNELS_LAST
        tile = NARROW_TILE if is_fused else WIDE_TILE
        vector = 16 // item_size if channel_count * item_size % 16 == 0 else 1
    else:
        is_fused = row_count <= MAX_FUSED_ROWS_NCHW
        tile = NCHW_TILE
        vector = PLANE_VECTOR if height * width % PLANE_VECTOR == 0 else 1

    block_count = math.ceil(channel_count / tile.channels)
    # Every program of Phase.APPLY reads all partial results of its channels. The square root bounds that cost.
    max_partitions = min(PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count // block_count, math.isqrt(row_count))
    max_partitions = 1 if is_fused else max(max_partitions, 1)
    iteration_rows = tile.rows * tile.steps
    partition_rows = math.ceil(row_count / (max_partitions * iteration_rows)) * iteration_rows
    partition_count = math.ceil(row_count / partition_rows)
    phases = (Phase.FUSED,) if partition_count == 1 else (Phase.REDUCE, Phase.APPLY)
    variant = BatchNormVariant(channels_last, vector, tile)
    return BatchNormPlan(variant, phases, partition_count * block_count, partition_count, partition_rows)


def find_outer_stride(shape: Shape, strides: Shape, variant: BatchNormVariant) -> int | None:
    """Return the stride between pixels (channels-last) or images (NCHW), or None if `variant` cannot read `strides`.

    The kernels read dense tensors and their channel slices. Strides of dimensions of size 1 are ignored.
    """
    image_count, _, height, width = shape
    if variant.channels_last:
        stride = strides[3] if width > 1 else strides[2] if height > 1 else strides[0]
        expected = (height * width * stride, 1, width * stride, stride)
    else:
        stride = strides[0] if image_count > 1 else 0
        expected = (stride, height * width, width, 1)
    matches = all(size == 1 or left == right for size, left, right in zip(shape, strides, expected, strict=True))
    return stride if matches and stride % variant.vector == 0 else None
