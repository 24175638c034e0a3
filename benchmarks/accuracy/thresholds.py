"""How well confidence thresholds that are fitted on a few val images generalize to other images."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.metadata import to_threshold_array
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.intervals import compute_recall_interval
from sa_yolo.evaluation.matching import MatchResults, match_split
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.evaluation.thresholds import fit_class_thresholds, fit_single_threshold
from sa_yolo.inference.runtimes import open_runtime
from sa_yolo.io.tables import format_text_table

Detected = Sequence[tuple[LabelledImage, Instances]]


def fit_best_f1_by_class(outcomes: MatchResults, class_count: int) -> np.ndarray:
    thresholds = np.full(class_count, fit_single_threshold(outcomes))
    for label in np.unique(outcomes.labels[outcomes.is_true_positive]):
        thresholds[label] = fit_single_threshold(outcomes.select_class(label))
    return thresholds


def fit_product_rule(outcomes: MatchResults, class_count: int, recall: float | None = None) -> np.ndarray:
    return to_threshold_array(fit_class_thresholds(outcomes, class_count, recall))


RULES: dict[str, Callable[[MatchResults, int], np.ndarray]] = {
    "each class's best F1": fit_best_f1_by_class,
    "the best single F1": lambda outcomes, class_count: np.full(class_count, fit_single_threshold(outcomes)),
    "a recall of 0.5": partial(fit_product_rule, recall=0.5),
    "a recall of 0.9": partial(fit_product_rule, recall=0.9),
    "the default": fit_product_rule,
}


def match_detections(detected: Detected) -> MatchResults:
    return match_split([image for image, _ in detected], [detections for _, detections in detected])


def evaluate_outcomes(outcomes: MatchResults, defects: list[int], image_count: int) -> tuple[float, float, float]:
    """Return the mean F2 and recall of the defect classes that occur, and their false positives per 100 images."""
    by_class = [outcomes.select_class(label) for label in defects]
    true_positives = np.array([class_outcomes.is_true_positive.sum() for class_outcomes in by_class])
    reported = np.array([len(class_outcomes.scores) for class_outcomes in by_class])
    boxes = np.array([len(class_outcomes.true_labels) for class_outcomes in by_class])
    occurs = boxes > 0
    f2 = 5 * true_positives[occurs] / (4 * boxes + reported)[occurs]
    return (
        f2.mean(),
        (true_positives[occurs] / boxes[occurs]).mean(),
        100 * (reported - true_positives).sum() / image_count,
    )


def measure_interval_coverage(fitting: MatchResults, held_out: MatchResults, defects: list[int]) -> float:
    """Return the fraction of defect classes whose `held_out` recall is within the interval stated on `fitting`."""
    is_covered = []
    for label in np.intersect1d(defects, held_out.true_labels):
        stated, actual = fitting.select_class(label), held_out.select_class(label)
        if len(stated.true_labels):
            low, high = compute_recall_interval(stated)
            is_covered.append(low <= actual.is_true_positive.sum() / len(actual.true_labels) <= high)
    return float(np.mean(is_covered)) if is_covered else np.nan


def compare_rules(val: Detected, test: Detected, class_count: int, sizes: Sequence[int], sample_count: int) -> str:
    """Fit each rule on samples of `val` with `sizes` images, and evaluate on `test`, or else on the rest of `val`."""
    equipment = find_equipment_classes([image for image, _ in val])
    defects = [label for label in range(class_count) if label not in equipment]
    rows = [
        ("rule", "val images", "F2", "recall", "recall, worst tenth", "false positives per 100 images", "in interval")
    ]
    for size in sizes:
        results: dict[str, list[tuple[float, ...]]] = {name: [] for name in RULES}
        for seed in range(sample_count):
            shuffled = [val[index] for index in np.random.default_rng(seed).permutation(len(val))]
            held_out = test or shuffled[size:]
            fitting_outcomes = match_detections(shuffled[:size])
            held_out_outcomes = match_detections(held_out)
            for name, rule in RULES.items():
                thresholds = rule(fitting_outcomes, class_count)
                reported = held_out_outcomes.apply_thresholds(thresholds)
                coverage = measure_interval_coverage(fitting_outcomes.apply_thresholds(thresholds), reported, defects)
                results[name].append((*evaluate_outcomes(reported, defects, len(held_out)), coverage))
        for name, result in results.items():
            f2, recall, false_positives, coverage = np.transpose(result)
            cells = [f"{value:.2f}" for value in (f2.mean(), recall.mean(), np.quantile(recall, 0.1))]
            rows.append(
                (name, str(min(size, len(val))), *cells, f"{false_positives.mean():.0f}", f"{np.nanmean(coverage):.0%}")
            )
    return format_text_table(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="the model's dataset, with val and test splits")
    parser.add_argument(
        "--photos", dest="sample_sizes", type=int, nargs="+", default=[6, 12, 24], help="val images to fit on"
    )
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--test", action="store_true", help="evaluate on the test split, not on the rest of val")
    options = parser.parse_args(arguments)

    runtime = open_runtime(options.model)
    splits = read_dataset(options.data).remap_classes(runtime.metadata.class_names).splits

    def detect_split(split: str) -> Detected:
        detections = detect_images(runtime, splits[split]).detections
        return list(zip(splits[split], map(drop_duplicates, detections), strict=True))

    if not options.test and max(options.sample_sizes) >= len(splits["val"]):
        parser.error(f"--photos must leave some of the {len(splits['val'])} val images to evaluate on")
    test = detect_split("test") if options.test else []
    print(
        compare_rules(detect_split("val"), test, len(runtime.metadata.class_names), options.sample_sizes, options.draws)
    )


if __name__ == "__main__":
    main()
