"""Defect AP50, and recall at a fixed false positive rate, for several runs' best checkpoints and their mean."""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.core.instances import Instances
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.matching import LOOSE_MATCH_IOU, MatchResults, match_split
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.inference.runtimes import open_runtime
from sa_yolo.io.tables import format_text_table
from sa_yolo.training.recorder import BEST_CHECKPOINT, HISTORY_FILE

FALSE_POSITIVES_PER_100_IMAGES = 50


def compute_recall_at(outcomes: MatchResults, defects: Sequence[int], max_false_positives: float) -> float:
    """Return the defect recall at the lowest shared threshold with at most `max_false_positives`."""
    is_defect = np.isin(outcomes.labels, defects)
    scores = outcomes.scores[is_defect]
    is_true_positive = outcomes.is_true_positive[is_defect]
    false_scores = np.sort(scores[~is_true_positive])[::-1]
    first_excess_score = false_scores[int(max_false_positives) :].max(initial=-1)
    return (is_true_positive & (scores > first_excess_score)).sum() / np.isin(outcomes.true_labels, defects).sum()


def compute_metrics(dataset: DetectionDataset, split: str, detections: Sequence[Instances]) -> dict[str, float]:
    """Return mAP, defect AP50 and recall. Defects are the classes in `split` that are not equipment."""
    images = dataset.splits[split]
    evaluation = evaluate_detections(images, detections, dataset.class_names)
    by_class = {name: row["map50"] for name, row in evaluation.metrics["per_class"].items() if row["boxes"]}
    equipment = find_equipment_classes(dataset.images)
    defects = [label for label, name in enumerate(dataset.class_names) if name in by_class and label not in equipment]
    max_false_positives = FALSE_POSITIVES_PER_100_IMAGES * len(images) / 100
    loose_matches = match_split(images, list(map(drop_duplicates, detections)), LOOSE_MATCH_IOU)
    return {
        "mAP50": evaluation.metrics["map50"],
        "mAP50-95": evaluation.metrics["map50_95"],
        "defect AP50": float(np.mean([by_class[dataset.class_names[label]] for label in defects])),
        f"recall at {FALSE_POSITIVES_PER_100_IMAGES}": compute_recall_at(
            evaluation.matches, defects, max_false_positives
        ),
        f"at IoU {LOOSE_MATCH_IOU}": compute_recall_at(loose_matches, defects, max_false_positives),
    } | by_class


def format_table(rows: dict[str, dict[str, float]]) -> str:
    """Format a line for each run and, if there are several, their mean and standard deviation."""
    values = np.array([list(row.values()) for row in rows.values()])
    named = dict(zip(rows, values, strict=True))
    if len(rows) > 1:
        named |= {"mean": values.mean(0), "deviation": values.std(0, ddof=1)}
    lines = [(name, *(f"{value:.3f}" for value in row)) for name, row in named.items()]
    return format_text_table([("", *next(iter(rows.values()))), *lines])


def evaluate_run(directory: Path, dataset: DetectionDataset, split: str) -> dict[str, float]:
    runtime = open_runtime(directory / BEST_CHECKPOINT)
    dataset = dataset.remap_classes(runtime.metadata.class_names)
    epochs = csv.DictReader((directory / HISTORY_FILE).read_text().splitlines())
    minutes = sum(float(epoch["seconds"]) for epoch in epochs) / 60
    return compute_metrics(dataset, split, detect_images(runtime, dataset.splits[split]).detections) | {
        "minutes": minutes
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with splits, which are evaluated unchanged")
    parser.add_argument("runs", type=Path, nargs="+", help="run directories of `sa-yolo fit`")
    parser.add_argument("--split", choices=("test", "val"), default="test")
    options = parser.parse_args(arguments)
    dataset = read_dataset(options.data)
    if not dataset.splits[options.split]:
        parser.error(f"{options.data} has no {options.split} split")
    print(format_table({str(directory): evaluate_run(directory, dataset, options.split) for directory in options.runs}))


if __name__ == "__main__":
    main()
