"""Table 5 of the SA-YOLOv11s paper: what attention adds to YOLO11s's latency and memory in inference."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import sa_yolo
from benchmarks.harness import timing
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser, get_device_name
from benchmarks.harness.timing import DEVICE, ON_GPU, Work
from benchmarks.kernel.eager_baselines import EagerSimAMWS
from sa_yolo.drawing.plotting import open_figure
from sa_yolo.system import hardware
from sa_yolo_kernels import SimAMWS

BASELINE = "no attention"
ROUNDS = {"full": 400 if ON_GPU else 160, "quick": 50 if ON_GPU else 20, "tiny": 2}  # at batch 1


def list_attention_layers(backend: str) -> dict[str, Callable[[], nn.Module]]:
    """Return, for each row of the table, the factory of the layer that follows each of the neck's feature maps."""
    return {
        BASELINE: nn.Identity,
        "no attention, again": nn.Identity,  # its difference measures the noise
        "SimAM eager": partial(EagerSimAMWS, grid=1),
        "SimAMWS eager": partial(EagerSimAMWS, grid=3),
        "SimAMWS sa_yolo": partial(SimAMWS, backend=backend),
    }


@torch.inference_mode()
def measure_model(arch: str, batch: int, image_size: int, backend: str, rounds: int) -> list[Row]:
    """Return a row for each clock and attention layer."""
    half = hardware.has_fast_bfloat16(DEVICE.type)
    layout = hardware.select_memory_format(DEVICE.type, half)
    network = sa_yolo.build_model(arch, 1).fuse().to(DEVICE, memory_format=layout)
    images = torch.rand(batch, 3, image_size, image_size, device=DEVICE).contiguous(memory_format=layout)

    def run_variant(variant: nn.Module) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=half, cache_enabled=False):
            return variant(images).boxes

    works: dict[str, Work] = {}
    for name, make_layer in list_attention_layers(backend).items():
        # The variants share their weights, so that memory placement cannot favour one.
        shared = {id(parameter): parameter for parameter in network.parameters()}
        variant = copy.deepcopy(network, memo=shared)
        variant.neck.attention.update({level: make_layer() for level in variant.neck.attention})
        works[name] = partial(run_variant, variant)

    timings = timing.time_by_each_clock(works, rounds)
    resident_mb = (sum(parameter.nbytes for parameter in network.parameters()) + images.nbytes) / 2**20
    peaks = {name: resident_mb + timing.measure_peak_megabytes(work) for name, work in works.items()}
    setting = {"arch": arch, "batch": batch, "image_size": image_size, "dtype": "bfloat16" if half else "float32"}
    rows = []
    for clock, by_model in timings.items():
        for name, times in by_model.items():
            latency = timing.compute_percentiles(times) | _summarize_added_latency(times / by_model[BASELINE])
            memory = {"peak_mb": peaks[name], "added_memory_percent": 100 * (peaks[name] / peaks[BASELINE] - 1)}
            rows.append(setting | {"clock": clock, "model": name} | latency | memory)
    return rows


def _summarize_added_latency(ratios: np.ndarray) -> Row:
    """Return the median added latency in percent, with its 95% bootstrap interval."""
    percents = 100 * (ratios - 1)
    resampled = np.random.default_rng(0).choice(percents, (2000, len(percents)))
    low, high = np.percentile(np.median(resampled, axis=1), (2.5, 97.5)).tolist()
    return {"added_latency_percent": float(np.median(percents)), "added_low": low, "added_high": high}


def _format_table_row(row: Row) -> Row:
    return {
        "model": row["model"],
        "batch": row["batch"],
        "clock": row["clock"],
        "ms": row["p50_ms"],
        "added % (95% interval)": "{added_latency_percent:+.1f} ({added_low:+.1f} to {added_high:+.1f})".format(**row),
        "peak MB": "{peak_mb:.1f} ({added_memory_percent:+.1f}%)".format(**row),
    }


def plot_results(path: Path, rows: list[Row]) -> None:
    """Plot the added latency and the peak memory, for each batch size and clock."""
    settings = list(dict.fromkeys((row["batch"], row["clock"]) for row in rows))
    with open_figure(path, (10, 2.4 * len(settings) + 0.5)) as figure:
        figure.suptitle(f"{rows[0]['arch']} at {rows[0]['image_size']} px on {get_device_name()}")
        grid = figure.subplots(len(settings), 2, squeeze=False, sharey=True)
        for (latency, memory), (batch, clock) in zip(grid, settings, strict=True):
            panel_rows = [row for row in reversed(rows) if (row["batch"], row["clock"]) == (batch, clock)]
            names = [row["model"] for row in panel_rows]
            added = [row["added_latency_percent"] for row in panel_rows]
            intervals = np.array([(row["added_low"], row["added_high"]) for row in panel_rows])
            latency.barh(names, added, xerr=np.abs(intervals.T - added))
            latency.set_xlabel(f"added latency, % (batch {batch}, {clock}; 95% interval)")
            bars = memory.barh(names, [row["peak_mb"] for row in panel_rows])
            memory.bar_label(bars, fmt="%.1f")
            memory.set_xlabel(f"peak MB (batch {batch})")


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--image-size", type=int, default=416)
    parser.add_argument("--backend", default="auto", choices=("auto", "triton", "torch"))
    options = parser.parse_args(arguments)
    report = BenchmarkReport("model_cost", options)
    rounds = ROUNDS[options.effort]
    if options.effort == "tiny":
        rows = measure_model("yolo11n", 1, 96, options.backend, rounds)
    else:
        rows = measure_model("yolo11s", 1, options.image_size, options.backend, rounds)
        rows += measure_model("yolo11s", 8, options.image_size, options.backend, rounds // 4)
    plot_results(report.plot_path, rows)
    title = "What attention adds to {arch} at {image_size} px in {dtype}".format(**rows[0])
    report.finish(rows, {title: [_format_table_row(row) for row in rows]})


if __name__ == "__main__":
    main()
