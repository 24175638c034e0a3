"""A modulated deformable 3x3 convolution, with nearest-neighbour or bilinear sampling.

Each pixel is first multiplied by all nine taps' weights. The convolution is then a weighted sum of rows of that
table, which `embedding_bag` does in one pass. The table is nine times the feature map's size, so it is computed for one
image at a time, and recomputed in the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo_kernels.tracing import is_exporting

TAP_COUNT = 9


def deformable_convolution(x: Tensor, weight: Tensor, offsets: Tensor, gates: Tensor, nearest: bool) -> Tensor:
    """`offsets` is (batch, 18, H, W), dy then dx for each tap, and `gates` (batch, 9, H, W). Outside the map is zero.

    Rounding has no gradient, so with `nearest` the offsets get the one that bilinear sampling would give them.
    """
    pixels, offsets, gates = (tensor.permute(0, 2, 3, 1) for tensor in (x, offsets, gates))
    matrix = weight.permute(1, 2, 3, 0).flatten(1)
    if is_exporting():
        rows, sample_weights = _compute_samples(offsets, gates, nearest)
        table = _compute_table(pixels, matrix)
        rows = rows + torch.arange(x.shape[0], device=x.device)[:, None, None, None] * table.shape[1]
        result = (sample_weights[..., None, :] @ functional.embedding(rows, table.flatten(0, 1))).squeeze(3)
    else:
        with torch.autocast(x.device.type, enabled=False):
            result = _DeformableConvolution.apply(pixels, matrix, offsets, gates, nearest)
    return result.permute(0, 3, 1, 2)


def _compute_table(pixels: Tensor, matrix: Tensor) -> Tensor:
    """Return (..., padded pixels x 9, out channels). Samples outside the feature map read the zero padding."""
    padded = functional.pad(pixels, (0, 0, 1, 1, 1, 1)).flatten(-3, -2)
    return (padded @ matrix).unflatten(-1, (TAP_COUNT, -1)).flatten(-3, -2)


def _compute_row_indices(down: Tensor, right: Tensor) -> Tensor:
    """Return the table row of each tap of each pixel (..., H, W, 9), displaced by these integer offsets."""
    height, width = down.shape[-3:-1]
    tap, y, x = (torch.arange(size, device=down.device, dtype=torch.int32) for size in (TAP_COUNT, height, width))
    y = (down + (y[:, None, None] + tap // 3)).clamp(0, height + 1)
    x = (right + (x[:, None] + tap % 3)).clamp(0, width + 1)
    return (y * (width + 2) + x) * TAP_COUNT + tap


class _BilinearCorners(NamedTuple):
    rows: Tensor  # (..., H, W, 4 x 9): top left, top right, bottom left, bottom right
    weights: Tensor
    down: Tensor  # (..., H, W, 9): the sample's fractional offset from the top left corner
    right: Tensor


def _floor_offsets(offsets: Tensor) -> tuple[Tensor, Tensor]:
    # Only the small offset is rounded in floating point, which is safe in any precision.
    integer_offsets = offsets.floor().clamp(-(2**15), 2**15).int()
    return integer_offsets[..., 0::2], integer_offsets[..., 1::2]


def _compute_corners(offsets: Tensor) -> _BilinearCorners:
    top, left = _floor_offsets(offsets)
    fractions = offsets - offsets.floor()
    down, right = fractions[..., 0::2], fractions[..., 1::2]
    rows = torch.cat([_compute_row_indices(top + dy, left + dx) for dy in (0, 1) for dx in (0, 1)], -1)
    sample_weights = torch.cat(
        [weight_y * weight_x for weight_y in (1 - down, down) for weight_x in (1 - right, right)], -1
    )
    return _BilinearCorners(rows, sample_weights, down, right)


def _compute_samples(offsets: Tensor, gates: Tensor, nearest: bool) -> tuple[Tensor, Tensor]:
    """Return, for each pixel, the table rows that it sums and their weights."""
    if nearest:
        return _compute_row_indices(*_floor_offsets(offsets + 0.5)), gates
    corners = _compute_corners(offsets)
    return corners.rows, corners.weights * gates.tile(4)


def _sum_weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(rows.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))


class _DeformableConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, matrix: Tensor, offsets: Tensor, gates: Tensor, nearest: bool) -> Tensor:
        ctx.save_for_backward(pixels, matrix, offsets, gates)
        ctx.nearest = nearest
        result = pixels.new_empty(*pixels.shape[:3], matrix.shape[1] // TAP_COUNT)
        for image, out in enumerate(result):
            rows, weights = _compute_samples(offsets[image], gates[image], nearest)
            out.flatten(0, 1).copy_(
                _sum_weighted_rows(_compute_table(pixels[image], matrix), rows, weights.to(pixels.dtype))
            )
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pixels, matrix, offsets, gates = ctx.saved_tensors
        parts = [
            _compute_image_gradients(upstream.to(gates.dtype), image, matrix, image_offsets, image_gates, ctx.nearest)
            for upstream, image, image_offsets, image_gates in zip(grad, pixels, offsets, gates, strict=True)
        ]
        grad_pixels, grad_matrix, grad_offsets, grad_gates = (torch.stack(field) for field in zip(*parts, strict=True))
        return grad_pixels, grad_matrix.sum(0), grad_offsets, grad_gates, None


def _compute_image_gradients(
    grad: Tensor, pixels: Tensor, matrix: Tensor, offsets: Tensor, gates: Tensor, nearest: bool
) -> tuple[Tensor, ...]:
    corners = _compute_corners(offsets)
    grad = grad.flatten(0, 1).contiguous()
    with torch.enable_grad():
        pixels = pixels.detach().requires_grad_()
        matrix = matrix.detach().requires_grad_()
        table = _compute_table(pixels, matrix)
        probe = torch.zeros_like(corners.weights, requires_grad=True)
        # The gradient of a corner's weight is the product of its row with the output's gradient.
        summed = _sum_weighted_rows(table.detach().to(grad.dtype), corners.rows, probe)
        (products,) = torch.autograd.grad(summed, probe, grad)
    top_left, top_right, bottom_left, bottom_right = products.split(TAP_COUNT, -1)
    grad_down = torch.lerp(bottom_left - top_left, bottom_right - top_right, corners.right)
    grad_right = torch.lerp(top_right - top_left, bottom_right - bottom_left, corners.down)
    down, right = corners.down, corners.right
    if nearest:
        down = (down >= 0.5).to(down.dtype)
        right = (right >= 0.5).to(right.dtype)
    grad_gates = torch.lerp(torch.lerp(top_left, top_right, right), torch.lerp(bottom_left, bottom_right, right), down)

    rows, weights = (tensor.flatten(0, 1) for tensor in _compute_samples(offsets, gates, nearest))
    grad_table = grad.new_zeros(table.shape)
    for row, weight in zip(rows.T, weights.T, strict=True):
        grad_table.index_add_(0, row.long(), grad * weight[:, None])
    grad_pixels, grad_matrix = torch.autograd.grad(table, (pixels, matrix), grad_table.to(table.dtype))
    grad_offsets = torch.stack([grad_down * gates, grad_right * gates], -1).flatten(-2)
    return grad_pixels, grad_matrix, grad_offsets, grad_gates
