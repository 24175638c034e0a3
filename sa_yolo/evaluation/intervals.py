"""Recall and false positive rates at the class thresholds, with 95% confidence intervals.

Objects in one image are correlated, so each exact interval is computed on an effective sample size, as in Korn and
Graubard (1998). Unlike a bootstrap, that stays valid for a split of a few images.
"""

from typing import Any

import numpy as np
from scipy import special

from sa_yolo.evaluation.matching import LOOSE_MATCH_IOU, MatchResults, match_split
from sa_yolo.evaluation.metrics import Evaluation
from sa_yolo.evaluation.thresholds import list_threshold_caveats

_TAIL_PROBABILITY = 0.025  # the probability mass outside an interval on each side


def compute_threshold_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """Return the `alarms` entry of metrics.json."""
    matches = evaluation.matches.apply_thresholds(evaluation.thresholds)
    loose_matches = match_split(evaluation.images, evaluation.reported, LOOSE_MATCH_IOU)
    image_count = len(evaluation.images)

    per_class = {}
    for label, (name, class_threshold) in enumerate(
        zip(evaluation.class_names, evaluation.class_thresholds, strict=True)
    ):
        rates = _compute_rates(matches.select_class(label), loose_matches.select_class(label), image_count)
        per_class[name] = {
            "threshold": class_threshold.threshold,
            **rates,
            "notes": list_threshold_caveats(class_threshold),
        }

    is_background = np.bincount(matches.true_image_indices, minlength=image_count) == 0
    background_counts = {
        "photos": int(is_background.sum()),
        "false_alarms": int(is_background[matches.image_indices].sum()),
    }
    return _compute_rates(matches, loose_matches, image_count) | {
        "photos": image_count,
        "fitted": evaluation.has_fitted_thresholds,
        "per_class": per_class,
        "photos_with_no_box": background_counts,
    }


def _compute_rates(matches: MatchResults, loose_matches: MatchResults, image_count: int) -> dict[str, Any]:
    box_count = len(matches.true_labels)
    false_positives = np.bincount(matches.image_indices[~matches.is_true_positive], minlength=image_count)
    return {
        "boxes": box_count,
        "recall": int(matches.is_true_positive.sum()) / box_count if box_count else None,
        "recall_interval": compute_recall_interval(matches) if box_count else None,
        "loose_recall": int(loose_matches.is_true_positive.sum()) / box_count if box_count else None,
        "false_alarms_per_100": 100 * int(false_positives.sum()) / image_count,
        "false_alarms_interval": [100 * count / image_count for count in _compute_count_interval(false_positives)],
    }


def compute_recall_interval(matches: MatchResults) -> list[float]:
    """Return the Clopper-Pearson interval, at a sample size between the number of images with boxes and of boxes."""
    image_indices, target_counts = np.unique(matches.true_image_indices, return_counts=True)
    matched_images = np.searchsorted(image_indices, matches.image_indices[matches.is_true_positive])
    true_positives = np.bincount(matched_images, minlength=len(image_indices))
    box_count = target_counts.sum()
    recall = true_positives.sum() / box_count
    sample_size: float = len(image_indices)
    if 0 < recall < 1 and sample_size > 1:
        variance = _estimate_sum_variance(true_positives - recall * target_counts) / box_count**2
        sample_size = np.clip(recall * (1 - recall) / max(variance, 1e-12), sample_size, box_count)
    successes, failures = recall * sample_size, (1 - recall) * sample_size
    return [
        float(special.betaincinv(successes, failures + 1, _TAIL_PROBABILITY)) if successes else 0.0,
        float(special.betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY)) if failures else 1.0,
    ]


def _compute_count_interval(counts: np.ndarray) -> list[float]:
    """Return the Poisson interval of the sum of per-image `counts`, widened by their overdispersion."""
    total = counts.sum()
    dispersion = max(1, counts.max())  # its upper limit, at which one image's events count as one
    if total and len(counts) > 1:
        dispersion = np.clip(_estimate_sum_variance(counts) / total, 1, dispersion)
    event_count = total / dispersion
    return [
        float(dispersion * special.gammaincinv(event_count, _TAIL_PROBABILITY)) if total else 0.0,
        float(dispersion * special.gammaincinv(event_count + 1, 1 - _TAIL_PROBABILITY)),
    ]


def _estimate_sum_variance(values: np.ndarray) -> float:
    """Return the variance of the sum of independent `values`, inflated for its own uncertainty by Student's t."""
    inflation = special.stdtrit(len(values) - 1, _TAIL_PROBABILITY) / special.ndtri(_TAIL_PROBABILITY)
    return float(len(values) * values.var(ddof=1) * inflation**2)
