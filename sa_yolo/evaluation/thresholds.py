"""Fit each class's confidence threshold to the detections on the validation split."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.metadata import DEFAULT_CONFIDENCE, ClassThreshold
from sa_yolo.evaluation.matching import MatchResults, match_split

MIN_RELIABLE_BOX_COUNT = 30  # with fewer, a recall of 0.9 has an uncertainty above 0.1

# Candidate thresholds are uniform in logit space, and span scores from 0.002 to 0.98.
_CANDIDATE_LOGITS = np.linspace(-6.2, 3.9, 203)
_RECALL_WEIGHT = 4  # F2: a false negative weighs as much as four false positives
_SCORE_NOISE = 0.5  # in logits: the assumed score noise between val and a similar object in a new image
_MEAN_CURVE_BOX_COUNT = 20  # the weight of the all-class mean curve, in ground truth boxes, if val has that many
# A prior F2 curve, pooled over models and datasets: a Gaussian in logit space, with its peak at a score of 0.2.
_PRIOR_CURVE = 0.5 * np.exp(-0.5 * ((_CANDIDATE_LOGITS - math.log(0.2 / 0.8)) / 1.5) ** 2)
_PRIOR_CURVE_BOX_COUNT = 10
_PRIOR_FALSE_POSITIVE_SCORE = 0.01  # so that a val without any false positive does not yield the lowest threshold


def fit_class_thresholds(matches: MatchResults, class_count: int, recall: float | None) -> tuple[ClassThreshold, ...]:
    """Fit each class's threshold to maximize the expected F2 on new images or, if provided, to reach `recall`."""
    by_class = [matches.select_class(label) for label in range(class_count)]
    class_thresholds = []
    for class_matches, threshold in zip(by_class, _fit_f2_thresholds(by_class), strict=True):
        if recall is not None and class_matches.is_true_positive.any():
            threshold = _fit_recall_threshold(class_matches, recall, threshold)
        true_positive_count = np.count_nonzero(class_matches.scores[class_matches.is_true_positive] >= threshold)
        class_thresholds.append(
            ClassThreshold(threshold, recall, len(class_matches.true_labels), int(true_positive_count))
        )
    return tuple(class_thresholds)


def _fit_f2_thresholds(by_class: list[MatchResults]) -> list[float]:
    """Smooth each F2 curve and shrink it toward the class mean and the prior, as its peak overfits single boxes."""
    if not any(class_matches.is_true_positive.any() for class_matches in by_class):
        return [DEFAULT_CONFIDENCE] * len(by_class)
    curves = np.array([_compute_smoothed_f2(class_matches) for class_matches in by_class])
    target_counts = np.array([len(class_matches.true_labels) for class_matches in by_class])
    mean_curve = curves[target_counts > 0].mean(0)
    # Scaled by the mean curve, so that the prior cannot select a threshold above all of a weak model's scores.
    prior = _PRIOR_CURVE_BOX_COUNT * _PRIOR_CURVE * mean_curve / mean_curve.max()
    blended = target_counts[:, None] * curves + min(_MEAN_CURVE_BOX_COUNT, target_counts.sum()) * mean_curve + prior
    return _sigmoid(_CANDIDATE_LOGITS[blended.argmax(1)]).round(4).tolist()


def _compute_smoothed_f2(class_matches: MatchResults) -> np.ndarray:
    """Return one class's smoothed F2 at each candidate threshold."""
    true_positives = _count_expected_above(class_matches.scores[class_matches.is_true_positive])
    positives = _count_expected_above(np.append(class_matches.scores, _PRIOR_FALSE_POSITIVE_SCORE))
    return (1 + _RECALL_WEIGHT) * true_positives / (_RECALL_WEIGHT * len(class_matches.true_labels) + positives)


