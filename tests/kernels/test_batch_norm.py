"""`batch_norm_silu` against float64. The kernels run on a GPU if there is one, and otherwise in the interpreter."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from sa_yolo_kernels import batch_norm_silu, runtime
from sa_yolo_kernels.batch_norm_act import launch, plan
from tests.kernels.test_values import DEVICE, LAYOUTS, TOLERANCE, VIEWS, both_layouts, create_random_tensor

FUSED_SHAPE = (2, 8, 5, 6)
PARTITIONED_SHAPES = {"channels_last": (3, 24, 19, 20), "nchw": (3, 2, 50, 58)}


def create_norm(channel_count, **options):
    norm = nn.BatchNorm2d(channel_count, **{"eps": 1e-3, "momentum": 0.3} | options).to(DEVICE)
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name == "running_var" else -2, 2)
    return norm


def uses_kernels(output):
    return type(output.grad_fn).__name__ == "_BatchNormSiLUBackward"


def assert_close_to_scale(actual, expected, tolerance):
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)


def assert_matches_float64(x, grad=None, tolerance=None):
    """Compare the output, the three gradients and the buffers, and return the output."""
    norm = create_norm(x.shape[1])
    reference = copy.deepcopy(norm).double()
    x = x.detach().requires_grad_()
    grad = torch.randn_like(x) if grad is None else grad
    x64 = x.detach().double().contiguous().requires_grad_()
    output, expected = batch_norm_silu(x, norm), F.silu(reference(x64))
    assert uses_kernels(output)
    gradients = torch.autograd.grad(output, [x, *norm.parameters()], grad)
    expected_gradients = torch.autograd.grad(expected, [x64, *reference.parameters()], grad.double().contiguous())
    assert output.dtype == gradients[0].dtype == x.dtype
    actual_tensors = [output, *gradients, norm.running_mean, norm.running_var]
    expected_tensors = [expected, *expected_gradients, reference.running_mean, reference.running_var]
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert_close_to_scale(actual_tensor, expected_tensor, tolerance or TOLERANCE[actual_tensor.dtype])
    assert norm.num_batches_tracked.item() == 1
    return output


@both_layouts
@pytest.mark.parametrize(
    ("dtype", "launch_count"), [*((dtype, 1) for dtype in TOLERANCE), (torch.float32, 2), (torch.bfloat16, 2)], ids=str
)
def test_kernels_match_float64(layout, dtype, launch_count):
    shape = FUSED_SHAPE if launch_count == 1 else PARTITIONED_SHAPES[layout]
    assert len(plan.plan_launch(shape, layout == "channels_last", dtype.itemsize, 1).phases) == launch_count
    x = create_random_tensor(shape, layout, dtype) * 2 + 1
    with torch.autocast(DEVICE, torch.bfloat16):
        assert assert_matches_float64(x).stride() == x.stride()


def test_partial_results_merge_over_several_iterations(monkeypatch):
    monkeypatch.setattr(runtime, "get_multiprocessor_count", lambda device_index: 132)
    monkeypatch.setattr(plan, "WIDE_TILE", plan.WIDE_TILE._replace(partials=4))
    monkeypatch.setattr(launch, "_bind_launches", launch._bind_launches.__wrapped__)
    x = create_random_tensor((3, 40, 19, 20), "channels_last") + torch.arange(3, device=DEVICE).view(3, 1, 1, 1)
    assert plan.plan_launch(x.shape, True, 4, 132).partition_count > 2 * plan.WIDE_TILE.partials
    assert_matches_float64(x)


@settings(max_examples=10)
@given(
    st.tuples(st.integers(3, 4), st.sampled_from([1, 3, 4, 12]), st.integers(1, 30), st.integers(1, 30)),
    st.sampled_from(list(LAYOUTS)),
    st.integers(0, 4),
)
def test_random_shapes_and_gradient_slices_match_float64(shape, layout, channel_offset):
    torch.manual_seed(1)
    concatenated = create_random_tensor((shape[0], shape[1] + channel_offset, *shape[2:]), layout)
    assert_matches_float64(create_random_tensor(shape, layout), concatenated[:, channel_offset:], tolerance=2e-4)


@both_layouts
@pytest.mark.parametrize("view", ["some channels", "odd offset", "crop", "expanded number", "other layout"])
def test_strided_inputs_and_gradients_match_float64(layout, view):
    assert_matches_float64(create_random_tensor((2, 4, 9, 12), layout), VIEWS[view](layout))
    if view != "expanded number":  # the weight's exact gradient would be zero
        assert_matches_float64(VIEWS[view](layout))


@both_layouts
@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
@pytest.mark.parametrize("first_value", [1000, 0])
def test_large_mean_does_not_cancel(layout, first_value):
    x = create_random_tensor(PARTITIONED_SHAPES[layout], layout) + 1000
    x[0, :, 0, 0] = first_value
    assert_matches_float64(x, tolerance=1e-3)


def test_float16_squares_do_not_overflow():
    assert_matches_float64(create_random_tensor(FUSED_SHAPE, "channels_last", torch.float16) * 3000, tolerance=2e-3)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
def test_saturated_sigmoid_gives_finite_results():
    x, norm = create_random_tensor(FUSED_SHAPE).requires_grad_(), create_norm(8)
    nn.init.constant_(norm.weight, 500)
    output = batch_norm_silu(x, norm)
    assert_close_to_scale(output, F.silu(norm(x)), 1e-5)
    assert torch.autograd.grad(output.sum(), x)[0].isfinite().all()


@both_layouts
def test_nan_stays_in_its_channel(layout):
    x = create_random_tensor(FUSED_SHAPE, layout)
    x[1, 3, 2, 2] = torch.nan
    assert torch.equal(batch_norm_silu(x, create_norm(8)).isnan(), create_norm(8)(x).isnan())


@pytest.mark.parametrize("strides", [(2**30 + 64, 4, 2, 1), (2**30, 1, 2**29, 2**28)], ids=["nchw", "channels_last"])
def test_gradient_offsets_exceed_int32(strides):
    """On a CPU, only the pages that the view touches are committed."""
    shape = (3, 8, 2, 2)
    storage = torch.empty(11 * 2**28 + 64, dtype=torch.float16, device=DEVICE)
    grad = storage.as_strided(shape, strides).copy_(create_random_tensor(shape))
    layout = "channels_last" if strides[1] == 1 else "nchw"
    variant = plan.plan_launch(shape, layout == "channels_last", 2, 1).variant
    assert plan.find_outer_stride(shape, strides, variant) is not None
    assert_matches_float64(create_random_tensor(shape, layout, torch.float16), grad)


def add_forward_hook(norm):
    norm.register_forward_hook(lambda module, inputs, output: output + 1)
    return norm


FALLBACKS = {
    "eval": lambda: create_norm(8).eval(),
    "cumulative_average": lambda: create_norm(8, momentum=None),
    "no_affine": lambda: create_norm(8, affine=False),
    "no_running_statistics": lambda: create_norm(8, track_running_stats=False),
    "float64": lambda: create_norm(8).double(),
    "forward_hook": lambda: add_forward_hook(create_norm(8)),
    "sync_batch_norm": lambda: nn.SyncBatchNorm(8).to(DEVICE),
}


@pytest.mark.parametrize("case", FALLBACKS)
def test_unsupported_norm_runs_in_pytorch(case):
    norm = FALLBACKS[case]()
    reference = copy.deepcopy(norm)
    x = create_random_tensor(FUSED_SHAPE, dtype=torch.float64 if case == "float64" else torch.float32)
    assert torch.equal(batch_norm_silu(x, norm), F.silu(reference(x)))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 8, 1, 1), "more than 1 value per channel"), ((8, 4, 4), "expected 4D input"), ((2, 9, 4, 4), "9")],
)
def test_invalid_shape_raises_pytorch_error(shape, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        batch_norm_silu(torch.randn(shape, device=DEVICE), create_norm(8))


def test_empty_batch_returns_empty_output():
    assert batch_norm_silu(create_random_tensor((0, 8, 4, 4)), create_norm(8)).shape == (0, 8, 4, 4)


def test_compile_export_and_func_trace_pytorch_operators():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = create_norm(8)

        def forward(self, x):
            return batch_norm_silu(x, self.norm)

    block, x = Block(), create_random_tensor(FUSED_SHAPE)
    expected = F.silu(block.norm(x))
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), expected)
    torch.testing.assert_close(torch.export.export(block, (x,)).module()(x), expected)
    with pytest.raises(RuntimeError, match="in-place operation"):  # as nn.BatchNorm2d does
        torch.func.grad(lambda x: block(x).sum())(x)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_double_backward_matches_pytorch(is_frozen):
    x, norm = create_random_tensor(FUSED_SHAPE).requires_grad_(), create_norm(8).requires_grad_(not is_frozen)
    results = []
    for output in (batch_norm_silu(x, norm), F.silu(norm(x))):
        (gradient,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), x)[0])
    assert_close_to_scale(*results, 1e-4)
    assert norm.num_batches_tracked.item() == 2


@pytest.mark.cuda
@both_layouts
@pytest.mark.parametrize("shape", [(4, 512, 8, 13), (8, 64, 13, 13), (8, 16, 64, 104), (8, 32, 192, 320)], ids=str)
def test_cuda_layer_shapes_match_float64(layout, shape):
    dtype = torch.bfloat16 if layout == "channels_last" else torch.float32
    concatenated = create_random_tensor((shape[0], 3 * shape[1], *shape[2:]), layout, dtype)
    assert_matches_float64(create_random_tensor(shape, layout, dtype) + 3, concatenated[:, shape[1] : 2 * shape[1]])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(4, 128, 8, 13), (8, 64, 64, 104)], ids=str)
def test_cuda_graph_replay_is_bitwise_equal_to_eager(shape):
    norm = create_norm(shape[1])
    eager_norm = copy.deepcopy(norm)
    x, grad = (create_random_tensor(shape, "channels_last", torch.bfloat16) for _ in range(2))

    def run_step(layer):
        leaf = x.detach().requires_grad_()
        output = batch_norm_silu(leaf, layer)
        return output.detach(), *torch.autograd.grad(output, [leaf, *layer.parameters()], grad)

    run_step(copy.deepcopy(norm))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_step(norm)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, run_step(eager_norm), rtol=0, atol=0)
    torch.testing.assert_close(norm.state_dict(), eager_norm.state_dict(), rtol=0, atol=0)


@pytest.mark.cuda
@both_layouts
def test_cuda_tensor_exceeds_int32_elements(layout):
    """A batch of repeated images has the statistics, outputs and input gradients of one repetition."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("requires 20 GB of GPU memory")
    image, norm = create_random_tensor((1, 128, 80, 80), layout, torch.float16).requires_grad_(), create_norm(128)
    batch = image.detach().expand(2700, -1, -1, -1).contiguous(memory_format=LAYOUTS[layout]).requires_grad_()
    results = []
    for x in (batch, image):
        output = batch_norm_silu(x, norm)
        results.append((output[-1:], torch.autograd.grad(output, x, x.detach())[0][-1:]))
    for actual, expected in zip(*results, strict=True):
        assert_close_to_scale(actual, expected, TOLERANCE[torch.float16])
