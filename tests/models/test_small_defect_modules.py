"""The insulator paper's equations, against reference implementations."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torchvision.ops import deform_conv2d

from sa_yolo.models.layers.deformable import DeformableAttention, compute_edam_gate
from sa_yolo.models.layers.fusion import SimplifiedAsff
from sa_yolo.models.layers.sampling import deformable_convolution


def test_asff_follows_equations_1_and_2():
    layer = SimplifiedAsff([4, 6, 8, 10]).double().eval()
    maps = [torch.randn(2, 4 + 2 * level, 8 >> level, 16 >> level, dtype=torch.float64) for level in range(4)]
    enlarged = [match(functional.interpolate(x, (8, 16))) for match, x in zip(layer.match, maps, strict=True)]
    rho = layer.weigh(torch.cat([summarise(x) for summarise, x in zip(layer.summarise, enlarged, strict=True)], 1))
    fused = torch.zeros_like(maps[0])
    for image, row, column, level in itertools.product(range(2), range(8), range(16), range(4)):
        alpha = rho[image, level, row, column].exp() / rho[image, :, row, column].exp().sum()
        fused[image, :, row, column] += alpha * enlarged[level][image, :, row, column]
    torch.testing.assert_close(layer(maps), layer.blend(fused))


@pytest.mark.parametrize("phi", [0.5, 1.5])
def test_edam_gate_follows_equation_3(phi):
    points = [-3, -0.01, 0, 0.3, phi, 20]
    expected = [max(0, (math.tanh(x - phi) + math.tanh(phi)) / (1 + math.tanh(phi))) for x in points]
    assert compute_edam_gate(torch.tensor(points), phi).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def inputs():
    """Offsets large enough to leave the map."""
    shapes = ((2, 3, 5, 6), (4, 3, 3, 3), (2, 18, 5, 6), (2, 9, 5, 6))
    return [(2 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


def compute_gradients(output, inputs):
    return output, *torch.autograd.grad(output, inputs, torch.arange(output.numel()).view_as(output).cos().double())


def test_nearest_sampling_follows_equation_4(inputs):
    x, weight, offsets, gates = inputs
    expected = torch.zeros(2, 4, 5, 6, dtype=torch.float64)
    for image, row, column, tap in itertools.product(range(2), range(5), range(6), range(9)):
        dy, dx = offsets[image, 2 * tap : 2 * tap + 2, row, column].tolist()
        y, across = round(row + tap // 3 - 1 + dy), round(column + tap % 3 - 1 + dx)
        if 0 <= y < 5 and 0 <= across < 6:
            sample = weight[:, :, tap // 3, tap % 3] @ x[image, :, y, across]
            expected[image, :, row, column] += gates[image, tap, row, column] * sample
    actual = compute_gradients(deformable_convolution(*inputs, nearest=True), [x, weight, gates])
    torch.testing.assert_close(actual, compute_gradients(expected, [x, weight, gates]))


def test_nearest_sampling_uses_bilinear_offset_gradient(inputs):
    x, weight, offsets, gates = inputs
    actual = compute_gradients(deformable_convolution(*inputs, nearest=True), [offsets])[1]
    torch.testing.assert_close(
        actual, compute_gradients(deform_conv2d(x, offsets, weight, padding=1, mask=gates), [offsets])[1]
    )


def test_bilinear_dam_matches_torchvision(inputs):
    layer, x = DeformableAttention(3, phi=None, nearest=False).double(), inputs[0]
    torch.nn.init.normal_(layer.control.weight, std=0.2)
    offsets, logits = layer.control(x).split([18, 9], 1)
    expected = functional.silu(
        layer.norm(deform_conv2d(x, offsets, layer.conv.weight, padding=1, mask=logits.sigmoid()))
    )
    everything = [x, *layer.parameters()]
    torch.testing.assert_close(compute_gradients(layer(x), everything), compute_gradients(expected, everything))


def test_initial_edam_has_offset_gradients():
    layer, x = DeformableAttention(4, phi=1.5, nearest=True), torch.randn(2, 4, 8, 8)
    assert compute_edam_gate(layer.control(x)[:, 18:], 1.5).unique().tolist() == pytest.approx([0.475], abs=1e-3)
    layer(x).pow(3).sum().backward()
    assert (layer.control.weight.grad.abs().amax((1, 2, 3)) > 1e-3).all()


@pytest.mark.parametrize("nearest", [True, False])
def test_deformable_export_path_matches_eager(nearest):
    layer, x = DeformableAttention(4, 1.5, nearest).eval(), torch.randn(2, 4, 6, 7)
    torch.nn.init.normal_(layer.control.weight, std=0.3)
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
