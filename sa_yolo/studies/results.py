"""The metrics of finished runs, and their means, standard deviations and paired differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation.coco_files import read_coco_detections
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.evaluation.scores import get_class_thresholds, read_metrics
from sa_yolo.studies.columns import EXPANSIONS
from sa_yolo.studies.cost import COST_FILE
from sa_yolo.studies.definition import Study
from sa_yolo.studies.directory import StudyRun

CONFIDENCE_LEVEL = 0.95


class PairedSummary(NamedTuple):
    """Statistics of one metric over seeds, with NaN where there are too few runs. The fields name CSV columns."""

    mean: float
    std: float
    diff: float  # the mean difference from the baseline, over the seeds that both have
    diff_low: float
    diff_high: float

    @property
    def is_significant(self) -> bool:
        return self.diff_low > 0 or self.diff_high < 0


def summarise_paired(values: dict[int, float], baseline: dict[int, float]) -> PairedSummary:
    """Summarise `values` against `baseline`, both keyed by seed, with a paired Student's t confidence interval."""
    mean, std = _compute_mean_and_std(list(values.values()))
    differences = [value - baseline[seed] for seed, value in values.items() if seed in baseline]
    difference, difference_std = _compute_mean_and_std(differences)
    pair_count = len(differences)
    margin = (
        float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, pair_count - 1)) * difference_std / math.sqrt(pair_count)
        if pair_count > 1
        else math.nan
    )
    return PairedSummary(mean, std, difference, difference - margin, difference + margin)


def _compute_mean_and_std(values: list[float]) -> tuple[float, float]:
    mean = float(np.mean(values)) if values else math.nan
    std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
    return mean, std


@dataclass(frozen=True)
class StudyResults:
    study: Study
    keys: list[str]  # the table's columns, with classes and scenarios expanded
    runs: list[tuple[StudyRun, dict[str, Any]]]  # the finished runs, with their metrics
    failures: list[tuple[StudyRun, str]]

    def get_values_by_seed(self, variant: str, key: str) -> dict[int, float]:
        return {
            run.seed: metrics[key]
            for run, metrics in self.runs
            if run.variant == variant and metrics.get(key) is not None
        }

    def summarise_variant(self, variant: str, key: str) -> PairedSummary:
        baseline = {} if variant == self.study.baseline else self.get_values_by_seed(self.study.baseline, key)
        return summarise_paired(self.get_values_by_seed(variant, key), baseline)

    def list_runs(self, variant: str) -> list[StudyRun]:
        return [run for run, _ in self.runs if run.variant == variant]


def collect_results(
    study: Study,
    finished: Sequence[StudyRun],
    failures: list[tuple[StudyRun, str]],
    dataset: DetectionDataset,
    scenarios: list[str],
) -> StudyResults:
    """Read the metrics of the `finished` runs. `scenarios` has a tag for each image of `dataset`."""
    runs = [(run, _read_run_metrics(study, run, dataset, scenarios)) for run in finished]
    present_keys = dict.fromkeys(key for _, run_metrics in runs for key in run_metrics)
    keys = []
    for name in study.columns:
        if name in EXPANSIONS:
            prefix, _ = EXPANSIONS[name]
            keys += [key for key in present_keys if key.startswith(f"{prefix}/")]
        else:
            keys.append(name)
    return StudyResults(study, keys, runs, failures)


def _read_run_metrics(study: Study, run: StudyRun, dataset: DetectionDataset, scenarios: list[str]) -> dict[str, Any]:
    metrics = _use_macro_averages(read_metrics(run.folder)) if study.trains else {}
    # Discard the FPS of the evaluation, which is measured while other runs train.
    run_metrics = metrics | {"fps": None} | (run.read_json(COST_FILE) or {})
    parts = {"classes": metrics.get("per_class", {}), "scenarios": {}}
    if "scenarios" in study.columns:
        parts["scenarios"] = _evaluate_scenarios(run, get_class_thresholds(metrics), dataset, scenarios)
    for name, (prefix, keys) in EXPANSIONS.items():
        run_metrics |= {f"{prefix}/{part}/{key}": row[key] for part, row in parts[name].items() for key in keys}
    return run_metrics


def _evaluate_scenarios(
    run: StudyRun, thresholds: Sequence[ClassThreshold], dataset: DetectionDataset, scenarios: list[str]
) -> dict[str, Any]:
    detections_by_name = read_coco_detections(run.folder)
    images_by_tag: dict[str, list[LabelledImage]] = {}
    for image, tag in zip(dataset.images, scenarios, strict=True):
        if dataset.get_image_name(image) in detections_by_name:
            images_by_tag.setdefault(tag, []).append(image)
    rows = {}
    for tag, images in sorted(images_by_tag.items()):
        detections = [detections_by_name[dataset.get_image_name(image)] for image in images]
        rows[tag or "(untagged)"] = _use_macro_averages(
            evaluate_detections(images, detections, dataset.class_names, thresholds).metrics
        )
    return rows


def _use_macro_averages(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace the micro-averaged precision, recall and F1 with their macro averages, which the papers report."""
    return metrics | metrics["class_mean"]
