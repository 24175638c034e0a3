"""Detection metrics for a split: AP from all detections, and the rest from those that `predict` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.metadata import ClassThreshold, to_threshold_array
from sa_yolo.evaluation.average_precision import AREA_RANGES, RECALL_THRESHOLDS, compute_precision_table
from sa_yolo.evaluation.masks import compute_mask_metrics
from sa_yolo.evaluation.matching import MatchResults, compute_confusion_matrix, get_ground_truth, match_split
from sa_yolo.evaluation.scores import HEADLINE_METRICS, MASK_METRICS
from sa_yolo.evaluation.thresholds import fit_class_thresholds, fit_single_threshold

__all__ = ["HEADLINE_METRICS", "MIN_EVALUATION_SCORE", "RECALL_THRESHOLDS", "Evaluation", "evaluate_detections"]

MIN_EVALUATION_SCORE = 0.001  # AP is computed from every detection down to this score


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating a split."""

    images: Sequence[LabelledImage]
    detections: Sequence[Instances]  # down to MIN_EVALUATION_SCORE
    class_names: list[str]
    class_thresholds: tuple[ClassThreshold, ...]  # the thresholds that were used
    metrics: dict[str, Any]  # as in metrics.json
    precision_curves: np.ndarray  # (classes, 101) at an IoU of 0.5; NaN for a class without ground truth
    matches: MatchResults  # at every score, without the duplicates that `predict` drops
    has_fitted_thresholds: bool = False  # whether the thresholds were fitted to these images

    @property
    def thresholds(self) -> np.ndarray:
        return to_threshold_array(self.class_thresholds)

    @property
    def has_masks(self) -> bool:
        """Whether the model predicts masks."""
        return "masks" in self.metrics

    @cached_property
    def reported(self) -> list[Instances]:
        """Each image's detections that `predict` reports: thresholded and deduplicated."""
        return _select_reported(self.detections, self.thresholds)

    def compute_confusion_matrix(self) -> np.ndarray:
        """Count the reported boxes by true (rows) and predicted class (columns), with the background last."""
        return compute_confusion_matrix(self.images, self.reported, len(self.class_names))

    def get_mask_metrics(self, split: str) -> dict[str, float]:
        """Return the overall mask metrics that are defined, keyed for a logger."""
        return {f"{split}/{key}": self.metrics[key] for key in MASK_METRICS if self.metrics.get(key) is not None}

    def get_class_metrics(self, split: str) -> dict[str, float]:
        """Return each class's metrics, keyed for a logger."""
        rows = self.metrics["per_class"].items()
        return {
            f"{split}_classes/{name}/{key}": row[key]
            for name, row in rows
            for key in (*HEADLINE_METRICS, *MASK_METRICS)
            if row["boxes"] and row.get(key) is not None
        }


def evaluate_detections(
    images: Sequence[LabelledImage],
    detections: Sequence[Instances],
    class_names: list[str],
    class_thresholds: Sequence[ClassThreshold] | None = None,
    recall: float | None = None,
    confidence: float | None = None,
    masks: bool | None = None,
) -> Evaluation:
    """Evaluate detections against the images' ground truth.

    Args:
        images: At least one labelled image.
        detections: Each image's detections down to MIN_EVALUATION_SCORE, by descending score.
        class_names: The model's class names.
        class_thresholds: Each class's threshold. If None, thresholds are fitted to these images.
        recall: The target recall of fitted thresholds.
        confidence: With `class_thresholds`, the model's best single threshold. It is only copied into the metrics.
        masks: Whether to add the mask metrics. If None, they are added if any detection has polygons.

    Returns:
        The evaluation, whose `metrics` has the keys of metrics.json.
    """
    class_count = len(class_names)
    precisions = compute_precision_table([get_ground_truth(image) for image in images], detections, class_count)
    # Only a higher score can suppress a box, so deduplication commutes with thresholding.
    matches = match_split(images, [drop_duplicates(instances) for instances in detections])
    has_fitted_thresholds = class_thresholds is None
    if class_thresholds is None:
        class_thresholds = fit_class_thresholds(matches, class_count, recall)
        confidence = fit_single_threshold(matches)
    reported_matches = matches.apply_thresholds(to_threshold_array(class_thresholds))

    per_class = {
        name: _compute_metrics(reported_matches.select_class(label), precisions[:, :, label, 0])
        for label, name in enumerate(class_names)
    }
    per_size = {
        size: _compute_metrics(reported_matches.select_area_range(*area_range), precisions[..., index])
        for index, (size, area_range) in enumerate(AREA_RANGES.items(), 1)
    }
    metrics = _compute_metrics(reported_matches, precisions[..., 0]) | {
        "images": len(images),
        "confidence": confidence,
        "class_mean": {key: _average_metric(per_class, key) for key in ("precision", "recall", "f1")},
        "per_class": per_class,
        "per_size": per_size,
    }
    if masks is None:
        masks = any(instances.has_polygons.any() for instances in detections)
    if masks:
        reported = _select_reported(detections, to_threshold_array(class_thresholds))
        overall_row, class_rows = compute_mask_metrics(images, detections, reported, class_count)
        metrics |= overall_row
        for name, row in zip(class_names, class_rows, strict=True):
            per_class[name] |= row
    return Evaluation(
        images,
        detections,
        class_names,
        tuple(class_thresholds),
        metrics,
        precisions[0, :, :, 0].T,
        matches,
        has_fitted_thresholds,
    )


def _select_reported(detections: Sequence[Instances], thresholds: np.ndarray) -> list[Instances]:
    return [
        drop_duplicates(instances.select(instances.scores >= thresholds[instances.labels])) for instances in detections
    ]


def _compute_metrics(reported_matches: MatchResults, precisions: np.ndarray) -> dict[str, Any]:
    """Return one row of metrics. `precisions` is its slice of COCO's table, with the IoU as the first axis."""
    target_count = len(reported_matches.true_labels)
    detection_count = len(reported_matches.scores)
    true_positive_count = int(reported_matches.is_true_positive.sum())
    metrics: dict[str, Any] = dict.fromkeys(HEADLINE_METRICS)
    if target_count or detection_count:
        metrics["precision"] = true_positive_count / max(detection_count, 1)
        metrics["f1"] = 2 * true_positive_count / (detection_count + target_count)
    if target_count:
        metrics["recall"] = true_positive_count / target_count
        metrics["map50"] = float(np.nanmean(precisions[0]))
        metrics["map50_95"] = float(np.nanmean(precisions))
    return metrics | {
        "boxes": target_count,
        "found": true_positive_count,
        "false_alarms": detection_count - true_positive_count,
    }


def _average_metric(rows: dict[str, dict[str, Any]], key: str) -> float | None:
    values = [row[key] for row in rows.values() if row[key] is not None]
    return float(np.mean(values)) if values else None
