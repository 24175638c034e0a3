"""Compare a defect's observations: in the successive images of a fixed view, and between registered surveys."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from sa_yolo.inspection.area.growth import (
    AreaRatio,
    combine_ratios,
    compare_box_areas,
    compare_regions,
    find_connected_parts,
)
from sa_yolo.inspection.area.region import Region
from sa_yolo.inspection.survey import Observation, SurveyImage

_MAX_SAMPLE_COUNT = 3


class ObservationPair(NamedTuple):
    """Two observations of one defect, and the homography from the earlier one's image to the later one's."""

    earlier: Observation
    later: Observation
    homography: np.ndarray
    registration_error: float = 0.0

    @classmethod
    def from_fixed_view(cls, earlier: Observation, later: Observation) -> "ObservationPair":
        return cls(earlier, later, compute_view_homography(earlier.image, later.image))

    @property
    def has_masks(self) -> bool:
        return self.earlier.region.is_mask and self.later.region.is_mask

    def replace_observations(self, earlier: Observation, later: Observation) -> "ObservationPair":
        """Return the pair of two other observations, each from the same fixed view as the one that it replaces."""
        homography = self.homography @ compute_view_homography(earlier.image, self.earlier.image)
        homography = compute_view_homography(self.later.image, later.image) @ homography
        return ObservationPair(earlier, later, homography, self.registration_error)

    def find_parts(self) -> tuple[list[Observation], list[Observation]]:
        """Return the observations of each image that form this leak, which may have split or joined another."""
        if not self.has_masks:
            return [self.earlier], [self.later]
        earlier, later = _list_candidate_parts(self.earlier), _list_candidate_parts(self.later)
        earlier_indices, later_indices = find_connected_parts(
            [item.region for item in earlier], [item.region for item in later], self.homography
        )
        return [earlier[index] for index in earlier_indices], [later[index] for index in later_indices]

    def unite_parts(self) -> tuple[Region, Region]:
        earlier, later = (Region.from_parts([item.region for item in parts]) for parts in self.find_parts())
        return earlier, later

    def compare_masks(self) -> AreaRatio | None:
        """Return the growth of all parts together, or None without two masks that overlap both images."""
        if not self.has_masks:
            return None
        return compare_regions(*self.unite_parts(), self.homography, self.registration_error)


def compute_view_homography(source: SurveyImage, target: SurveyImage) -> np.ndarray:
    """Return the homography between two images of one fixed view, or between an image and itself."""
    return np.eye(3) if source is target else np.linalg.inv(target.view_homography) @ source.view_homography


def select_end_samples(series: Sequence[Observation]) -> tuple[Sequence[Observation], Sequence[Observation]]:
    """Return the first and the last items of `series`. A long one gives several, so that one poor box is no change."""
    is_confirmed = series[-1].last_seen is not None  # `watch` stores only states that several images have confirmed
    sample_count = 1 if is_confirmed else max(1, min(_MAX_SAMPLE_COUNT, len(series) // 3))
    return series[:sample_count], series[-sample_count:]


def group_fixed_views(observations: Iterable[Observation]) -> list[list[Observation]]:
    """Return the series of each fixed view, oldest first.

    Args:
        observations: One defect's observations in one survey, in the order of their images.
    """
    by_view = defaultdict(list)
    for observation in sorted(observations, key=lambda observation: observation.image.capture.time or ""):
        if observation.image.fixed_view:
            by_view[observation.image.fixed_view[0]].append(observation)
    return list(by_view.values())


def compute_trends(series: Sequence[Observation]) -> dict[Observation, AreaRatio]:
    """Return the defect's latest area over that of each observation of `series`, from `group_fixed_views`."""
    box_areas = {item: item.region.box_area * (item.image.fixed_view or (0, 1))[1] for item in series}
    last_samples = select_end_samples(series)[1]
    latest_box_area = statistics.median(box_areas[item] for item in last_samples)
    trends = {item: compare_box_areas(area, latest_box_area) for item, area in box_areas.items()}
    if latest := select_median_mask(last_samples):
        for item in series:
            if item.region.is_mask and (ratio := ObservationPair.from_fixed_view(item, latest).compare_masks()):
                trends[item] = ratio
    return trends


def select_median_mask(samples: Sequence[Observation]) -> Observation | None:
    masks = sorted((item for item in samples if item.region.is_mask), key=lambda item: item.region.area.value)
    return masks[(len(masks) - 1) // 2] if masks else None


def compare_samples(
    pair: ObservationPair, earlier_samples: Sequence[Observation], later_samples: Sequence[Observation]
) -> AreaRatio | None:
    """Return the growth of masks between two sets of samples, which are from the fixed views of `pair`."""
    pairs = (pair.replace_observations(*samples) for samples in product(earlier_samples, later_samples))
    ratios = [ratio for sample_pair in pairs if (ratio := sample_pair.compare_masks())]
    return combine_ratios(ratios) if ratios else None


def _list_candidate_parts(observation: Observation) -> list[Observation]:
    """Return `observation`, and the other masks of its class and image that no reviewer has rejected."""
    return [
        observation,
        *(
            other
            for other in observation.image.observations
            if other is not observation
            and other.corrected_class == observation.corrected_class
            and not (other.is_withdrawn or other.is_rejected)
            and other.region.is_mask
        ),
    ]
