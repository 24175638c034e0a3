"""Addressing, loads, stores and reductions for one program of the SimAMWS kernels. `plan.py` sets the constants.

A program processes one region of one image for a block of channels. The region is SPAN adjacent slices. It is traversed
in steps, each a tile of PIXELS lanes x CHANNELS, and a lane stays in one slice from step to step. Sums therefore
accumulate within each thread, and are reduced across threads only once.
"""

import triton
import triton.language as tl
from triton.language import tensor as Int
from triton.language import tensor as Pointer
from triton.language import tensor as Tile

from sa_yolo_kernels.simam.plan import Access

PLANES = tl.constexpr(Access.PLANES.value)
INTERLEAVED = tl.constexpr(Access.INTERLEAVED.value)
STRIDED = tl.constexpr(Access.STRIDED.value)


@triton.jit
def mark_aligned(value: Int, VECTOR: tl.constexpr) -> Int:
    """Return `value` unchanged, in a form that proves to the compiler that vectorized accesses are safe."""
    return (value >> (VECTOR // 2 - VECTOR // 8)) * VECTOR  # the shift is log2 of 1, 2, 4 or 8


@triton.jit
def _find_slice_start(index: Int, size: Int, PARTS: tl.constexpr) -> Int:
    return (index.to(tl.int64) * size // PARTS).to(tl.int32)


@triton.jit
def locate_region(
    channels: Int, height: Int, width: Int, ACCESS: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return this program's region, its traversal, and its first slice's offset in the statistics."""
    blocks = tl.cdiv(channels, CHANNELS)
    first_slice = tl.program_id(0) // blocks * SPAN
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    image = first_slice // COLUMNS // ROWS
    row = first_slice // COLUMNS % ROWS
    column = first_slice % COLUMNS
    top = _find_slice_start(row, height, ROWS)
    left = _find_slice_start(column, width, COLUMNS)
    region_height = _find_slice_start(row + 1, height, ROWS) - top
    region_width = _find_slice_start(column + SPAN, width, COLUMNS) - left
    if ACCESS == STRIDED:
        region_height = region_height.to(tl.int64)
    if ACCESS == INTERLEAVED:
        channels = mark_aligned(channels, VECTOR)

    step = tl.full((), PIXELS, tl.int32)
    if SPAN > 1:  # whole rows
        step = PIXELS // region_width * region_width
    region = (image, channel, top, left, region_height, region_width)
    lane = tl.arange(0, PIXELS)[:, None]
    size = region_height * region_width
    channel_mask = channel < channels
    traversal = (lane, step, size, channel_mask)
    return region, traversal, first_slice.to(tl.int64) * 2 * channels + channel


@triton.jit
def mask_step(traversal: tl.tuple, start: Int, ACCESS: tl.constexpr, VECTOR: tl.constexpr) -> Tile:
    """Return the mask of the lanes that hold a pixel in the step that begins at pixel `start`."""
    lane, step, size, _ = traversal
    count = tl.minimum(step, size - start)
    if ACCESS == PLANES:
        count = mark_aligned(count, VECTOR)
    return lane < count


@triton.jit
def _compute_address(
    base: Pointer, strides: tl.tuple, region: tl.tuple, start: Int, lane: Tile, ACCESS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Tile:  # fmt: skip
    image, channel, top, left, _, width = region
    image_stride, channel_stride, row_stride, column_stride = strides
    origin = image.to(tl.int64) * image_stride
    pixel = start + lane
    # Within one image 32 bits are enough, except where the plan chose STRIDED.
    if ACCESS == PLANES:
        plane = channel * mark_aligned(channel_stride.to(tl.int32), VECTOR)
        address = base + mark_aligned(origin + top * width, VECTOR) + (plane + lane) + mark_aligned(start, VECTOR)
    elif ACCESS == INTERLEAVED:
        next_pixel = mark_aligned(column_stride.to(tl.int32), VECTOR)
        row_gap = mark_aligned((row_stride - width * column_stride).to(tl.int32), VECTOR)
        row = (pixel.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
        corner = base + mark_aligned(origin + top * row_stride + left * column_stride, VECTOR)
        address = corner + (pixel * next_pixel + row * row_gap + channel)
    else:
        row = (top + pixel // width).to(tl.int64)
        column = (left + pixel % width).to(tl.int64)
        address = base + origin + channel.to(tl.int64) * channel_stride + row * row_stride + column * column_stride
    return address


@triton.jit
def load_steps(
    base: Pointer, strides: tl.tuple, region: tl.tuple, traversal: tl.tuple, start: Int, ACCESS: tl.constexpr,
    VECTOR: tl.constexpr, STEPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load STEPS tiles as float32, issuing all loads before any use. Masked lanes get zero."""
    lane, step, _, channel_mask = traversal
    tiles = ()
    for index in tl.static_range(STEPS):
        first = start + index * step
        address = _compute_address(base, strides, region, first, lane, ACCESS, VECTOR)
        tile = tl.load(address, mask_step(traversal, first, ACCESS, VECTOR) & channel_mask, other=0.0)
        tiles = tiles + (tile.to(tl.float32),)  # type: ignore[assignment]
    return tiles


@triton.jit
def store_step(
    base: Pointer, strides: tl.tuple, region: tl.tuple, traversal: tl.tuple, start: Int, tile: Tile,
    ACCESS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    lane, _, _, channel_mask = traversal
    address = _compute_address(base, strides, region, start, lane, ACCESS, VECTOR)
    tl.store(address, tile, mask_step(traversal, start, ACCESS, VECTOR) & channel_mask)


@triton.jit
def mask_slice(region: tl.tuple, traversal: tl.tuple, index: tl.constexpr, SPAN: tl.constexpr) -> Tile:
    """Return the mask of the lanes in the region's slice `index`."""
    if SPAN == 1:
        slice_mask = tl.full((1, 1), 1, tl.int1)
    else:
        lane = traversal[0]
        width = region[5]
        column = (lane.to(tl.uint32) % width.to(tl.uint32)).to(tl.int32)
        slice_mask = (column >= index * width // SPAN) & (column < (index + 1) * width // SPAN)
    return slice_mask


@triton.jit
def reduce_slice_mean(
    sums: Tile, region: tl.tuple, traversal: tl.tuple, index: tl.constexpr, SPAN: tl.constexpr
) -> Tile:
    """Reduce the lanes' sums to the mean of slice `index`, for each channel."""
    height = region[4]
    width = region[5]
    count = height * ((index + 1) * width // SPAN - index * width // SPAN)
    total = tl.sum(tl.where(mask_slice(region, traversal, index, SPAN), sums, 0.0), 0, keep_dims=True)
    return total * (1.0 / count.to(tl.float32))


@triton.jit
def reduce_slice_means(sums: Tile, region: tl.tuple, traversal: tl.tuple, SPAN: tl.constexpr) -> Tile:
    """Return, for each lane, the mean of its slice."""
    means = reduce_slice_mean(sums, region, traversal, 0, SPAN)
    for index in tl.static_range(1, SPAN):
        means = tl.where(
            mask_slice(region, traversal, index, SPAN), reduce_slice_mean(sums, region, traversal, index, SPAN), means
        )
    return means
