"""Mask accuracy of trained runs, and of an Ultralytics baseline that trains from scratch for a given CPU time.

One evaluator scores all of them on the same images. With the same --out, finished baseline runs are reused.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.accuracy import masks_baseline
from benchmarks.accuracy.comparison import DATA, format_summary
from benchmarks.harness import baseline, inputs
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.metrics import Evaluation, evaluate_detections
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.inference.runtimes import open_runtime
from sa_yolo.studies.directory import compute_dataset_digest
from sa_yolo.studies.results import summarise_paired
from sa_yolo.training.recorder import BEST_CHECKPOINT

_METRIC_KEYS = {
    "mask mAP50": "mask_map50",
    "mask mAP50-95": "mask_map50_95",
    "mask IoU": "mask_iou",
    "area error": "area_error",
    "box mAP50": "map50",
    "recall": "recall",  # the IoU and the area error cover only this fraction of the objects
}


def evaluate_run(directory: Path, dataset: DetectionDataset, split: str) -> Row:
    """Evaluate a run directory of `sa-yolo fit`. As in `validate`, thresholds are fitted again on val."""
    runtime = open_runtime(directory / BEST_CHECKPOINT)
    metadata = runtime.metadata
    images = dataset.remap_classes(metadata.class_names).splits[split]
    thresholds = metadata.class_thresholds if split == "test" else None
    detections, _ = detect_images(runtime, images)
    return _select_metrics(
        evaluate_detections(images, detections, metadata.class_names, thresholds, masks=metadata.has_masks)
    )


def iterate_baseline_rows(options: argparse.Namespace, dataset: DetectionDataset, output: Path) -> Iterator[Row]:
    """Train and evaluate the baseline for each seed. Its thresholds are fitted on val, as sa_yolo's are."""
    root = output / compute_dataset_digest(dataset)[:8]
    if not (root / DATA / "data.yaml").exists():
        inputs.copy_as_yolo(dataset, root / DATA, with_polygons=True)
    settings = {"imgsz": options.image_size, "batch": options.batch_size} | dict(options.baseline_settings)
    name = "_".join([options.baseline, *(f"{key}={value}" for key, value in settings.items())])
    for seed in range(options.seeds):
        directory = root / name / f"{options.baseline_seconds:g}s-seed-{seed}"
        print(f"Baseline run {directory}", flush=True)
        cost = masks_baseline.train_within_budget(
            options.baseline, root / DATA, directory, options.baseline_seconds, settings | {"seed": seed}
        )
        thresholds = None
        for split in dict.fromkeys(["val", options.split]):
            images = dataset.splits[split]
            detections = masks_baseline.detect_split(root / DATA, directory, settings, split, images)
            evaluation = evaluate_detections(images, detections, dataset.class_names, thresholds, masks=True)
            thresholds = evaluation.class_thresholds
        yield {"model": options.baseline, "run": str(directory)} | _select_metrics(evaluation) | cost


def summarize_rows(rows: list[Row]) -> list[Row]:
    """Return each model's mean and standard deviation over its runs, for each value that any of them has."""
    summaries = []
    for model in dict.fromkeys(row["model"] for row in rows):
        model_rows = [row for row in rows if row["model"] == model]
        summary = {"model": model, "runs": len(model_rows)}
        for key in _METRIC_KEYS:
            if any(row[key] is not None for row in model_rows):
                values = {index: np.nan if row[key] is None else row[key] for index, row in enumerate(model_rows)}
                summary[key] = format_summary(key, summarise_paired(values, {}))
        summaries.append(summary)
    return summaries


def _select_metrics(evaluation: Evaluation) -> Row:
    return {title: evaluation.metrics.get(key) for title, key in _METRIC_KEYS.items()}


def _parse_setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, yaml.safe_load(value)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_argument_parser(__doc__, has_efforts=False)
    add = parser.add_argument
    add("data", type=Path, help="a dataset with polygons and splits, which are evaluated unchanged")
    add("--runs", nargs="+", action="append", default=[], metavar="NAME DIRECTORY", help="a model's runs; repeatable")
    add("--split", choices=("test", "val"), default="test")
    add("--baseline-seconds", type=float, help="train the baseline for this many CPU seconds per seed")
    add("--baseline", default="yolo11s-seg", metavar="ARCH")
    add("--baseline-settings", nargs="+", type=_parse_setting, default=[], metavar="KEY=VALUE", help="its arguments")
    add("--image-size", type=int, default=320, help="of the baseline")
    add("--batch-size", type=int, default=8, help="of the baseline")
    add("--seeds", type=int, default=3, help="of the baseline")
    options = parser.parse_args(arguments)
    if any(len(group) < 2 for group in options.runs) or not (options.runs or options.baseline_seconds):
        parser.error("give --runs NAME DIRECTORY [DIRECTORY ...], or --baseline-seconds")
    if options.baseline_seconds and not baseline.is_installed():
        parser.error(baseline.MISSING_MESSAGE)
    dataset = read_dataset(options.data)
    for split in ("train", "val", options.split) if options.baseline_seconds else (options.split,):
        if not any(image.instances.has_masks.any() for image in dataset.splits[split]):
            parser.error(f"{options.data} has no polygon in its {split} split")

    report = BenchmarkReport("masks", options)
    rows = [
        {"model": name, "run": directory} | evaluate_run(Path(directory), dataset, options.split)
        for name, *directories in options.runs
        for directory in directories
    ]
    if options.baseline_seconds:
        rows += iterate_baseline_rows(options, dataset, report.directory)
    tables = {"Runs": rows, f"On the {options.split} split": summarize_rows(rows)}
    report.finish([row | {"split": options.split} for row in rows], tables)


if __name__ == "__main__":
    main()
