"""Fused batch norm with SiLU against eager PyTorch and torch.compile: latency and memory of forward plus backward."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sa_yolo
from benchmarks.harness.report import BenchmarkReport, Row, Tables, build_argument_parser
from benchmarks.harness.timing import DEVICE, ON_GPU, Work
from benchmarks.kernel.measurement import LAYOUTS, measure_implementations
from sa_yolo_kernels import batch_norm_silu
from sa_yolo_kernels.backends import find_unmet_requirement

MODEL = "sa-yolo11s"
ROUNDS = {"full": 30, "quick": 10, "tiny": 2}
COMPILE_SECONDS = {"full": 600, "quick": 12, "tiny": 0}
MAX_RELATIVE_ERROR = 0.02  # rounding to bfloat16 accounts for about 0.003

Shape = tuple[int, ...]
Implementation = Callable[[Tensor, nn.BatchNorm2d], Tensor]


class Layer(NamedTuple):
    x: Tensor
    grad: Tensor
    norm: nn.BatchNorm2d


def list_layer_shapes(batch_size: int, height: int, width: int) -> list[Shape]:
    """Return the input shape of each of MODEL's batch norms that SiLU follows."""
    return [(batch_size, channels, height // stride, width // stride) for channels, stride in _trace_layers()]


@cache
def _trace_layers() -> list[tuple[int, int]]:
    """Return each such layer's channel count and stride, from one forward pass on a small image."""
    image_size = 64
    outputs: list[Tensor] = []
    model = sa_yolo.build_model(MODEL).eval()
    for module in model.modules():
        has_norm = isinstance(getattr(module, "norm", None), nn.BatchNorm2d)
        if has_norm and isinstance(getattr(module, "activation", None), nn.SiLU):
            module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with torch.no_grad():
        model(torch.zeros(1, 3, image_size, image_size))
    return [(output.shape[1], image_size // output.shape[2]) for output in outputs]


def list_cases(effort: str) -> dict[str, list[Shape]]:
    """Return the layer shapes of each case by name. Single layers come first, because only they are compiled."""
    layers = [(8, 128, 32, 52), (32, 64, 160, 160), (4, 512, 8, 13), (8, 256, 24, 40), (32, 32, 320, 320)]
    model_inputs = [(4, 256, 416), (8, 384, 640)]
    if effort == "tiny":
        layers, model_inputs = [(2, 16, 8, 13)], []
    elif not ON_GPU:  # a CPU takes seconds per call on the others
        layers, model_inputs = [shape for shape in layers if shape[0] <= 8], model_inputs[:1]
    elif effort == "full":
        model_inputs.append((32, 640, 640))
    cases: dict[str, list[Shape]] = {"x".join(map(str, shape)): [shape] for shape in layers}
    for batch_size, height, width in model_inputs:
        cases[f"{MODEL}, batch {batch_size}, {width}x{height}"] = list_layer_shapes(batch_size, height, width)
    return cases


def apply_eager(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    return F.silu(norm(x))


def create_layer(shape: Shape, dtype: torch.dtype, layout: str) -> Layer:
    x = torch.empty(shape, dtype=dtype, device=DEVICE, memory_format=LAYOUTS[layout]).normal_(1, 2)
    return Layer(x, torch.randn_like(x), nn.BatchNorm2d(shape[1], device=DEVICE))


def run_layers(implementation: Implementation, layers: list[Layer]) -> list[Tensor]:
    """Run every forward pass and then every backward pass, as a training step does. Return outputs and gradients."""
    inputs = [layer.x.detach().requires_grad_() for layer in layers]
    outputs = [implementation(x, layer.norm) for x, layer in zip(inputs, layers, strict=True)]
    parameters = [parameter for layer in layers for parameter in (layer.norm.weight, layer.norm.bias)]
    gradients = torch.autograd.grad(outputs, [*inputs, *parameters], [layer.grad for layer in layers])
    return [*(output.detach() for output in outputs), *gradients]


def copy_layers(layers: list[Layer]) -> list[tuple[Tensor, Tensor]]:
    """Read each input and write each output once, which is the lower bound of memory traffic."""
    return [(layer.x.clone(), layer.x + layer.grad) for layer in layers]


def check_results(implementation: Implementation, layer: Layer) -> None:
    """Raise a ValueError if `form`'s output or gradients differ from float64."""
    reference = Layer(layer.x.double(), layer.grad.double(), copy.deepcopy(layer.norm).double())
    names = ("output", "input gradient", "weight gradient", "bias gradient")
    for name, actual, expected in zip(
        names, run_layers(implementation, [layer]), run_layers(apply_eager, [reference]), strict=True
    ):
        error = ((actual - expected).norm() / expected.norm()).item()
        if not error <= MAX_RELATIVE_ERROR:
            raise ValueError(f"The {name} for shape {tuple(layer.x.shape)} has a relative error of {error:.3g}.")


def measure_case(name: str, layers: list[Layer], use_compiler: bool, rounds: int) -> list[Row]:
    """Check the fused op on the first layer, then time each form on all layers."""
    check_results(batch_norm_silu, layers[0])
    implementations: dict[str, Implementation] = {"sa_yolo": batch_norm_silu, "eager": apply_eager}
    if use_compiler:
        torch.compiler.reset()
        implementations["compiled"] = torch.compile(apply_eager, fullgraph=True, dynamic=False)
    works: dict[str, Work] = {
        implementation_name: partial(run_layers, implementation, layers)
        for implementation_name, implementation in implementations.items()
    }
    works["copy"] = partial(copy_layers, layers)
    labels = {"case": name, "layer_count": len(layers), "input_mb": sum(layer.x.nbytes for layer in layers) / 2**20}
    return measure_implementations(works, rounds, labels)


def build_tables(rows: list[Row]) -> Tables:
    """Pivot `rows` to one column per form, and add the fused op's speedups."""
    latencies: dict[tuple[str, str], Row] = defaultdict(dict)
    peaks: dict[str, Row] = defaultdict(dict)
    for row in rows:
        latencies[row["case"], row["clock"]][row["form"]] = row["p50_ms"]
        peaks[row["case"]][row["form"]] = row["peak_mb"]
    latency_table = []
    for (case, clock), times in latencies.items():
        speedups = {
            f"speedup over {implementation}": times[implementation] / times["sa_yolo"]
            for implementation in ("eager", "compiled")
            if implementation in times
        }
        latency_table.append({"case": case, "clock": clock} | times | speedups)
    return {
        "Batch norm with SiLU, forward and backward: median milliseconds": latency_table,
        "Batch norm with SiLU, forward and backward: peak MB": [
            {"case": case} | implementations for case, implementations in peaks.items()
        ],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--dtype", default="bfloat16" if ON_GPU else "float32", choices=("bfloat16", "float16", "float32")
    )
    parser.add_argument("--layout", default="channels_last", choices=LAYOUTS)
    parser.add_argument("--compile-seconds", type=float, help="cases that start after this time omit torch.compile")
    options = parser.parse_args(arguments)
    if options.compile_seconds is None:
        options.compile_seconds = COMPILE_SECONDS[options.effort]
    dtype = getattr(torch, options.dtype)
    backend = "torch" if find_unmet_requirement(DEVICE, dtype) else "triton"
    settings = {"dtype": options.dtype, "layout": options.layout, "backend": backend}

    report = BenchmarkReport("batch_norm", options)
    cases = list_cases(options.effort)
    start_time = time.perf_counter()
    rows: list[Row] = []
    for name, shapes in cases.items():
        use_compiler = len(shapes) == 1 and time.perf_counter() - start_time < options.compile_seconds
        try:
            layers = [create_layer(shape, dtype, options.layout) for shape in shapes]
            rows += [settings | row for row in measure_case(name, layers, use_compiler, ROUNDS[options.effort])]
        except torch.OutOfMemoryError:
            print(f"Skipped {name}: out of GPU memory.")
        report.save(rows, build_tables(rows))
    report.finish(rows, build_tables(rows))


if __name__ == "__main__":
    main()