def _count_expected_above(scores: np.ndarray) -> np.ndarray:
    """Return the expected number of `scores` that reach each candidate threshold under logistic noise."""
    edges, probabilities = _get_score_bins()
    return np.bincount(np.searchsorted(edges, scores), minlength=len(probabilities)) @ probabilities


@cache
def _get_score_bins() -> tuple[np.ndarray, np.ndarray]:
    """Return the bins' edges, and the probability that a score in each bin reaches each candidate threshold."""
    levels = np.linspace(-8, 8, 321)  # binning keeps the cost low for a million scores
    return _sigmoid((levels[1:] + levels[:-1]) / 2), _sigmoid((levels[:, None] - _CANDIDATE_LOGITS) / _SCORE_NOISE)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def _fit_recall_threshold(class_matches: MatchResults, recall: float, default_threshold: float) -> float:
    """Return the highest threshold with an expected recall of `recall` on new images.

    A new box outscores the k-th best of n boxes with probability k / (n + 1), not k / n. If too few boxes were
    found for that, the threshold keeps all of them, and is at most `default_threshold`.
    """
    required_count = math.ceil(recall * (len(class_matches.true_labels) + 1) - 1e-9)
    descending_scores = np.sort(class_matches.scores[class_matches.is_true_positive])[::-1]
    threshold = _find_midpoint_below(class_matches, descending_scores[:required_count][-1])
    return threshold if required_count <= len(descending_scores) else min(threshold, default_threshold)


def fit_single_threshold(matches: MatchResults) -> float:
    """Return the midpoint of the threshold range with the best mean F1 over the classes that have ground truth."""
    candidates = np.unique(matches.scores[matches.is_true_positive])
    if not len(candidates):
        return DEFAULT_CONFIDENCE
    f1 = np.zeros(len(candidates))
    for label in np.unique(matches.true_labels):
        class_matches = matches.select_class(label)
        positives = _count_above(class_matches.scores, candidates)
        true_positives = _count_above(class_matches.scores[class_matches.is_true_positive], candidates)
        f1 += 2 * true_positives / (positives + len(class_matches.true_labels))
    return _find_midpoint_below(matches, candidates[f1.argmax()])


def _count_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Count the `scores` that reach each threshold."""
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


def _find_midpoint_below(matches: MatchResults, score: float) -> float:
    """Return the midpoint between `score` and the next lower score."""
    next_lower = matches.scores[matches.scores < score].max(initial=0)
    return (float(score) + float(next_lower)) / 2


def fit_thresholds_to_detections(
    images: Sequence[LabelledImage], detections: Sequence[Instances], class_count: int, recall: float | None
) -> tuple[ClassThreshold, ...]:
    """Apply `fit_class_thresholds` to each image's detections, without computing AP."""
    return fit_class_thresholds(match_split(images, list(map(drop_duplicates, detections))), class_count, recall)


def list_threshold_caveats(class_threshold: ClassThreshold) -> list[str]:
    """Return the caveats about how a threshold was fitted, as stored in metrics.json."""
    if class_threshold.val_boxes is None:
        return []
    if not class_threshold.val_boxes:
        return ["val has no box of it, so its threshold follows the other classes"]
    notes = []
    if not class_threshold.val_found:
        notes.append(f"none of its {class_threshold.val_boxes} val box(es) was found")
    elif (
        class_threshold.recall is not None
        and class_threshold.val_found < class_threshold.recall * class_threshold.val_boxes - 1e-9
    ):
        max_recall = class_threshold.val_found / class_threshold.val_boxes
        notes.append(
            f"a recall of {class_threshold.recall:g} cannot be reached on val; the threshold gives the most, "
            f"{max_recall:.2f}"
        )
    if class_threshold.val_boxes < MIN_RELIABLE_BOX_COUNT:
        notes.append(
            f"val is too small to trust its threshold: {class_threshold.val_boxes} box(es), "
            f"where {MIN_RELIABLE_BOX_COUNT} are needed"
        )
    return notes
