"""The op's integration with PyTorch: autograd, autocast, torch.compile, export and CUDA graphs."""

import pytest
import torch

from sa_yolo_kernels import SimAMWS, simam_ws, simam_ws_reference
from tests.kernels.test_values import DEVICE, both_backends, both_layouts, compute_reference, create_random_tensor
from tests.support import run_python


def test_first_and_second_derivatives_in_float64():
    x = torch.randn(1, 2, 5, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: simam_ws(x, 2), x)
    assert torch.autograd.gradgradcheck(lambda x: simam_ws(x, 2), x)


@both_backends
def test_gradient_penalty_matches_reference(backend):
    def compute_penalty_gradient(function, x):
        output = function(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + output.sum(), x)[0]

    x = create_random_tensor((1, 4, 9, 9)).requires_grad_()
    expected = compute_penalty_gradient(lambda x: compute_reference(x.double(), 3), x)
    torch.testing.assert_close(compute_penalty_gradient(SimAMWS(backend=backend), x), expected, rtol=1e-3, atol=1e-3)


@both_backends
def test_backward_saves_only_input_with_statistics(backend):
    x, saved = create_random_tensor((2, 4, 13, 13)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        simam_ws(x, backend=backend)
    assert [tensor.numel() for tensor in saved] == [x.numel(), 2 * 9 * 2 * 4]
    assert saved[0].data_ptr() == x.data_ptr()


@both_layouts
@both_backends
def test_opcheck(layout, backend):
    x = create_random_tensor((1, 4, 7, 8), layout).requires_grad_()
    assert set(torch.library.opcheck(torch.ops.sa_yolo_kernels.simam_ws, (x, 2, 1e-4, backend)).values()) == {"SUCCESS"}


@both_backends
def test_compile_gives_one_graph_for_any_size(backend):
    torch.compiler.reset()
    layer = SimAMWS(2, backend=backend)
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: layer(x * 2).sin(), fullgraph=True, dynamic=True, backend=compiler)
    for side in (7, 10):
        x = create_random_tensor((2, 4, side, side)).requires_grad_()
        output, expected = compiled(x), compute_reference(x * 2, 2).sin()
        torch.testing.assert_close(output, expected)
        gradients = [torch.autograd.grad(result.sum(), x)[0] for result in (output, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("grid", [1, 3, 7])
def test_export_uses_standard_operators(grid):
    x = create_random_tensor((1, 4, 13, 17))
    program = torch.export.export(SimAMWS(grid), (x,))
    assert "sa_yolo_kernels" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(x), compute_reference(x, grid))


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_does_not_change_output(backend, dtype):
    x = create_random_tensor((1, 8, 9, 9), dtype=dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        inside = simam_ws(x, backend=backend)
    assert torch.equal(inside, simam_ws(x, backend=backend))


@both_backends
def test_output_supports_in_place_activation(backend):
    x = create_random_tensor((1, 4, 6, 6)).requires_grad_()
    gradients = [
        torch.autograd.grad(y.relu_().sum(), x)[0] for y in (simam_ws(x, 2, backend=backend), compute_reference(x, 2))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_meta_tensor_keeps_shape():
    assert simam_ws(torch.empty(2, 3, 9, 9, device="meta")).shape == (2, 3, 9, 9)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"grid": 0}, "grid"),
        ({"lam": 0}, "lam"),
        ({"backend": "cuda"}, "backend"),
        ({"x": torch.zeros(3, 3)}, "N, C, H, W"),
        ({"x": torch.zeros(1, 1, 3, 3, dtype=torch.int32)}, "floating"),
        ({"x": torch.zeros(1, 1, 3, 3, dtype=torch.float64), "backend": "triton"}, "float64"),
    ],
)
def test_simam_ws_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        simam_ws(**{"x": torch.zeros(1, 1, 3, 3)} | arguments)


def test_package_imports_with_torch_alone():
    program = """
import sys
sys.modules.update(dict.fromkeys(["triton", "sa_yolo", "lightning"]))
import torch, sa_yolo_kernels
x = torch.ones(1, 1, 3, 3, requires_grad=True)
sa_yolo_kernels.SimAMWS()(x).sum().backward()
print(round(x.grad.mean().item(), 4))
"""
    assert run_python("-c", program).strip() == "0.6225"


@pytest.mark.cuda
@both_layouts
def test_cuda_default_launches_once_per_direction(layout):
    x = create_random_tensor((2, 32, 26, 26), layout).requires_grad_()
    grad = torch.randn_like(x)
    torch.autograd.grad(simam_ws(x), x, grad)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(simam_ws(x), x, grad)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert launches == ["simam_ws_forward", "simam_ws_backward"]


@pytest.mark.cuda
def test_cuda_graph_replays_on_new_input():
    x, grad = create_random_tensor((2, 32, 26, 26)).requires_grad_(), create_random_tensor((2, 32, 26, 26))
    graphed = torch.cuda.make_graphed_callables(simam_ws, (torch.randn_like(x).requires_grad_(),))
    output, expected = graphed(x), simam_ws_reference(x)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad)[0] for y in (output, expected)), rtol=1e-4, atol=1e-4)
