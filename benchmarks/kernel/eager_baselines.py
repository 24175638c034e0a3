"""SimAMWS in plain PyTorch: the baselines of the fused op."""

import torch
from torch import Tensor, nn

from sa_yolo_kernels.layout import compute_slice_bounds


def simam_ws_indexed(x: Tensor, grid: int, lam: float = 1e-4) -> Tensor:
    """Follow the paper: slice the feature map, apply SimAM to each slice, and concatenate."""
    if grid == 1:
        return _apply_simam(x, (2, 3), lam)
    bands = []
    for top, bottom in compute_slice_bounds(x.shape[2], grid):
        slices = [x[:, :, top:bottom, left:right] for left, right in compute_slice_bounds(x.shape[3], grid)]
        bands.append(torch.cat([_apply_simam(part, (2, 3), lam) for part in slices], dim=3))
    return torch.cat(bands, dim=2)


def simam_ws_split(x: Tensor, grid: int, lam: float = 1e-4) -> Tensor:
    """Slice with `split`, whose gradient is one `cat`. Indexing allocates a full map of zeros for each slice."""
    heights = [bottom - top for top, bottom in compute_slice_bounds(x.shape[2], grid)]
    widths = [right - left for left, right in compute_slice_bounds(x.shape[3], grid)]
    bands = []
    for band in x.split(heights, dim=2):
        bands.append(torch.cat([_apply_simam(part, (2, 3), lam) for part in band.split(widths, dim=3)], dim=3))
    return torch.cat(bands, dim=2)


def simam_ws_vectorized(x: Tensor, grid: int, lam: float = 1e-4) -> Tensor:
    """Use no loop: a reshape if `grid` divides the map, and otherwise masked sums that a compiler can fuse."""
    height, width = x.shape[2:]
    if height % grid == 0 and width % grid == 0:
        slices = x.unflatten(3, (grid, -1)).unflatten(2, (grid, -1))
        return _apply_simam(slices, (3, 5), lam).flatten(4, 5).flatten(2, 3)
    rows = _build_slice_mask(height, grid, x.device)
    columns = _build_slice_mask(width, grid, x.device)
    counts = rows.sum(1)[:, None] * columns.sum(1)

    def compute_slice_means(values: Tensor) -> Tensor:
        """Return, at each pixel, the mean of its slice."""
        by_band = (values[:, :, None] * rows[:, :, None]).sum(3)
        means = (by_band[:, :, :, None] * columns).sum(4) / counts
        by_column = (means[..., None] * columns).sum(3)
        return (by_column[:, :, :, None] * rows[:, :, None]).sum(2)

    squares = (x - compute_slice_means(x)).pow(2)
    return _apply_gate(x, squares, compute_slice_means(squares), lam).to(x.dtype)


class EagerSimAMWS(nn.Module):
    """`simam_ws_indexed` as a layer."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        return simam_ws_indexed(x, self.grid)


def _apply_simam(x: Tensor, dims: tuple[int, int], lam: float) -> Tensor:
    squares = (x - x.mean(dims, keepdim=True)).pow(2)
    return _apply_gate(x, squares, squares.mean(dims, keepdim=True), lam)


def _apply_gate(x: Tensor, squares: Tensor, variance: Tensor, lam: float) -> Tensor:
    return x * torch.sigmoid(squares / (4 * (variance + lam)) + 0.5)


def _build_slice_mask(size: int, grid: int, device: torch.device) -> Tensor:
    """Return a (grid, size) mask that is 1 where a pixel lies in a slice."""
    pixel = torch.arange(size, device=device)
    part = torch.arange(grid, device=device)[:, None]
    return ((pixel >= part * size // grid) & (pixel < (part + 1) * size // grid)).float()
