"""Find the observations of earlier surveys in the images of the current one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from sa_yolo.inspection.registration.alignment import IDENTITY, Alignment, PointProjection
from sa_yolo.inspection.registration.box_matching import BoxMatch, ViewBox, match_boxes
from sa_yolo.inspection.registration.changes import compute_area_ratio, find_covered_box, has_same_appearance
from sa_yolo.inspection.registration.overlaps import align_views, align_zoomed_views
from sa_yolo.inspection.registration.pair_selection import rank_candidates
from sa_yolo.inspection.registration.position_veto import is_alignment_plausible, may_be_one_object, may_overlap
from sa_yolo.inspection.registration.scene_loader import SceneLoader, get_content_key
from sa_yolo.inspection.registration.thumbnails import SignatureIndex, compute_signature
from sa_yolo.inspection.registration.views import MIN_SIGNATURE_CORRELATION, View
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.storage.review_records import Box

_CANDIDATE_COUNT = 10  # per earlier image
_FIXED_CANDIDATE_COUNT = 2
_RETRY_CANDIDATE_COUNT = 5  # for an earlier image that aligned with none of those
_RETRY_TABLE_COUNT = 64
_MAX_COVERING_COUNT = 3  # images of one view


class SurveyMatch(NamedTuple):
    """An earlier and a current observation of one object."""

    earlier: Observation
    current: Observation
    score: float
    has_same_appearance: bool
    area_ratio: float  # the current box's area over the earlier one's, after registration
    homography: np.ndarray  # from the earlier image to the current one, around the object
    registration_error: float  # the relative error of its area scale there


class Coverage(NamedTuple):
    """A current image that shows the whole location of an earlier observation."""

    earlier: Observation
    image: SurveyImage
    box: Box  # the earlier box, in the pixels of `image`


class SurveyComparison:
    """Accumulates the `matches` and the `coverage` of earlier images.

    Args:
        images: The current survey's images.
        views: Their views.
        groups: Their observations, or copies of them, by object and each best first.
        loader: Has loaded the scenes of `views`.
    """

    def __init__(
        self, images: Sequence[SurveyImage], views: Sequence[View], groups: list[list[Observation]], loader: SceneLoader
    ) -> None:
        self._views = views
        self._loader = loader
        images_by_key = {_get_image_key(image): image for image in images}
        self._best_images = {
            (_get_image_key(observation.image), observation.box): images_by_key.get(_get_image_key(group[0].image))
            for group in groups
            for observation in group
        }
        self._view_by_image = {image: view for view in views for image in view.members}
        self._images_by_content = defaultdict(list)
        for image in images:
            self._images_by_content[get_content_key(image)].append(image)
        self._signatures = SignatureIndex[View]()
        for view in views:
            self._signatures.add_item(compute_signature(view.scene.thumbnail), view)
        self._alignments: dict[View, Alignment | None] = {}  # from the earlier image that is being compared
        self._compared_images: set[SurveyImage] = set()
        self.matches: list[SurveyMatch] = []
        self.coverage: list[Coverage] = []

    def compare_images(self, earlier_images: Sequence[SurveyImage]) -> None:
        earlier_views = {}
        with StageProgress("Extracting features", len(earlier_images)) as progress:
            for image, scene in zip(earlier_images, self._loader.iterate_scenes(earlier_images), strict=True):
                if scene:
                    earlier_views[image] = View(image, scene)
                progress.advance()
        candidates = rank_candidates(self._loader, self._views, list(earlier_views.values())) if earlier_views else {}
        failed_views: dict[View, set[View]] = {}  # for each earlier view that aligned with none
        with StageProgress("Comparing images", len(earlier_images)) as progress:
            for image in earlier_images:
                self._alignments, self._compared_images = {}, set()
                previous_count = len(self.matches)
                self._compare_copies(image)
                if earlier := earlier_views.get(image):
                    views = [*self._find_similar_views(earlier), *candidates[earlier][:_CANDIDATE_COUNT]]
                    self._compare_views(earlier, views, previous_count)
                    if not self._compared_images and not any(self._alignments.values()):
                        failed_views[earlier] = set(self._alignments)
                progress.advance()
        if failed_views:
            self._retry_views(failed_views)

    def _retry_views(self, failed_views: dict[View, set[View]]) -> None:
        """Compare each earlier view with the further candidates that a search with more hash tables finds."""
        candidates = rank_candidates(self._loader, self._views, list(failed_views), _RETRY_TABLE_COUNT)
        with StageProgress("Comparing images", len(failed_views)) as progress:
            for earlier, failed in failed_views.items():
                self._alignments, self._compared_images = {}, set()
                untried = [view for view in candidates[earlier] if view not in failed]
                self._compare_views(earlier, untried[:_RETRY_CANDIDATE_COUNT], len(self.matches))
                progress.advance()

    def _compare_views(self, earlier: View, views: list[View], first_match_index: int) -> None:
        """Compare `views`, and then the best view of each group that `matches` has from `first_match_index` on."""
        for view in dict.fromkeys(views):
            self._compare_view(earlier, view, [box.observation.image for box in view.boxes])
        for match in self.matches[first_match_index:]:
            best_image = self._best_images.get((_get_image_key(match.current.image), match.current.box))
            if best_image in self._view_by_image:
                self._compare_view(earlier, self._view_by_image[best_image], [best_image])

    def _compare_copies(self, earlier: SurveyImage) -> None:
        copies = self._images_by_content.get(get_content_key(earlier), ())
        for image in (image for image in copies if is_alignment_plausible(earlier, image, IDENTITY)):
            self._match_images(earlier, image, IDENTITY, IDENTITY)
            self._add_coverage(earlier, {image: IDENTITY}, IDENTITY)

    def _find_similar_views(self, earlier: View) -> list[View]:
        similar = self._signatures.find_similar_items(
            compute_signature(earlier.scene.thumbnail), MIN_SIGNATURE_CORRELATION
        )
        return list(
            islice((view for view in similar if may_overlap(earlier.image, view.image)), _FIXED_CANDIDATE_COUNT)
        )

    def _compare_view(self, earlier: View, view: View, images: Iterable[SurveyImage]) -> None:
        if view not in self._alignments:
            self._alignments[view] = alignment = self._align_views(earlier, view)
            if alignment:
                self._add_coverage(earlier.image, view.members, alignment)
        if alignment := self._alignments[view]:
            for image in images:
                self._match_images(earlier.image, image, alignment, view.members[image])

    def _align_views(self, earlier: View, view: View) -> Alignment | None:
        alignment = view.aligner.align_scene(earlier.scene)
        if alignment and is_alignment_plausible(earlier.image, view.image, alignment):
            return alignment
        return align_views(earlier, view) or align_zoomed_views(earlier, view, self._loader)

    def _match_images(self, earlier: SurveyImage, image: SurveyImage, alignment: Alignment, to_view: Alignment) -> None:
        if image in self._compared_images:
            return
        self._compared_images.add(image)
        earlier_boxes = [ViewBox.from_observation(observation) for observation in earlier.observations]
        boxes = [ViewBox.from_observation(observation, to_view) for observation in image.observations]
        is_copy = get_content_key(earlier) == get_content_key(image)
        # In a copy, positions are exact, and a textureless box has no correlation peak.
        get_patch = (lambda _: None) if is_copy else self._loader.get_patch
        for match in match_boxes(earlier_boxes, boxes, alignment, get_patch, allows_change=True):
            if not may_be_one_object([match.first], [match.second]):
                continue
            is_same = is_copy or self._has_same_appearance(match)
            score = match.score + (1 if is_copy else 0)
            homography, error = alignment.localize_homography(match.first.centre, match.first.size)
            geometry = compute_area_ratio(match), np.linalg.inv(to_view.homography) @ homography, error
            self.matches.append(SurveyMatch(match.first, match.second, score, is_same, *geometry))

    def _has_same_appearance(self, match: BoxMatch) -> bool:
        first_patch, second_patch = self._loader.get_patch(match.first), self._loader.get_patch(match.second)
        return bool(first_patch and second_patch and has_same_appearance(match, first_patch, second_patch))

    def _add_coverage(self, earlier: SurveyImage, members: dict[SurveyImage, Alignment], alignment: Alignment) -> None:
        for observation in earlier.observations:
            in_view = alignment.project_point(observation.centre)
            for image, to_view in islice(members.items(), _MAX_COVERING_COUNT):
                step = Alignment(np.linalg.inv(to_view.homography)).project_point(in_view.position)
                projection = PointProjection(
                    step.position, step.jacobian @ in_view.jacobian, in_view.uncertainty * step.scale
                )
                box = find_covered_box(observation, image, projection)
                if box and may_be_one_object([observation], [Observation(image, observation.class_name, box, None)]):
                    self.coverage.append(Coverage(observation, image, box))


def _get_image_key(image: SurveyImage) -> tuple[str, int | None, int | None]:
    return image.source, image.page, image.frame
