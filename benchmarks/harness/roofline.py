"""A roofline bound: a model's FLOPs at the throughput of one large matrix multiplication."""

from functools import cache

import torch

from benchmarks.harness.timing import DEVICE, ON_GPU, time_interleaved
from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.models.inference_wrapper import compute_model_statistics
from sa_yolo.system import hardware

_REFERENCE_SIDE = 416


def estimate_min_seconds(arch: str, pixels: int) -> float:
    """Return the lower bound on the forward pass's time over `pixels` input pixels on this device."""
    gflops = _count_gflops(arch) * pixels / _REFERENCE_SIDE**2
    return gflops / _measure_peak_gflops()


@cache
def _count_gflops(arch: str) -> float:
    return float(compute_model_statistics(ModelSpec.named(arch), 3, _REFERENCE_SIDE)["gflops"])


@cache
def _measure_peak_gflops() -> float:
    side = 8192 if ON_GPU else 2048
    dtype = torch.bfloat16 if hardware.has_fast_bfloat16(DEVICE.type) else torch.float32
    matrix = torch.rand(side, side, device=DEVICE).to(dtype)
    milliseconds = time_interleaved({"product": lambda: matrix @ matrix}, rounds=8)["product"].min()
    return 2 * side**3 / milliseconds / 1e6
