"""Align images with a few reference images, such as those in which a scale is marked."""

from collections.abc import Sequence

from sa_yolo.inspection.registration.alignment import IDENTITY, Alignment
from sa_yolo.inspection.registration.overlaps import align_views
from sa_yolo.inspection.registration.position_veto import is_alignment_plausible, may_overlap
from sa_yolo.inspection.registration.scene_loader import SceneLoader, get_content_key
from sa_yolo.inspection.registration.thumbnails import SignatureIndex, compute_signature
from sa_yolo.inspection.registration.views import View
from sa_yolo.inspection.survey import SurveyImage

_CANDIDATE_COUNT = 8  # the most similar references


class ReferenceAligner:
    """Finds the reference that an image shows.

    Args:
        references: In order of preference.
        loader: Loads their scenes, and those of the images.
    """

    def __init__(self, references: Sequence[SurveyImage], loader: SceneLoader) -> None:
        self._loader = loader
        self._views = [View(image, scene) for image in references if (scene := loader.load_scene(image))]
        self._signatures = SignatureIndex[View]()
        for view in self._views:
            self._signatures.add_item(compute_signature(view.scene.thumbnail), view)

    def align_image(self, image: SurveyImage) -> tuple[SurveyImage, Alignment] | None:
        """Return a reference and the alignment to it. One of the same fixed view precedes one that only overlaps."""
        scene = self._loader.load_scene(image) if self._views else None
        if scene is None:
            return None
        similar_views = self._signatures.find_similar_items(compute_signature(scene.thumbnail), -1)
        candidates = [view for view in similar_views if may_overlap(image, view.image)][:_CANDIDATE_COUNT]
        for view in sorted(candidates, key=self._views.index):
            is_copy = get_content_key(image) == get_content_key(view.image)
            alignment = IDENTITY if is_copy else view.aligner.align_scene(scene)
            if alignment and is_alignment_plausible(image, view.image, alignment):
                return view.image, alignment
        for view in candidates:
            if alignment := align_views(View(image, scene), view):
                return view.image, alignment
        return None
