"""Slice boundaries, memory formats, and the output tensors that both backends fill."""

from itertools import pairwise

import torch
from torch import Tensor


def compute_slice_bounds(size: int, grid: int) -> list[tuple[int, int]]:
    """Return the start and end of each slice along one axis. An axis shorter than `grid` gets one slice per pixel."""
    slice_count = min(size, grid)
    return list(pairwise(index * size // slice_count for index in range(slice_count + 1)))


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1


def get_memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def allocate_output(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=get_memory_format(x))


def allocate_statistics(x: Tensor, grid: int) -> Tensor:
    """Allocate each slice's mean and 1 / (4 (variance + lam)), as (N, slice rows, slice columns, 2, C)."""
    image_count, channels, height, width = x.shape
    return x.new_empty((image_count, min(height, grid), min(width, grid), 2, channels), dtype=get_compute_dtype(x))


def get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32
