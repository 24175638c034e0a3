"""The launch path that a GPU takes, with a mock in place of the compiled kernels."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch import nn

from sa_yolo_kernels import batch_norm_silu, runtime, simam_ws
from sa_yolo_kernels.batch_norm_act import launch as batch_norm_launch
from sa_yolo_kernels.batch_norm_act.plan import Phase
from sa_yolo_kernels.compiler import POINTER_TYPES
from sa_yolo_kernels.simam import launch

both_formats = pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)


@pytest.fixture
def recorded(monkeypatch):
    """The compiled specs, and each launch's arguments by name, validated against the compiled signature."""
    compiled, launches = [], []
    tensor_types = POINTER_TYPES | {torch.int64: "*i64"}

    class MockKernel:
        def __init__(self, spec, device_index):
            self.signature = dict(spec.signature)
            compiled.append(spec)

        def __getitem__(self, grid):
            return self.record_launch

        def record_launch(self, *values):
            arguments = dict(zip(self.signature, values, strict=True))
            for name, type_name in self.signature.items():
                if type_name.startswith("*"):
                    assert tensor_types[arguments[name].dtype] == type_name, name
                else:
                    assert isinstance(arguments[name], float if type_name == "fp32" else int), name
            launches.append(arguments)

    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "_load_kernel", cache(MockKernel))
    monkeypatch.setattr(launch, "_bind_launch", launch._bind_launch.__wrapped__)
    monkeypatch.setattr(batch_norm_launch, "_bind_launches", batch_norm_launch._bind_launches.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr("sa_yolo_kernels.backends.find_unmet_requirement", lambda device, dtype: None)
    return compiled, launches


@both_formats
def test_simam_ws_launches_once_per_direction_without_copies(recorded, memory_format):
    _, launches = recorded
    for side in (52, 13, 20, 47, 160, 333):
        x, grad = (torch.empty(1, 8, side, side + 1, memory_format=memory_format) for _ in range(2))
        launches.clear()
        torch.autograd.grad(simam_ws(x.requires_grad_(), backend="triton"), x, grad)
        forward, backward = launches
        assert forward["x_ptr"].data_ptr() == backward["x_ptr"].data_ptr() == x.data_ptr()
        assert backward["grad_ptr"].data_ptr() == grad.data_ptr()
        assert (forward["height"], backward["width"], backward["grad_h"]) == (side, side + 1, grad.stride(2))


@both_formats
def test_simam_ws_compiles_only_the_launched_variant(recorded, memory_format):
    compiled, _ = recorded
    for shape in [(1, 8, 52, 52), (4, 16, 51, 52)]:
        simam_ws(torch.empty(shape, memory_format=memory_format), backend="triton")
    assert len(compiled) == 1


@both_formats
@pytest.mark.parametrize(
    ("shape", "phases"), [((4, 2, 8, 13), [Phase.FUSED]), ((4, 2, 64, 104), [Phase.REDUCE, Phase.APPLY])]
)
def test_batch_norm_reads_gradient_slice_without_copies(recorded, memory_format, shape, phases):
    compiled, launches = recorded
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=memory_format).requires_grad_()
    grad = torch.empty((4, 16, *shape[2:]), dtype=torch.bfloat16, memory_format=memory_format)[:, 8:10]
    torch.autograd.grad(batch_norm_silu(x, nn.BatchNorm2d(2)), x, grad)
    assert [arguments["phase"] for arguments in launches] == 2 * phases
    assert {arguments["x_ptr"].data_ptr() for arguments in launches} == {x.data_ptr()}
    assert launches[-1]["grad_ptr"].data_ptr() == grad.data_ptr()
    assert len(compiled) == 2


def test_batch_norm_compiles_four_binaries_for_all_layer_shapes(recorded):
    compiled, _ = recorded
    for channel_count, side in [(16, 104), (32, 208), (64, 13), (128, 52), (256, 26), (512, 13)]:
        x = torch.empty((4, channel_count, side, side), dtype=torch.bfloat16, memory_format=torch.channels_last)
        torch.autograd.grad(batch_norm_silu(x.requires_grad_(), nn.BatchNorm2d(channel_count)), x, x.detach())
    assert len(compiled) == 4
