"""Associate observations within a survey, and with those of earlier surveys."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from sa_yolo.core.geodesy import SpatialIndex
from sa_yolo.inspection.registration.comparison import Coverage, SurveyComparison, SurveyMatch
from sa_yolo.inspection.registration.grouping import Grouping
from sa_yolo.inspection.registration.overlaps import SurveyRegistration
from sa_yolo.inspection.registration.position_veto import MAX_CAMERA_DISTANCE, get_camera_location
from sa_yolo.inspection.registration.references import ReferenceAligner
from sa_yolo.inspection.registration.scene_loader import SceneLoader
from sa_yolo.inspection.registration.views import build_views
from sa_yolo.inspection.registration.yaw_correction import ImageOverlap, correct_headings
from sa_yolo.inspection.survey import Observation, SurveyImage

__all__ = ["Associator", "Coverage", "SurveyMatch"]

_REFERENCE_IMAGE_COUNT = 3  # images without detections near each defect image, used to verify its yaw


class Associator:
    """Registers images and matches their boxes. Use one instance for a report, so that no scene is loaded twice.

    Args:
        result_directories: The output directories of `predict`, whose cached features are read.
    """

    def __init__(self, result_directories: Sequence[Path] = ()) -> None:
        self._loader = SceneLoader(result_directories)
        self._groups: list[list[Observation]] | None = None

    def group_observations(self, images: Sequence[SurveyImage]) -> list[list[Observation]]:
        """Return one group per object, in order of first observation and each best first. Also correct each yaw."""
        self._groups, overlaps = self._register_images(images)
        correct_headings(overlaps)
        return [list(group) for group in self._groups]

    def compare_surveys(
        self, earlier_images: Sequence[SurveyImage], images: Sequence[SurveyImage]
    ) -> tuple[list[SurveyMatch], list[Coverage]]:
        """Find the observations of `earlier_images` in `images`. Those may be from several earlier surveys.

        Matches are one-to-one within each pair of images. An earlier image that matches any observation of a current
        group is also compared with the group's best one. The groups of the last `group_observations` are reused.
        """
        earlier_images = [image for image in earlier_images if image.observations]
        if not earlier_images or not images:
            return [], []
        groups = self._register_images(images)[0] if self._groups is None else self._groups
        views = build_views(_select_images_near(images, earlier_images), Grouping(images), self._loader)
        comparison = SurveyComparison(images, views, groups, self._loader)
        comparison.compare_images(earlier_images)
        return comparison.matches, comparison.coverage

    def create_reference_aligner(self, references: Sequence[SurveyImage]) -> ReferenceAligner:
        return ReferenceAligner(references, self._loader)

    def serialize_scene(self, image: SurveyImage) -> bytes | None:
        """Return the value of `image.stored_scene` for later surveys, or None if its pixels are unavailable."""
        scene = self._loader.load_scene(image)
        if scene is None:
            return None
        boxes = [observation.corrected_box for observation in image.observations]
        return replace(scene, patches={box: scene.patches[box] for box in boxes if box in scene.patches}).serialize()

    def _register_images(self, images: Sequence[SurveyImage]) -> tuple[list[list[Observation]], list[ImageOverlap]]:
        grouping = Grouping(images)
        selected = _select_images_to_register(images)
        views = build_views(selected, grouping, self._loader) if len(selected) > 1 else []
        for view_index, view in enumerate(view for view in views if len(view.members) > 1):
            for image, alignment in view.members.items():
                area_scale = abs(float(np.linalg.det(alignment.homography[:2, :2])))
                image.fixed_view = (view_index, area_scale, *alignment.homography.round(6).ravel().tolist())
        registration = SurveyRegistration(views, grouping, self._loader)
        registration.register_views()
        return grouping.list_groups(), registration.overlaps


def _select_images_to_register(images: Sequence[SurveyImage]) -> list[SurveyImage]:
    negative_index = SpatialIndex(MAX_CAMERA_DISTANCE)
    for index, image in enumerate(images):
        if image.has_pixels and image.pose and image.location and not image.observations:
            negative_index.add_location(index, image.location)
    readable = {index: image for index, image in enumerate(images) if _may_have_scene(image)}
    reference_indices = set()
    for image in readable.values():
        if image.pose and image.location and any(not observation.is_equipment for observation in image.observations):
            reference_indices.update(negative_index.find_neighbours(image.location)[:_REFERENCE_IMAGE_COUNT])
    return [image for index, image in readable.items() if image.observations or index in reference_indices]


def _select_images_near(images: Sequence[SurveyImage], earlier_images: Sequence[SurveyImage]) -> list[SurveyImage]:
    """Return the readable images, except those that are too far from every earlier image to overlap it."""
    readable = [image for image in images if _may_have_scene(image)]
    earlier_index = SpatialIndex(MAX_CAMERA_DISTANCE)
    for index, image in enumerate(earlier_images):
        location = get_camera_location(image)
        if location is None:
            return readable
        earlier_index.add_location(index, location)
    locations = {image: get_camera_location(image) for image in readable}
    is_near = cache(lambda location: location is None or bool(earlier_index.find_neighbours(location)))
    return [image for image, location in locations.items() if is_near(location)]


def _may_have_scene(image: SurveyImage) -> bool:
    """The cache may have the scene of a missing image, but never that of a video frame."""
    return image.has_pixels or (image.content_id is not None and image.frame is None)
