"""Compile the kernels without a GPU, and print each variant's resource usage as CSV."""

import argparse
import csv
import itertools
import math
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from sa_yolo_kernels.batch_norm_act import launch as batch_norm_launch
from sa_yolo_kernels.batch_norm_act.plan import BatchNormVariant, plan_launch
from sa_yolo_kernels.compiler import compile_kernel
from sa_yolo_kernels.simam import launch as simam_launch
from sa_yolo_kernels.simam.plan import SimAMVariant, plan_simam_launch

# The types and layouts in which the shipped models run on a GPU: see `hardware.memory_format`.
SHIPPED = ["bfloat16:channels_last", "float16:channels_last", "float32:nchw"]
OPS = ["simam_ws", "batch_norm_silu"]
_THREADS_PER_WARP = 32


class CompileJob(NamedTuple):
    """One binary. It holds a variant and not a `KernelSpec`, which cannot be pickled for a worker process."""

    variant: SimAMVariant | BatchNormVariant
    is_backward: bool
    dtype: torch.dtype
    architecture: int


def list_simam_variants(dtype: torch.dtype, layout: str, grid: int) -> list[SimAMVariant]:
    """Return the forward and backward variants of SimAMWS for every image size."""
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    x = torch.empty((8, 128, 52, 52), dtype=dtype, device="meta", memory_format=memory_format)
    forward = plan_simam_launch(x.shape, x.stride(), None, dtype.itemsize, grid, True)
    backward = plan_simam_launch(x.shape, x.stride(), x.stride(), dtype.itemsize, grid, True)
    return [*forward.variant.list_family(), *backward.variant.list_family()]


def list_batch_norm_variants(dtype: torch.dtype, layout: str) -> list[BatchNormVariant]:
    """Return the variants for every image size: a small tensor with an odd pixel count, and a large tensor."""
    shapes = [(2, 128, 13, 13), (8, 128, 52, 52)]
    return [plan_launch(shape, layout == "channels_last", dtype.itemsize, 1).variant for shape in shapes]


def measure_resources(job: CompileJob) -> dict[str, object]:
    """Compile one variant for one dtype and GPU architecture, and return its resource usage."""
    variant, is_backward, dtype, architecture = job
    if isinstance(variant, SimAMVariant):
        spec = simam_launch.build_spec(variant, dtype)
        columns = {"access": variant.access.name.lower(), "span": variant.span}
    else:
        spec = batch_norm_launch.build_spec(variant, dtype, is_backward)
        columns = {"access": "interleaved" if variant.channels_last else "planes"}
    started = time.perf_counter()
    kernel = compile_kernel(spec, GPUTarget("cuda", architecture, _THREADS_PER_WARP))
    seconds = time.perf_counter() - started

    with tempfile.TemporaryDirectory() as directory:
        binary = Path(directory, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", binary], text=True)
        code = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True, stderr=subprocess.DEVNULL)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    instructions_per_thread = len(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?!NOP)[@A-Z]", code))
    instructions = instructions_per_thread * variant.tile.warps * _THREADS_PER_WARP
    return {
        "sm": architecture,
        "op": kernel.name.rpartition("_")[0],
        "pass": "backward" if is_backward else "forward",
        "dtype": str(dtype).removeprefix("torch."),
        **columns,
        "vector": variant.vector,
        **variant.tile._asdict(),
        "registers": used["REG"],
        "spilled_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "load_bits": _find_widest_access(kernel.asm["ptx"], "ld"),
        "store_bits": _find_widest_access(kernel.asm["ptx"], "st"),
        "fp_fusion": kernel.metadata.enable_fp_fusion,
        "instructions_per_element": round(instructions / math.prod(variant.tile[:3]), 1),
        "compile_seconds": round(seconds, 2),
    }


def _find_widest_access(ptx: str, operation: str) -> int:
    """Return the bit width of the widest global load or store, as in `ld.global.v4.b32`."""
    accesses = re.findall(rf"{operation}\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return max(int(count or 1) * int(bits) for count, bits in accesses)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[86, 89, 90, 120])
    parser.add_argument("--inputs", nargs="+", default=SHIPPED, metavar="DTYPE:LAYOUT")
    parser.add_argument("--grids", type=int, nargs="+", default=[3])
    parser.add_argument("--ops", nargs="+", default=OPS, choices=OPS)
    options = parser.parse_args(arguments)
    jobs = []
    for name, grid, architecture in itertools.product(options.inputs, options.grids, options.sm):
        type_name, layout = name.split(":")
        dtype = getattr(torch, type_name)
        if "simam_ws" in options.ops:
            for variant in list_simam_variants(dtype, layout, grid):
                jobs.append(CompileJob(variant, variant.grad_access is not None, dtype, architecture))
        if "batch_norm_silu" in options.ops:
            for variant, is_backward in itertools.product(list_batch_norm_variants(dtype, layout), (False, True)):
                jobs.append(CompileJob(variant, is_backward, dtype, architecture))
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(measure_resources, dict.fromkeys(jobs)))
    writer = csv.DictWriter(sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
