"""Per-slice reductions by bands, or rows of slices. A band's statistics broadcast without a full-size copy."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from sa_yolo_kernels.layout import compute_slice_bounds, get_compute_dtype, is_channels_last
from sa_yolo_kernels.tracing import is_exporting

# On a CPU, images are processed in chunks that fit in the cache with their temporaries.
_CACHED_ELEMENTS = 1 << 19


class Bands:
    """Groups adjacent bands of equal height into runs of shape (N, band, row, column), plus C in memory order."""

    def __init__(
        self, height: int, width: int, grid: int, channels_last: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.channels_last = channels_last
        self.dtype = dtype
        self.band_axis = 1 if channels_last else 2
        self.row_axis = self.band_axis + 1
        self.column_axis = self.band_axis + 2
        heights = [end - start for start, end in compute_slice_bounds(height, grid)]
        self.runs = [(len(list(run)), rows) for rows, run in groupby(heights)]  # (band count, band height)
        self.run_heights = [count * rows for count, rows in self.runs]
        self.widths = [end - start for start, end in compute_slice_bounds(width, grid)]
        self.half = torch.full((), 0.5, dtype=dtype, device=device)

    def split(self, x: Tensor) -> list[Tensor]:
        """Return views of the runs of `x`."""
        if self.channels_last:
            x = x.permute(0, 2, 3, 1)
        parts = x.split_with_sizes(self.run_heights, self.band_axis)
        return [torch.unflatten(part, self.band_axis, run) for part, run in zip(parts, self.runs, strict=True)]

    def join(self, runs: list[Tensor]) -> Tensor:
        """Invert `split`."""
        joined = torch.cat([run.flatten(self.band_axis, self.row_axis) for run in runs], self.band_axis)
        return joined.permute(0, 3, 1, 2) if self.channels_last else joined

    def iterate_chunks(self, statistics: Tensor, *maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield, for each run of each chunk of images, its stored means and scales and its view of each of `maps`."""
        image_count, channels, _, width = maps[0].shape
        stored = statistics if self.channels_last else statistics.permute(0, 4, 1, 2, 3)
        by_run = stored.unsqueeze(self.row_axis).split_with_sizes([count for count, _ in self.runs], self.band_axis)
        for height, run_statistics, *parts in zip(self.run_heights, by_run, *map(self.split, maps), strict=True):
            mean, scale = run_statistics.unbind(self.column_axis + 1)
            chunk = (mean, scale, *parts)
            chunk_size = max(1, _CACHED_ELEMENTS // (channels * height * width)) if statistics.is_cpu else image_count
            if chunk_size >= image_count:
                yield chunk
            else:
                yield from zip(*(tensor.split(chunk_size) for tensor in chunk), strict=True)

    def compute_means(self, run: Tensor) -> Tensor:
        """Return the mean of each slice and channel."""
        columns = run.mean(self.row_axis, keepdim=True).split_with_sizes(self.widths, self.column_axis)
        return torch.cat([part.mean(self.column_axis, keepdim=True) for part in columns], self.column_axis)

    def broadcast_columns(self, per_slice: Tensor) -> Tensor:
        """Repeat each slice's value over its columns."""
        parts = zip(per_slice.split(1, self.column_axis), self.widths, strict=True)
        return torch.cat(
            [part.expand(self._replace_column_count(part, width)) for part, width in parts], self.column_axis
        )

    def _replace_column_count(self, like: Tensor, columns: int) -> list[int]:
        shape = list(like.shape)
        shape[self.column_axis] = columns
        return shape


class _IndexedBands(Bands):
    """Needs a third of the operator calls. CPU only, because `index_add_` is nondeterministic on a GPU."""

    def __init__(self, height: int, width: int, grid: int, channels_last: bool, dtype: torch.dtype) -> None:
        super().__init__(height, width, grid, channels_last, dtype, torch.device("cpu"))
        widths = torch.tensor(self.widths, device="cpu")
        self.slice_of_column = torch.repeat_interleave(widths)
        if channels_last:
            widths = widths[:, None]
        self.counts = {rows: rows * widths.to(dtype) for _, rows in self.runs}  # each slice's pixels, by its height

    def compute_means(self, run: Tensor) -> Tensor:
        columns = run.sum(self.row_axis, keepdim=True)
        sums = run.new_zeros(self._replace_column_count(columns, len(self.widths)))
        sums.index_add_(self.column_axis, self.slice_of_column, columns)
        return sums.div_(self.counts[run.shape[self.row_axis]])

    def broadcast_columns(self, per_slice: Tensor) -> Tensor:
        if self.channels_last:
            return per_slice.index_select(self.column_axis, self.slice_of_column)
        # index_select is ten times slower where it copies single elements
        return per_slice.gather(self.column_axis, self.slice_of_column.expand(*per_slice.shape[:-1], -1))


class _MatrixBands(Bands):
    """Views the feature map as (N, pixel, C), and averages and broadcasts by small matrix products.

    ONNX Runtime and OpenVINO run this in half the time of slicing, and the map's size may stay dynamic in the export.
    It is not used within PyTorch, where a global setting can lower the precision of such products.
    """

    def __init__(self, height: int, width: int, grid: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(1, 1, 1, True, dtype, device)

        def build_slice_mask(size: int) -> Tensor:
            """Return a (slice, pixel) mask along one axis. On an axis shorter than the grid, some slices are empty."""
            edges = (torch.arange(grid + 1, device=device) * size // grid)[:, None]
            pixels = torch.arange(size, device=device)
            return ((edges[:-1] <= pixels) & (pixels < edges[1:])).to(dtype)

        # (slice row, slice column, pixel row, pixel column), and then (slice, pixel)
        matrix = build_slice_mask(height)[:, None, :, None] * build_slice_mask(width)[:, None]
        matrix = matrix.flatten(2).flatten(0, 1)
        self.size = (height, width)
        self.spreading = matrix.T
        self.averaging = matrix / matrix.sum(1, keepdim=True).clamp(min=1)

    def split(self, x: Tensor) -> list[Tensor]:
        return [x.permute(0, 2, 3, 1).flatten(1, 2)]

    def join(self, runs: list[Tensor]) -> Tensor:
        return runs[0].unflatten(1, self.size).permute(0, 3, 1, 2)

    def compute_means(self, run: Tensor) -> Tensor:
        return self.averaging @ run

    def broadcast_columns(self, per_slice: Tensor) -> Tensor:
        return self.spreading @ per_slice


_get_indexed_bands = lru_cache(maxsize=256)(_IndexedBands)


def create_traceable_bands(x: Tensor, grid: int) -> Bands:
    """Return bands that use only operators which every exporter and runtime supports well."""
    if is_exporting():
        return _MatrixBands(x.shape[2], x.shape[3], grid, get_compute_dtype(x), x.device)
    return Bands(int(x.shape[2]), int(x.shape[3]), grid, is_channels_last(x), get_compute_dtype(x), x.device)


def create_fastest_bands(x: Tensor, grid: int) -> Bands:
    """Return the fastest bands for real tensors, outside autograd."""
    if x.is_cpu:
        return _get_indexed_bands(x.shape[2], x.shape[3], grid, is_channels_last(x), get_compute_dtype(x))
    return create_traceable_bands(x, grid)
