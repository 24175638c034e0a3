"""Active learning ("Label next"): rank images by representativeness, weighted by uncertainty and OOD score."""

import math
from collections.abc import Sequence

import numpy as np

from sa_yolo.core.sampling import select_evenly

UNCERTAINTY_SCORE_RATIO = 5  # a score this factor above or below its threshold has zero uncertainty
MAX_CANDIDATE_COUNT = 1000  # bounds the pairwise distance matrix
MAX_SELECTED_COUNT = 100  # after this many, a retrained model should select


def compute_uncertainty(scores: Sequence[float], thresholds: Sequence[float]) -> float:
    """Return one image's uncertainty. Each box adds 1 at its threshold, falling linearly with the log score ratio."""
    ratios = np.maximum(scores, 1e-6) / np.maximum(thresholds, 1e-6)
    return float(np.maximum(1 - np.abs(np.log(ratios)) / math.log(UNCERTAINTY_SCORE_RATIO), 0).sum())


def rank_unchecked_images(
    descriptors: np.ndarray, uncertainties: np.ndarray, ood_scores: np.ndarray, is_checked: np.ndarray
) -> list[int]:
    """Return the indices of the unchecked images, the most informative first.

    Greedy k-medoids: each step selects the image that most reduces the weighted distances from the other images to
    their nearest checked or selected image. High uncertainty and a high OOD score raise a weight from 1 to at most 3.

    Args:
        descriptors: (N, D) image descriptors, from `compute_ood_descriptor`.
        uncertainties: (N,) results of `compute_uncertainty`.
        ood_scores: (N,) distances from the training images' descriptors. All 0 if unknown.
        is_checked: (N,) mask of the images that are labelled already.
    """
    unchecked = np.flatnonzero(~is_checked)
    if not len(unchecked):
        return []
    weights = 1 + _compute_percentile_ranks(uncertainties) + _compute_percentile_ranks(ood_scores)
    points = (descriptors - descriptors.mean(0)) / np.maximum(descriptors.std(0), 1e-6)
    candidates = _subsample_evenly(unchecked)
    pairwise_distances = _compute_pairwise_distances(points[candidates], points[candidates])
    checked_distances = _compute_pairwise_distances(
        points[candidates], points[_subsample_evenly(np.flatnonzero(is_checked))]
    )
    nearest_distances = checked_distances.min(1, initial=pairwise_distances.max())

    selected: list[int] = []
    for _ in range(min(MAX_SELECTED_COUNT, len(candidates))):
        gains = np.maximum(nearest_distances - pairwise_distances, 0) @ weights[candidates].astype(np.float32)
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        nearest_distances = np.minimum(nearest_distances, pairwise_distances[selected[-1]])
    selected_indices = candidates[selected]
    remaining_indices = np.setdiff1d(unchecked, selected_indices)
    return [
        *selected_indices.tolist(),
        *remaining_indices[np.argsort(-weights[remaining_indices], kind="stable")].tolist(),
    ]


def _compute_percentile_ranks(values: np.ndarray) -> np.ndarray:
    """Return, for each value, the fraction of `values` that are lower."""
    return np.searchsorted(np.sort(values), values) / len(values)


def _subsample_evenly(indices: np.ndarray) -> np.ndarray:
    return indices[select_evenly(range(len(indices)), MAX_CANDIDATE_COUNT)]


def _compute_pairwise_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) Euclidean distances between (N, D) and (M, D) points."""
    squared_distances = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.sqrt(np.maximum(squared_distances, 0)).astype(np.float32)
