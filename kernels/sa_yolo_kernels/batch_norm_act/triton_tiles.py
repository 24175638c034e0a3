"""Addressing and memory access of the batch norm kernels. `plan.py` defines rows, partitions and tiles."""

import triton
import triton.language as tl
from triton.language import tensor as Int
from triton.language import tensor as Pointer
from triton.language import tensor as Tile

from sa_yolo_kernels.simam.triton_tiles import mark_aligned


@triton.jit
def locate_partition(
    channel_count: Int, pixel_count: Int, row_count: Int, partition_rows: Int, CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return this program's partition index and first row, and the region that the other helpers take."""
    block_count = tl.cdiv(channel_count, CHANNELS)
    partition = tl.program_id(0) // block_count
    channel = tl.program_id(0) % block_count * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first_row = partition * partition_rows
    end_row = first_row + tl.minimum(partition_rows, row_count - first_row)
    if CHANNELS_LAST:
        channel_count = mark_aligned(channel_count, VECTOR)
    else:
        pixel_count = mark_aligned(pixel_count, VECTOR)
        end_row = mark_aligned(end_row, VECTOR)
    lane = tl.arange(0, ROWS)[:, None]
    return partition, first_row, (lane, end_row, channel, channel < channel_count, pixel_count)


@triton.jit
def _compute_address(
    base: Pointer, stride: Int, region: tl.tuple, start: Int, CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """Return the addresses and the mask of the step that begins at row `start`. Offsets are int64."""
    lane, end_row, channel, channel_mask, pixel_count = region
    stride = mark_aligned(stride, VECTOR)
    if CHANNELS_LAST:
        row = start + lane
        offset = row.to(tl.int64) * stride + channel
    else:
        row = mark_aligned(start, VECTOR) + lane
        image = (row.to(tl.uint32) // pixel_count.to(tl.uint32)).to(tl.int64)
        offset = image * (stride - pixel_count) + channel.to(tl.int64) * pixel_count + row
    return base + offset, (row < end_row) & channel_mask


@triton.jit
def load_steps(
    base: Pointer, stride: Int, region: tl.tuple, start: Int, CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr,
    ROWS: tl.constexpr, STEPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load STEPS tiles from row `start`, all issued before any is used. Masked lanes are zero."""
    tiles = ()
    for index in tl.static_range(STEPS):
        address, mask = _compute_address(base, stride, region, start + index * ROWS, CHANNELS_LAST, VECTOR)
        tiles = tiles + (tl.load(address, mask, other=0.0),)  # type: ignore[assignment]  # noqa: RUF005
    return tiles


@triton.jit
def store_step(
    base: Pointer, stride: Int, region: tl.tuple, start: Int, tile: Tile, CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    address, mask = _compute_address(base, stride, region, start, CHANNELS_LAST, VECTOR)
    tl.store(address, tile, mask)


@triton.jit
def load_pair(base: Pointer, index: Int, channel_count: Int, channel: Tile, mask: Tile) -> tl.tuple:
    """Load entry `index` of a (count, 2, channel_count) buffer. Masked lanes are zero."""
    address = base + (index * 2 * channel_count + channel)
    return tl.load(address, mask, other=0.0), tl.load(address + channel_count, mask, other=0.0)


@triton.jit
def store_pair(base: Pointer, index: Int, channel_count: Int, channel: Tile, pair: tl.tuple, mask: Tile) -> None:
    """Store entry `index` of a (count, 2, channel_count) buffer."""
    address = base + (index * 2 * channel_count + channel)
    tl.store(address, pair[0], mask)
    tl.store(address + channel_count, pair[1], mask)
