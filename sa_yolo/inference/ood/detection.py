"""Test whether a run's images, as a sample, are out of distribution (OOD) for a model."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.instances import Instances
from sa_yolo.inference.ood.descriptors import DescriptorDistribution
from sa_yolo.inference.ood.profile import PROFILE_VERSION, get_equipment_score

_MIN_IMAGE_COUNT = 30
_MIN_VIEW_DISTANCE = 1.3  # the minimum distance between distinct views; unrelated images are about 5 apart
_RECENT_VIEW_COUNT = 20
_MIN_DISTANCE = 2.5  # smaller distances are clamped, or near-identical training images would make all else OOD
_OUTLIER_FACTOR = 2.5  # times the median distance of the training images
_MIN_Z_SCORE = 3.0
# Minimum effect sizes: a lower mean rank is negligible, however significant it is.
_MIN_SINGLE_RANK = 0.8
_MIN_COMBINED_RANK = 0.68
_MIN_SHIFTED_RANK = 0.6
_MIN_VIEWS_FOR_MEAN = 20  # the mean of this many in-distribution views lies within a distance of 1

_DESCRIPTOR_EVIDENCE = "their colours and textures differ"
_EQUIPMENT_EVIDENCE = "the model finds its equipment in them less surely"
_ADVICE = (
    "The model may miss defects here, so do not read a lack of findings as good news. Check the photos by eye. "
    "To teach the model, label about 30 of them and run "
    "`sa-yolo fit OLD_DATA NEW_DATA --config finetune --model.init MODEL`."
)


class OodResult(NamedTuple):
    """The result of OOD detection for a run."""

    is_ood: bool | None  # None if the model has no profile, or no image has been added
    message: str = ""  # for an OOD run, the evidence and the remedy


@dataclass
class _OodTotals:
    image_count: int = 0
    view_count: int = 0  # images that differ from the recent views
    outlier_count: int = 0
    distance_rank_sum: float = 0.0
    equipment_rank_sum: float = 0.0
    descriptor_sum: np.ndarray | float = 0.0  # the sum over the views
    recent_views: list[np.ndarray] = field(default_factory=list)  # their descriptors


class OodDetector:
    """Tests whether a run's images are out of distribution for a model.

    Each image gets two percentile ranks from 0 to 1 among the model's reference images: for its descriptor distance,
    and for how low its equipment confidence is. In-distribution images have a mean rank of 0.5. Near-duplicate video
    frames and bursts count once, because they are not independent samples.

    Args:
        profile: The metadata's `familiarity` entry, which may be empty.
        thresholds: (classes,) confidence thresholds of this run.

    Example:
        >>> detector = OodDetector({}, np.array([0.25]))
        >>> detector.get_result().message
        ''
    """

    def __init__(self, profile: dict[str, Any], thresholds: np.ndarray) -> None:
        self._totals = _OodTotals()
        self._has_profile = profile.get("version") == PROFILE_VERSION
        if not self._has_profile:
            return
        self._distribution = DescriptorDistribution(np.array(profile["mean"]), np.array(profile["whitening"]))
        self._distances = np.maximum(profile["distances"], _MIN_DISTANCE)
        self._outlier_distance = max(self._distances.max(), _OUTLIER_FACTOR * np.median(self._distances))
        self._equipment = profile["equipment"]
        # The run reports nothing below its thresholds, so lower scores are clamped, on val too.
        self._min_score = float(thresholds[self._equipment].max(initial=0))
        self._val_scores = np.maximum(profile["equipment_scores"], self._min_score)

    @property
    def has_enough_images(self) -> bool:
        """Whether enough images have been added for an early result."""
        return self._totals.image_count >= _MIN_IMAGE_COUNT

    def add_image(self, descriptor: np.ndarray, detections: Instances) -> None:
        """Add an image or video frame by its descriptor and its detections."""
        totals = self._totals
        totals.image_count += 1
        if not self._has_profile or not self._is_new_view(descriptor):
            return
        totals.view_count += 1
        totals.descriptor_sum = totals.descriptor_sum + descriptor
        totals.recent_views = [*totals.recent_views, descriptor][-_RECENT_VIEW_COUNT:]
        distance = max(float(self._distribution.compute_distance(descriptor)), _MIN_DISTANCE)
        totals.distance_rank_sum += _compute_percentile_rank(distance, self._distances)
        if distance > self._outlier_distance:
            totals.outlier_count += 1
        if len(self._val_scores):
            score = max(get_equipment_score(detections, self._equipment), self._min_score)
            totals.equipment_rank_sum += 1 - _compute_percentile_rank(score, self._val_scores)

    def compute_score(self, descriptor: np.ndarray | None) -> float | None:
        """Return one image's OOD score, its Mahalanobis distance, or None without a profile or a descriptor."""
        return (
            float(self._distribution.compute_distance(descriptor))
            if self._has_profile and descriptor is not None
            else None
        )

    def get_result(self) -> OodResult:
        """Return the result for the images added so far."""
        if not self._totals.view_count:
            return OodResult(None)
        evidence = ", and ".join(self._collect_evidence())
        if not evidence:
            return OodResult(False)
        return OodResult(True, f"These photos are unlike the model's training photos: {evidence}. {_ADVICE}")

    def _is_new_view(self, descriptor: np.ndarray) -> bool:
        recent = np.reshape(self._totals.recent_views, (-1, len(descriptor)))
        return bool((self._distribution.compute_distance(recent, origin=descriptor) > _MIN_VIEW_DISTANCE).all())

    def _is_shifted(self) -> bool:
        """Test for a mean shift. In-distribution deviations cancel out, while another site's share a direction."""
        totals = self._totals
        mean = np.asarray(totals.descriptor_sum) / totals.view_count
        return totals.view_count >= _MIN_VIEWS_FOR_MEAN and bool(
            self._distribution.compute_distance(mean) > _MIN_DISTANCE
        )

    def _collect_evidence(self) -> list[str]:
        totals = self._totals
        evidence = []
        distance_rank = _MeanRank.from_rank_sum(totals.distance_rank_sum, totals.view_count, len(self._distances))
        has_mean_shift = distance_rank.value > _MIN_SHIFTED_RANK and self._is_shifted()
        if distance_rank.exceeds(_MIN_SINGLE_RANK) or has_mean_shift or totals.outlier_count > totals.view_count / 2:
            evidence.append(_DESCRIPTOR_EVIDENCE)
        if not len(self._val_scores):
            return evidence
        equipment_rank = _MeanRank.from_rank_sum(totals.equipment_rank_sum, totals.view_count, len(self._val_scores))
        if equipment_rank.exceeds(_MIN_SINGLE_RANK):
            evidence.append(_EQUIPMENT_EVIDENCE)
        if not evidence and distance_rank.average_with(equipment_rank).exceeds(_MIN_COMBINED_RANK):
            return [_DESCRIPTOR_EVIDENCE, _EQUIPMENT_EVIDENCE]
        return evidence


class _MeanRank(NamedTuple):
    """The statistic of the Mann-Whitney test."""

    value: float
    standard_error: float  # under the null hypothesis that the run is in distribution

    @classmethod
    def from_rank_sum(cls, rank_sum: float, view_count: int, reference_count: int) -> "_MeanRank":
        return cls(
            rank_sum / view_count, math.sqrt((view_count + reference_count + 1) / (12 * view_count * reference_count))
        )

    def average_with(self, other: "_MeanRank") -> "_MeanRank":
        return _MeanRank((self.value + other.value) / 2, math.hypot(self.standard_error, other.standard_error) / 2)

    def exceeds(self, min_rank: float) -> bool:
        """Return whether the mean rank is above `min_rank` and statistically significant."""
        return self.value > max(min_rank, 0.5 + _MIN_Z_SCORE * self.standard_error)


def _compute_percentile_rank(value: float, references: np.ndarray) -> float:
    """Return the fraction of `references` below `value`. Ties count half."""
    return float(np.mean(references < value) + np.mean(references == value) / 2)
