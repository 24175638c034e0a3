"""Epoch time of SA-YOLOv11s, including validation and checkpointing, against Ultralytics' plain YOLO11s."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import sa_yolo
from benchmarks.harness import baseline, inputs, runner, threads
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport, Row, Tables, build_argument_parser
from benchmarks.harness.timer import Timer
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.synthetic import write_scenes

PROJECTED_EPOCHS = 150
DEFAULTS = "defaults"
EAGER = "eager"
BASELINE_COMPILED = "tuned and compiled"


def list_sa_yolo_variants(on_gpu: bool, effort: str) -> dict[str, dict[str, Any]]:
    """Return the arguments of `fit` for each sa_yolo variant."""
    variants: dict[str, dict[str, Any]] = {DEFAULTS: {}}
    if on_gpu:
        variants[EAGER] = {"cuda_graphs": False}
    if effort == "full" and not on_gpu:
        variants["square frames"] = {"augmentation": {"plain_epochs": 0, "square": True}}  # as the baseline
    return variants


def list_baseline_variants(on_gpu: bool, effort: str) -> dict[str, dict[str, Any]]:
    """Return the baseline's variants, its defaults first. On a CPU it has neither half precision nor channels-last."""
    tuned = {"cache": "ram", "deterministic": False, "channels_last": on_gpu}
    variants = {DEFAULTS: {}, "tuned": tuned}
    if effort == "full":
        variants[BASELINE_COMPILED] = tuned | {"compile": "reduce-overhead" if on_gpu else True}
    return variants


def train_sa_yolo(timer: Timer, data: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A worker function: train with sa_yolo, and time each epoch."""
    from benchmarks.harness.epoch_timer import EpochTimer

    threads.apply_cli_process_settings()
    epoch_timer = EpochTimer(timer)
    run = sa_yolo.fit(data, callbacks=[epoch_timer], **settings)
    scores = [epoch.get("val/map50") for epoch in run.history]
    return {"train_loss": run.history[-1]["train/loss"], "epoch_pixels": epoch_timer.epoch_pixels, "map50": scores}


def build_cases(
    options: argparse.Namespace, data: Path, temporary_directory: Path, on_gpu: bool
) -> list[runner.BenchmarkCase]:
    """Return all cases. Mosaic stays on in each, as it does for most of a real run."""
    sa_yolo_settings = {
        "arch": f"sa-yolo11{options.scale}",
        "epochs": options.epochs,
        "augmentation": {"plain_epochs": 0},
    }
    sa_yolo_settings |= {
        "image_size": options.image_size,
        "batch_size": options.batch_size,
        "repeats": 1,
        "pretrained": "none",
    }
    baseline_settings = {
        "epochs": options.epochs,
        "imgsz": options.image_size,
        "batch": options.batch_size,
        "close_mosaic": 0,
    }

    variants = list_sa_yolo_variants(on_gpu, options.effort)
    if options.config:
        variants = {options.config: {"config": options.config}}
    cases = []
    for name, overrides in variants.items():
        settings = sa_yolo_settings | overrides | {"out": temporary_directory / f"run-{len(cases)}"}
        cases.append(runner.BenchmarkCase(SA_YOLO, name, train_sa_yolo, {"data": data, "settings": settings}))
    if not options.config and runner.is_baseline_enabled(options):
        for name, overrides in list_baseline_variants(on_gpu, options.effort).items():
            settings = baseline_settings | overrides | {"project": temporary_directory / f"run-{len(cases)}"}
            arguments = {"arch": f"yolo11{options.scale}", "data": data, "settings": settings}
            cases.append(runner.BenchmarkCase(ULTRALYTICS, name, baseline.train_model, arguments))
    return cases


def summarize_result(result: runner.BenchmarkResult) -> Row:
    """Return a result row. Start-up is all time outside steady-state epochs: imports, caches, compilation, teardown."""
    epoch = result.compute_median_seconds()
    start_up = result.measurements["total_seconds"] - epoch * len(result.measurements["iterations"])
    projected = start_up + PROJECTED_EPOCHS * epoch
    row = result.build_row(epoch_s=epoch, start_up_s=start_up, projected_s=projected)
    return row | {
        "train_loss": result.measurements.get("train_loss"),
        "background_s": result.measurements["background_seconds"],
    }


def tabulate_results(results: list[runner.BenchmarkResult], options: argparse.Namespace) -> tuple[list[Row], Tables]:
    """Return the CSV's rows and the tables to show."""
    from benchmarks.harness import roofline  # it imports torch, which must count in a worker's start-up

    rows = [summarize_result(result) for result in results]
    for row, result in zip(rows, results, strict=True):
        if result.case.side == SA_YOLO:  # the backward pass has twice the forward's FLOPs
            pixels = result.measurements["epoch_pixels"]
            row["limit_epoch_s"] = 3 * roofline.estimate_min_seconds(f"sa-yolo11{options.scale}", pixels)
    source = options.data.name if options.data else "synthetic scenes"
    tables = {
        f"Training on {source}, at {options.image_size} px and batch {options.batch_size}": rows,
        "Speedup over the baseline, for one epoch": runner.compute_speedups(rows, "epoch_s"),
        f"The same over {PROJECTED_EPOCHS} epochs, with start-up": runner.compute_speedups(rows, "projected_s"),
    }
    setting = {"data": source, "scale": options.scale, "size": options.image_size, "batch": options.batch_size}
    return [row | setting for row in rows], tables


def write_data(options: argparse.Namespace, directory: Path) -> None:
    """Write the dataset. The user's is copied, because the baseline writes caches next to the labels."""
    is_tiny = options.effort == "tiny"
    if options.data:
        inputs.copy_as_yolo(
            read_dataset(options.data), directory, images_per_split=8 if is_tiny else options.image_count
        )
    else:
        write_scenes(directory, 10 if is_tiny else 350)


def main(arguments: list[str] | None = None) -> None:
    from benchmarks.harness import timing  # it imports torch, which must count in a worker's start-up

    parser = build_argument_parser(__doc__)
    runner.add_options(parser)
    parser.add_argument("--data", type=Path, help="a dataset with a val split; by default synthetic scenes")
    parser.add_argument("--photos", dest="image_count", type=int, help="the maximum images per split of --data")
    parser.add_argument("--scale", default="s", choices="nsmlx")
    parser.add_argument("--image-size", type=int, default=416)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3, help="the first only warms up")
    parser.add_argument("--config", help="time only this sa_yolo recipe, such as paper-a")
    options = parser.parse_args(arguments)
    if options.epochs < 2:
        parser.error(f"--epochs must be at least 2, because the first is a warm-up; got {options.epochs}")
    report = BenchmarkReport(f"training_{options.image_size}", options)
    if options.effort == "tiny":
        vars(options).update(scale="n", image_size=64, batch_size=8, epochs=2)

    with tempfile.TemporaryDirectory() as temporary_directory:
        data = Path(temporary_directory, "data")
        write_data(options, data)
        cases = build_cases(options, data, Path(temporary_directory), timing.ON_GPU)
        results: list[runner.BenchmarkResult] = []
        for results in runner.run_incrementally(cases, options):
            report.save(*tabulate_results(results, options))

    report.finish(*tabulate_results(results, options))
    runner.require_all_finished(cases, results)


if __name__ == "__main__":
    main()
