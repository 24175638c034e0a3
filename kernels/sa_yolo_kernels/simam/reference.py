"""SimAMWS in PyTorch.

Within a slice, with d = x - mean and scale = 1 / (4 (variance + lam)), the output is x * sigmoid(d^2 scale + 1/2).
"""

import torch
from torch import Tensor

from sa_yolo_kernels.layout import allocate_output, allocate_statistics
from sa_yolo_kernels.simam.bands import Bands, create_fastest_bands, create_traceable_bands


def _compute_gate(bands: Bands, first: Tensor, second: Tensor, factor: float = 1, out: Tensor | None = None) -> Tensor:
    """Compute equation 4, the sigmoid of equation 1's inverse energy. `first * second * factor` is d^2 scale."""
    return torch.addcmul(bands.half, first, second, value=factor, out=out).sigmoid_()


def _apply_attention(bands: Bands, run: Tensor, lam: float, out: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the run's output, means and scales. With `out`, compute in place, outside autograd."""
    run = run.to(bands.dtype)
    mean = bands.compute_means(run)
    squares = (run - bands.broadcast_columns(mean)).square_()
    scale = bands.compute_means(squares).add_(lam).mul_(4).reciprocal_()
    gate = _compute_gate(bands, squares, bands.broadcast_columns(scale), out=None if out is None else squares)
    if out is not None and out.dtype != gate.dtype:
        return out.copy_(gate.mul_(run)), mean, scale
    return torch.mul(run, gate, out=out), mean, scale


def simam_ws_reference(x: Tensor, grid: int = 3, lam: float = 1e-4) -> Tensor:
    """Compute SimAMWS with standard operators, which autograd differentiates to any order and exporters can trace.

    Args:
        x: A floating-point tensor of shape (N, C, H, W).
        grid: The feature map is split into `grid` x `grid` slices.
        lam: Added to each slice's variance.

    Returns:
        A tensor with the shape and dtype of `x`.

    Example:
        >>> gradient = torch.func.grad(lambda x: simam_ws_reference(x).sum())(torch.randn(1, 8, 20, 20))
    """
    if x.numel() == 0:
        return x.clone()
    bands = create_traceable_bands(x, grid)
    return bands.join([_apply_attention(bands, run, lam)[0] for run in bands.split(x)]).to(x.dtype)


def forward(x: Tensor, grid: int, lam: float) -> tuple[Tensor, Tensor]:
    """Return the output, and the slice statistics that `backward` needs."""
    output = allocate_output(x)
    statistics = allocate_statistics(x, grid)
    bands = create_fastest_bands(x, grid)
    for stored_mean, stored_scale, run, result in bands.iterate_chunks(statistics, x, output):
        _, mean, scale = _apply_attention(bands, run, lam, result)
        stored_mean.copy_(mean)
        stored_scale.copy_(scale)
    return output, statistics


def backward(grad: Tensor, x: Tensor, statistics: Tensor, grid: int) -> Tensor:
    """Return the gradient of `x`, given the output's gradient `grad`. docs/architecture.md derives it."""
    grad_input = allocate_output(x)
    bands = create_fastest_bands(x, grid)
    for mean, scale, run, upstream, result in bands.iterate_chunks(statistics, x, grad, grad_input):
        run = run.to(bands.dtype)
        upstream = upstream.to(bands.dtype)
        centred = run - bands.broadcast_columns(mean)
        slope = centred * bands.broadcast_columns(scale + scale)  # of the sigmoid's argument
        gate = _compute_gate(bands, centred, slope, 0.5)
        # The gradient through the gate with the statistics held constant, and then the terms through the statistics.
        gate_gradient = upstream * run
        torch.ops.aten.sigmoid_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient).mul_(slope)
        through_mean = bands.compute_means(gate_gradient)
        through_variance = bands.compute_means(centred.mul_(gate_gradient))
        gate_gradient.sub_(bands.broadcast_columns(through_mean))
        gate_gradient.addcmul_(slope, bands.broadcast_columns(through_variance), value=-2)
        if result.dtype == gate_gradient.dtype:
            torch.addcmul(gate_gradient, upstream, gate, out=result)
        else:
            result.copy_(gate_gradient.addcmul_(upstream, gate))
    return grad_input
