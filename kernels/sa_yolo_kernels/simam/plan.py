"""Select the kernel variant and the launch size from a table, without timing and without Triton."""

import math
from enum import IntEnum
from typing import NamedTuple

Shape = tuple[int, ...]

MAX_SPAN = 4  # each slice of a band costs a masked reduction over the whole tile
PLANE_VECTOR = 4  # rows of 52, 80, 40 and 20 pixels all divide by it


class Access(IntEnum):
    PLANES = 0  # NCHW: a program reads a whole band, which is one run of memory per channel
    INTERLEAVED = 1  # channels-last: a program reads one slice, in runs of channels
    STRIDED = 2  # any strides and sizes, with 64-bit offsets


class SimAMTile(NamedTuple):
    pixels: int  # lanes in a step
    steps: int  # held in registers at once
    channels: int
    warps: int
    stream: bool = False

    def can_hold(self, height: int, width: int, span: int) -> bool:
        """Return whether a region fits in registers. With `span` > 1, a step covers only complete rows."""
        step = self.pixels // width * width if span > 1 else self.pixels
        return step * self.steps >= height * width


# In ascending size. The last streams, and so supports any size. A thread gets about eight elements in each step, and
# the numbers of steps are those that the slices of 416 and 640 px images fill best.
TILES = {
    Access.PLANES: (
        SimAMTile(16, 5, 16, 1),
        SimAMTile(32, 7, 4, 1),
        SimAMTile(64, 5, 4, 1),
        SimAMTile(128, 5, 2, 1),
        SimAMTile(256, 5, 2, 2),
        SimAMTile(512, 5, 2, 4),
        SimAMTile(1024, 7, 1, 8),
        SimAMTile(1024, 4, 1, 8, stream=True),
    ),
    Access.INTERLEAVED: (
        SimAMTile(4, 7, 64, 1),
        SimAMTile(8, 7, 32, 1),
        SimAMTile(16, 6, 32, 2),
        SimAMTile(32, 7, 16, 2),
        SimAMTile(64, 6, 16, 4),
        SimAMTile(128, 6, 16, 8),
        SimAMTile(128, 8, 16, 8),
        SimAMTile(128, 4, 16, 8, stream=True),
    ),
    Access.STRIDED: (SimAMTile(64, 2, 8, 4, stream=True),),
}


class SimAMVariant(NamedTuple):
    """The compile-time parameters of a kernel, apart from its dtype."""

    access: Access
    vector: int  # elements in one load
    rows: int  # of slices
    columns: int
    span: int  # slices side by side in a program's region
    tile: SimAMTile
    grad_access: Access | None  # None for the forward kernel

    def get_constants(self) -> dict[str, int]:
        """Return the constexpr arguments, in the kernels' order."""
        constants = {
            "ACCESS": int(self.access),
            "VECTOR": self.vector,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "SPAN": self.span,
            "PIXELS": self.tile.pixels,
            "STEPS": self.tile.steps,
            "CHANNELS": self.tile.channels,
            "STREAM": self.tile.stream,
        }
        if self.grad_access is not None:
            constants["GRAD_ACCESS"] = int(self.grad_access)
        return constants

    def get_register_limit(self) -> int:
        """Return the register limit. Without one, the assembler spills to reach the next occupancy level."""
        is_forward = self.grad_access is None
        if self.tile.stream:
            return 128 if is_forward else 168
        if is_forward and self.tile.steps < 8 and self.vector > 1:
            return 168
        return 255

    def list_family(self) -> list["SimAMVariant"]:
        """Return the variants that the same layer could need at other image sizes."""
        vectors = (1, PLANE_VECTOR) if self.access == Access.PLANES else (self.vector,)
        return [self._replace(vector=vector, tile=tile) for vector in vectors for tile in TILES[self.access]]


class SimAMPlan(NamedTuple):
    variant: SimAMVariant
    programs: int
    integers: tuple[int, ...]  # the kernel's size and stride arguments


def plan_simam_launch(
    shape: Shape, strides: Shape, grad_strides: Shape | None, item_size: int, grid: int, aligned: bool
) -> SimAMPlan:
    """Plan the forward pass or, with `grad_strides`, the backward. `aligned`: all addresses are multiples of 16."""
    image_count, channels, height, width = shape
    rows = min(height, grid)
    columns = min(width, grid)
    if strides[1] == 1 and channels > 1:
        out_strides = (height * width * channels, 1, width * channels, channels)
        access = Access.INTERLEAVED
        vector = 16 // item_size
        span = 1
        fits = channels % vector == 0
    else:
        out_strides = (channels * height * width, height * width, width, 1)
        access = Access.PLANES
        span = columns
        contiguous_pixels = height * width if grid == 1 else width
        vector = PLANE_VECTOR if contiguous_pixels % PLANE_VECTOR == 0 else 1
        fits = span == 1 or (span <= MAX_SPAN and width <= TILES[access][-1].pixels)
    has_valid_strides = _supports_access(access, vector, shape, strides) and _supports_access(
        access, vector, shape, out_strides
    )
    if not (fits and aligned and has_valid_strides):
        access = Access.STRIDED
        vector = 1
        span = 1

    grad_access = None
    if grad_strides is not None:
        grad_access = access if _supports_access(access, vector, shape, grad_strides) else Access.STRIDED
    region_height = math.ceil(height / rows)
    region_width = width if span == columns else math.ceil(width / columns)
    tile = next(tile for tile in TILES[access] if tile.stream or tile.can_hold(region_height, region_width, span))
    programs = image_count * rows * (columns // span) * math.ceil(channels / tile.channels)
    integers = (channels, height, width, *strides, *out_strides, *(grad_strides or ()))
    return SimAMPlan(SimAMVariant(access, vector, rows, columns, span, tile, grad_access), programs, integers)


def _supports_access(access: Access, vector: int, shape: Shape, strides: Shape) -> bool:
    """Return whether `strides` satisfy the assumptions of the access pattern."""
    _, channels, height, width = shape
    image_stride, channel_stride, row_stride, column_stride = strides
    last_offset = (channels - 1) * channel_stride + (height - 1) * row_stride + (width - 1) * column_stride
    if last_offset >= 2**31 - 2**16:  # offsets within an image have 32 bits, and masked lanes reach a little further
        return False
    if access == Access.PLANES:
        return (row_stride, column_stride) == (width, 1) and image_stride % vector == channel_stride % vector == 0
    return channel_stride == 1 and image_stride % vector == row_stride % vector == column_stride % vector == 0
