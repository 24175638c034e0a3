"""The SimAMWS op against eager PyTorch, torch.compile and a plain copy, on SA-YOLOv11s's feature map shapes."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.harness.timing import DEVICE, ON_GPU, Work
from benchmarks.kernel import eager_baselines, op_summary
from benchmarks.kernel.measurement import LAYOUTS, measure_implementations
from benchmarks.kernel.op_summary import COMPILED, FORWARD, FORWARD_BACKWARD
from sa_yolo_kernels import simam_ws
from sa_yolo_kernels.simam.plan import plan_simam_launch

CHANNELS = {2: 128, 3: 128, 4: 256, 5: 512}  # of each level's map
ROUNDS = {"full": 30 if ON_GPU else 9, "quick": 15 if ON_GPU else 4, "tiny": 2}
COMPILE_SECONDS = {"full": 1800, "quick": 18 if ON_GPU else 90, "tiny": 1}

Implementation = Callable[[Tensor], Tensor]


class OpCase(NamedTuple):
    """One input of the op: the feature map at `level` for an input size of `image_size` px."""

    image_size: int
    level: int
    batch: int
    grid: int
    layout: str

    @property
    def shape(self) -> tuple[int, int, int, int]:
        side = self.image_size // 2**self.level
        return self.batch, CHANNELS[self.level], side, side


def list_cases(effort: str) -> list[OpCase]:
    """Return the cases, those of the default training first, because compilation has a time limit."""
    if effort == "tiny":
        return [OpCase(96, 3, 1, 3, "channels_last")]
    if effort == "quick" and ON_GPU:  # the default training's maps, and maps large enough to be limited by bandwidth
        inputs = [(416, 3, 8), (640, 3, 64), (416, 4, 8), (416, 5, 8), (640, 4, 64), (640, 5, 64)]
        return [OpCase(*values, 3, "channels_last") for values in inputs] + [OpCase(640, 3, 64, 3, "nchw")]
    sizes, levels, batches, grids = (416, 640), (3, 4, 5), (1, 8, 64), (3, 1, 2, 4)
    selected = [OpCase(*values) for values in itertools.product(sizes, levels, batches, grids, LAYOUTS)]
    # These slices are too large for registers, so the kernel streams them.
    selected += [OpCase(640, 2, batch, 1, layout) for batch in (8, 64) for layout in LAYOUTS]
    if effort == "quick":
        selected = [
            case for case in selected if case.grid == 3 or (case.grid == 1 and case.level <= 3 and case.batch == 8)
        ]
    if not ON_GPU:  # a CPU takes seconds for each call on the largest
        selected = [case for case in selected if case.batch < 64 or (effort == "full" and case.image_size == 416)]
    return sorted(selected, key=lambda case: (case.grid != 3, case.batch != 8, case.layout, case.image_size))


def build_implementations(grid: int, backend: str, with_compiler: bool) -> dict[str, Implementation]:
    """Return the fused op and its baselines, by name."""
    implementations: dict[str, Implementation] = {
        "sa_yolo": partial(simam_ws, grid=grid, backend=backend),
        "eager": partial(eager_baselines.simam_ws_indexed, grid=grid),
        "eager_split": partial(eager_baselines.simam_ws_split, grid=grid),
    }
    if with_compiler:
        torch.compiler.reset()
        for name, implementation in {
            "by_splitting": eager_baselines.simam_ws_split,
            "all_at_once": eager_baselines.simam_ws_vectorized,
        }.items():
            compiled = torch.compile(implementation, fullgraph=True, dynamic=False)
            implementations[f"{COMPILED}_{name}"] = partial(compiled, grid=grid)
    return implementations


def compute_gradient(implementation: Implementation, x: Tensor, grad: Tensor) -> Tensor:
    """Run forward and backward, and return the gradient of `x`."""
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(implementation(leaf), leaf, grad)[0]


def check_results(implementations: dict[str, Implementation], x: Tensor, grad: Tensor, grid: int) -> None:
    """Compare each implementation's result on the first image with the paper's formula in float64."""
    reference = partial(eager_baselines.simam_ws_indexed, grid=grid)
    assert_close = partial(torch.testing.assert_close, rtol=0.05, atol=0.05)
    expected = reference(x[:1].double())
    leaf = x.detach().requires_grad_()  # as in `compute_gradient`, so that a compiled form builds only one graph
    for implementation in implementations.values():
        assert_close(implementation(leaf).detach()[:1].double(), expected)
    expected_gradient = compute_gradient(reference, x[:1].double(), grad[:1].double())
    assert_close(compute_gradient(implementations["sa_yolo"], x, grad)[:1].double(), expected_gradient)


def measure_case(
    case: OpCase, implementations: dict[str, Implementation], dtype: torch.dtype, rounds: int
) -> list[Row]:
    """Return a row for each pass, clock and implementation."""
    x = torch.randn(case.shape, device=DEVICE).to(dtype, memory_format=LAYOUTS[case.layout])
    grad = torch.randn_like(x)
    check_results(implementations, x, grad, case.grid)

    # Without gradients a compiled form would compile again, and no target compares that pass.
    forward: dict[str, Work] = {
        name: partial(implementation, x)
        for name, implementation in implementations.items()
        if not name.startswith(COMPILED)
    }
    forward_backward: dict[str, Work] = {
        name: partial(compute_gradient, implementation, x, grad) for name, implementation in implementations.items()
    }
    forward["copy"] = x.clone
    forward_backward["copy"] = lambda: (
        x.clone(),
        x + grad,
    )  # backward reads two maps and writes one, as an addition does

    tile = plan_simam_launch(x.shape, x.stride(), None, dtype.itemsize, case.grid, True).variant.tile
    labels = case._asdict() | {
        "shape": "x".join(map(str, case.shape)),
        "dtype": str(dtype).removeprefix("torch."),
        "input_mb": x.nbytes / 2**20,
        "streams": ON_GPU and tile.stream,
    }
    rows = []
    for direction, works in {FORWARD: forward, FORWARD_BACKWARD: forward_backward}.items():
        rows += measure_implementations(works, rounds, labels | {"pass": direction})
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--dtype", default="bfloat16" if ON_GPU else "float32")
    parser.add_argument("--backend", default="auto", choices=("auto", "triton", "torch"))
    parser.add_argument("--compile-seconds", type=float, help="torch.compile is left out of the cases after this time")
    parser.add_argument("--seconds", type=float, default=math.inf, help="no new case starts after this time")
    parser.add_argument("--cases", type=int, help="the maximum number of cases")
    options = parser.parse_args(arguments)
    if options.compile_seconds is None:
        options.compile_seconds = COMPILE_SECONDS[options.effort]

    report = BenchmarkReport("op", options)
    started = time.perf_counter()
    rows: list[Row] = []
    for case in list_cases(options.effort)[: options.cases]:
        elapsed = time.perf_counter() - started
        if rows and elapsed > options.seconds:
            print(f"--seconds has elapsed, so the cases from {case} on are skipped.")
            break
        implementations = build_implementations(
            case.grid, options.backend, with_compiler=elapsed < options.compile_seconds
        )
        try:
            rows += measure_case(case, implementations, getattr(torch, options.dtype), ROUNDS[options.effort])
        except torch.OutOfMemoryError:
            print(f"Skipped, out of memory: {case}")
        report.save(rows, op_summary.build_tables(rows))
    op_summary.plot_results(report.plot_path, rows)
    report.finish(rows, op_summary.build_tables(rows))


if __name__ == "__main__":
    main()
