"""Register the views of a survey with each other, and merge their observations."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from sa_yolo.inspection.registration.alignment import Alignment, align_features, apply_homography
from sa_yolo.inspection.registration.box_matching import match_boxes
from sa_yolo.inspection.registration.grouping import Grouping
from sa_yolo.inspection.registration.pair_selection import list_exposure_neighbours, rank_candidates
from sa_yolo.inspection.registration.position_veto import is_alignment_plausible, may_overlap
from sa_yolo.inspection.registration.scene_loader import SceneLoader
from sa_yolo.inspection.registration.views import View
from sa_yolo.inspection.registration.yaw_correction import ImageOverlap
from sa_yolo.inspection.registration.zoom import align_zoom
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import Observation, SurveyImage

_MAX_ATTEMPT_COUNT = 8  # per view
_MAX_FAILURE_COUNT = 3  # attempts per view that gained nothing
_MAX_GEOTAGGED_FAILURE_COUNT = 4  # higher, because all its candidates are nearby
_YAW_OVERLAP_COUNT = 3  # per view, to verify its yaw
_RETAINED_POINT_COUNT = 40


class SurveyRegistration:
    """Aligns only those pairs of `views` that could merge two groups or verify a yaw.

    Attributes:
        overlaps: The aligned pairs of images that have poses.
    """

    def __init__(self, views: Sequence[View], grouping: Grouping, loader: SceneLoader) -> None:
        self._views = views
        self._grouping = grouping
        self._loader = loader
        self._is_aligned: dict[frozenset[View], bool] = {}
        self._overlap_counts = Counter[View]()
        self.overlaps: list[ImageOverlap] = []

    def register_views(self) -> None:
        if len(self._views) < 2:
            return
        candidates = {view: iter(ranked) for view, ranked in rank_candidates(self._loader, self._views).items()}
        with StageProgress("Comparing images", len(self._views) * (_MAX_ATTEMPT_COUNT + 1)) as progress:
            failure_counts = Counter[View]()
            for _ in range(_MAX_ATTEMPT_COUNT):  # every view's best pair comes first, which makes most others redundant
                for view in self._views:
                    max_failure_count = _MAX_GEOTAGGED_FAILURE_COUNT if view.image.location else _MAX_FAILURE_COUNT
                    if failure_counts[view] < max_failure_count:
                        other = next((other for other in candidates[view] if self._is_pair_useful(view, other)), None)
                        failure_counts[view] += other is None or not self._register_pair(view, other)
                    progress.advance()
            for view, others in list_exposure_neighbours(self._views).items():
                for other in others:
                    self._register_zoom(view, other)
                progress.advance()

    def _is_pair_useful(self, first: View, second: View) -> bool:
        if frozenset((first, second)) in self._is_aligned:
            return False
        return self._needs_yaw_check(first, second) or bool(self._select_mergeable(first, second))

    def _needs_yaw_check(self, first: View, second: View) -> bool:
        return _has_pose(first.image) and _has_pose(second.image) and self._overlap_counts[first] < _YAW_OVERLAP_COUNT

    def _select_mergeable(self, first: View, second: View) -> set[Observation]:
        return self._grouping.select_mergeable(*([box.observation for box in view.boxes] for view in (first, second)))

    def _register_pair(self, first: View, second: View) -> bool:
        """Return whether the pair merged any groups, or was needed to verify a yaw."""
        alignment = align_views(first, second)
        self._is_aligned[frozenset((first, second))] = alignment is not None
        if alignment is None:
            return False
        needs_yaw_check = self._needs_yaw_check(first, second)
        if _has_pose(first.image) and _has_pose(second.image):
            self._overlap_counts.update((first, second))
            self.overlaps += _iterate_image_overlaps(first, second, alignment)
        return self._merge_boxes(first, second, alignment) or needs_yaw_check

    def _register_zoom(self, first: View, second: View) -> None:
        if not self._is_aligned.get(frozenset((first, second))) and self._select_mergeable(first, second):
            alignment = align_zoomed_views(first, second, self._loader)
            if alignment:
                self._merge_boxes(first, second, alignment)

    def _merge_boxes(self, first: View, second: View, alignment: Alignment) -> bool:
        mergeable = self._select_mergeable(first, second)
        first_boxes = [box for box in first.boxes if box.observation in mergeable]
        matches = match_boxes(first_boxes, second.boxes, alignment, self._loader.get_patch)
        return sum(self._grouping.merge_groups(match.first, match.second) for match in matches) > 0


def align_views(first: View, second: View) -> Alignment | None:
    """Align two views by their features, subject to the position veto."""
    alignment = align_features(first.scene, second.scene, first.image.is_nadir and second.image.is_nadir)
    return alignment if alignment and is_alignment_plausible(first.image, second.image, alignment) else None


def align_zoomed_views(first: View, second: View, loader: SceneLoader) -> Alignment | None:
    """Align two views whose scales differ greatly, subject to the position veto."""
    if not may_overlap(first.image, second.image):
        return None
    alignment = align_zoom(first.image, first.scene, second.image, second.scene, loader.get_patch)
    return alignment if alignment and is_alignment_plausible(first.image, second.image, alignment) else None


def _has_pose(image: SurveyImage) -> bool:
    return image.pose is not None and image.location is not None


def _iterate_image_overlaps(first: View, second: View, alignment: Alignment) -> Iterator[ImageOverlap]:
    """Yield the overlap of each view's members with the other view's reference image."""
    step = max(1, len(alignment.first) // _RETAINED_POINT_COUNT)
    first_points, second_points = alignment.first[::step], alignment.second[::step]
    yield ImageOverlap(first.image, second.image, np.array([first_points, second_points]))
    for view, points, other, other_points in (
        (first, first_points, second, second_points),
        (second, second_points, first, first_points),
    ):
        for image, to_view in view.members.items():
            if image is not view.image:
                member_points = apply_homography(np.linalg.inv(to_view.homography), points)
                yield ImageOverlap(image, other.image, np.array([member_points, other_points]))
