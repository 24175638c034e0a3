"""The compiled kernels' resource usage on RTX GPUs and the H100. Needs no GPU."""

import csv
import itertools

import pytest
import torch

import sa_yolo
from benchmarks.kernel.resources import OPS, SHIPPED, list_simam_variants
from sa_yolo_kernels import SimAMWS
from sa_yolo_kernels.simam.plan import plan_simam_launch
from tests.support import run_python

SHARED_BYTES_PER_BLOCK, REGISTERS_PER_BLOCK = 99 * 1024, 65536  # on sm 86, 89 and 120; sm 90 has more
COMPILER_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}  # the default from Triton 3.10


# Each takes over half a minute. sm 86 (RTX 30) compiles like sm 89 (RTX 40), and sm 90 is the H100.
@pytest.mark.parametrize(
    "architecture",
    [pytest.param(86, marks=pytest.mark.thorough), 89, pytest.param(90, marks=pytest.mark.thorough), 120],
)
def test_shipped_variants_meet_resource_limits(architecture):
    report = run_python("-m", "benchmarks.kernel.resources", "--sm", architecture, **COMPILER_ENVIRONMENT)
    rows = list(csv.DictReader(report.splitlines()))
    assert {(row["op"], row["pass"]) for row in rows} == set(itertools.product(OPS, ["forward", "backward"]))
    for row in rows:
        assert row["fp_fusion"] == "True", row
        assert int(row["spilled_bytes"]) == 0, row
        assert int(row["shared_bytes"]) <= SHARED_BYTES_PER_BLOCK, row
        assert int(row["registers"]) * int(row["warps"]) * 32 <= REGISTERS_PER_BLOCK, row
        if int(row["vector"]) > 1:
            assert int(row["load_bits"]) == int(row["store_bits"]) == 128, row


@pytest.mark.parametrize("scale", "nsmlx")
@pytest.mark.parametrize("inputs", SHIPPED)
def test_shipped_variants_cover_every_image_size(scale, inputs):
    """The resource limits above therefore hold for every model."""
    name, layout = inputs.split(":")
    dtype, memory_format = getattr(torch, name), torch.contiguous_format if layout == "nchw" else torch.channels_last
    with torch.device("meta"):
        network = sa_yolo.build_model(f"sa-yolo11{scale}")
    compiled = list_simam_variants(dtype, layout, 3)
    for level, channels in network.neck.level_channels.items():
        layer = network.neck.attention[f"p{level}"]
        assert isinstance(layer, SimAMWS)
        for size in range(96, 4097, 32):
            shape = (2, channels, max(96, size * 9 // 512 * 32) >> level, size >> level)
            strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
            for grad_strides in (None, strides):
                assert (
                    plan_simam_launch(shape, strides, grad_strides, dtype.itemsize, layer.grid, True).variant
                    in compiled
                )


OTHER_VARIANTS = """
import torch
from triton.backends.compiler import GPUTarget
from sa_yolo_kernels.compiler import compile_kernel
from sa_yolo_kernels.simam.launch import build_spec
from sa_yolo_kernels.simam.plan import plan_simam_launch

variants = set()
for side, grid in ((13, 1), (200, 1), (16, 2), (200, 4), (19, 9), (2, 3)):
    planes, interleaved = (8 * side * side, side * side, side, 1), (8 * side * side, 1, 8 * side, 8)
    for strides in (planes, interleaved):
        for grad_strides in (None, (0, 0, 0, 0)):
            variants.add(plan_simam_launch((2, 8, side, side), strides, grad_strides, 2, grid, True).variant)
for variant in variants:
    assert compile_kernel(build_spec(variant, torch.float16), GPUTarget("cuda", 89, 32)).asm["cubin"]
print(*sorted({variant.access.name for variant in variants}))
"""


OTHER_BATCH_NORM_VARIANTS = """
import torch
from triton.backends.compiler import GPUTarget
from sa_yolo_kernels.batch_norm_act.launch import build_spec
from sa_yolo_kernels.batch_norm_act.plan import plan_launch
from sa_yolo_kernels.compiler import compile_kernel

inputs = ((3, True, torch.float16), (8, True, torch.float32), (8, False, torch.bfloat16))
for channel_count, channels_last, dtype in inputs:
    for side in (5, 64):
        variant = plan_launch((2, channel_count, side, side), channels_last, dtype.itemsize, 1).variant
        for is_backward in (False, True):
            print(compile_kernel(build_spec(variant, dtype, is_backward), GPUTarget("cuda", 90, 32)).name)
"""


@pytest.mark.thorough
def test_other_batch_norm_variants_compile():
    kernel_names = run_python("-c", OTHER_BATCH_NORM_VARIANTS, **COMPILER_ENVIRONMENT).split()
    assert kernel_names == ["batch_norm_silu_forward", "batch_norm_silu_backward"] * 6


def test_other_simam_variants_compile():
    """The interpreter accepts code that the compiler does not."""
    assert run_python("-c", OTHER_VARIANTS, TRITON_INTERPRET="0").split() == ["INTERLEAVED", "PLANES", "STRIDED"]
