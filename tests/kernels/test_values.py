"""Both backends against a slow float64 loop. The kernels run on a GPU if there is one, or else in the interpreter."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_yolo_kernels import simam_ws, simam_ws_reference
from sa_yolo_kernels.simam.plan import TILES, Access, plan_simam_launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def compute_reference(x, grid, lam=1e-4):
    """Compute equations 1 to 5, one slice at a time."""
    height, width = x.shape[2:]
    result = torch.empty_like(x)
    for row, column in itertools.product(range(grid), repeat=2):
        rows = slice(row * height // grid, (row + 1) * height // grid)
        columns = slice(column * width // grid, (column + 1) * width // grid)
        t = x[:, :, rows, columns]
        if count := t.shape[2] * t.shape[3]:
            mean = t.sum((2, 3), keepdim=True) / count
            variance = ((t - mean) ** 2).sum((2, 3), keepdim=True) / count
            energy = 4 * (variance + lam) / ((t - mean) ** 2 + 2 * variance + 2 * lam)
            result[:, :, rows, columns] = t / (1 + torch.exp(-1 / energy))
    return result


def create_random_tensor(shape, layout="nchw", dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).contiguous(memory_format=LAYOUTS[layout])


def assert_matches_reference(x, grid, backend, grad=None, tolerance=None, lam=1e-4):
    x = x.detach().requires_grad_()
    grad = torch.randn_like(x) if grad is None else grad
    exact = x.detach().double().requires_grad_()
    expected, output = compute_reference(exact, grid, lam), simam_ws(x, grid, lam, backend)
    gradients = torch.autograd.grad(output, x, grad) + torch.autograd.grad(expected, exact, grad.double())
    tolerance = tolerance or TOLERANCE[x.dtype]
    assert output.dtype == gradients[0].dtype == x.dtype
    torch.testing.assert_close(output.double(), expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(
        gradients[0].double(), gradients[1], rtol=tolerance, atol=tolerance * gradients[1].abs().max().item()
    )
    return output


@both_backends
@both_layouts
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(2, 8, 13, 13), (1, 8, 20, 28)])
def test_simam_ws_matches_reference(backend, layout, dtype, shape):
    x = create_random_tensor(shape, layout, dtype)
    assert assert_matches_reference(x, 3, backend).stride() == x.stride()


@both_backends
@both_layouts
@pytest.mark.parametrize("grid", [1, 2, 4, 5, 6])
def test_grids(backend, layout, grid):
    assert_matches_reference(create_random_tensor((1, 4, 19, 22), layout), grid, backend, lam=0.01)


@pytest.mark.parametrize(
    ("layout", "grid", "sides"),
    [
        ("channels_last", 1, (5, 7, 9, 14, 19, 27, 31, 37)),
        ("nchw", 1, (8, 13, 16, 25, 35, 50, 80, 93)),
        ("nchw", 3, (13, 20, 26, 40, 52, 80, 132, 161)),
    ],
)
def test_every_tile_and_streaming(layout, grid, sides):
    tiles = []
    for side in sides:
        x = create_random_tensor((1, 4 if layout == "channels_last" else 2, side, side), layout)
        assert_matches_reference(x, grid, "triton")
        variant = plan_simam_launch(x.shape, x.stride(), None, 4, grid, True).variant
        tiles.append(variant.tile)
    assert variant.access != Access.STRIDED
    assert tuple(tiles) == TILES[variant.access][-len(sides) :]


@both_backends
@both_layouts
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (7, 1)])
def test_map_smaller_than_grid(backend, layout, size):
    assert_matches_reference(create_random_tensor((1, 4, *size), layout), 3, backend, tolerance=2e-4)


@both_backends
@both_layouts
@pytest.mark.parametrize(("side", "grid"), [(13, 3), (96, 1)])
def test_large_mean_does_not_cancel(backend, layout, side, grid):
    x = create_random_tensor((1, 4, side, side), layout) + 1000
    output = assert_matches_reference(x, grid, backend, tolerance=1e-3)
    assert ((output - compute_reference(x.double(), grid)) / x).abs().max() < 2e-4


@both_backends
@pytest.mark.parametrize("value", [0.0, 7.25])
def test_constant_slices(backend, value):
    output = assert_matches_reference(torch.full((1, 4, 10, 10), value, device=DEVICE), 3, backend, tolerance=1e-2)
    torch.testing.assert_close(output, torch.full_like(output, value * 0.62245933))


@both_backends
def test_float16_squares_do_not_overflow(backend):
    assert_matches_reference(create_random_tensor((1, 8, 9, 9), dtype=torch.float16) * 3000, 3, backend)


VIEWS = {
    "some channels": lambda layout: create_random_tensor((2, 12, 9, 12), layout)[:, 4:8],
    "odd offset": lambda layout: create_random_tensor((2, 5, 9, 12), layout)[:, 1:],
    "crop": lambda layout: create_random_tensor((2, 4, 12, 16), layout)[:, :, 2:11, 4:],
    "every other column": lambda layout: create_random_tensor((2, 4, 9, 24), layout)[..., ::2],
    "transposed": lambda layout: create_random_tensor((2, 4, 12, 9), layout).transpose(2, 3),
    "expanded images": lambda layout: create_random_tensor((1, 4, 9, 12), layout).expand(2, -1, -1, -1),
    "expanded number": lambda layout: create_random_tensor((1, 1, 1, 1)).expand(2, 4, 9, 12),
    "other layout": lambda layout: create_random_tensor((2, 4, 9, 12), "nchw" if layout != "nchw" else "channels_last"),
}


@both_backends
@both_layouts
@pytest.mark.parametrize("view", VIEWS)
def test_strided_gradients_and_inputs(backend, layout, view):
    assert_matches_reference(create_random_tensor((2, 4, 9, 12), layout), 2, backend, grad=VIEWS[view](layout))
    assert_matches_reference(VIEWS[view](layout), 2, backend, tolerance=1e-3)


@both_backends
@pytest.mark.parametrize("shape", [(0, 4, 9, 9), (2, 0, 9, 9), (2, 4, 0, 9)])
def test_empty_tensor(backend, shape):
    x = create_random_tensor(shape).requires_grad_()
    simam_ws(x, backend=backend).sum().backward()
    assert x.grad.shape == shape


@both_backends
@both_layouts
def test_nan_stays_in_its_slice(backend, layout):
    x = create_random_tensor((1, 4, 9, 9), layout)
    x[0, 1, 4, 4] = torch.nan
    assert torch.equal(simam_ws(x, backend=backend).isnan(), compute_reference(x, 3).isnan())


@pytest.mark.parametrize("strides", [(2**31 + 64, 36, 6, 1), (36, 2**31 + 64, 6, 1), (2, 1, 2**29, 4)])
def test_offsets_exceed_int32(strides):
    """Only the pages that the view touches are committed."""
    storage = torch.empty(5 * 2**29 + 1024, dtype=torch.float16, device=DEVICE)
    x = storage.as_strided((2, 2, 6, 6), strides).copy_(create_random_tensor((2, 2, 6, 6)))
    torch.testing.assert_close(
        simam_ws(x, 2, backend="triton").double(), compute_reference(x.double(), 2), rtol=2e-3, atol=2e-3
    )


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 4]), st.integers(1, 24), st.integers(1, 24)),
    st.integers(1, 5),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_shape(shape, grid, layout):
    torch.manual_seed(1)
    x = create_random_tensor(shape, layout)
    for backend in ("torch", "triton"):
        assert_matches_reference(x, grid, backend, tolerance=1e-3)
    torch.testing.assert_close(simam_ws_reference(x.double(), grid), compute_reference(x.double(), grid))


@both_layouts
def test_batch_exceeds_cpu_cache(layout):
    assert_matches_reference(create_random_tensor((5, 96, 80, 80), layout), 3, "torch")


@pytest.mark.cuda
@both_layouts
def test_cuda_tensor_exceeds_int32_elements(layout):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of GPU memory")
    x = torch.empty((2700, 128, 80, 80), dtype=torch.float16, device="cuda", memory_format=LAYOUTS[layout]).normal_()
    output = simam_ws(x.requires_grad_())
    (gradient,) = torch.autograd.grad(output, x, x.detach())
    last = x[-1:].detach().clone().requires_grad_()
    expected = assert_matches_reference(last, 3, "triton")
    torch.testing.assert_close(output[-1:], expected)
    torch.testing.assert_close(gradient[-1:], torch.autograd.grad(simam_ws(last), last, last.detach())[0])
