"""Cluster near-identical images, such as a fixed camera's, so that one image per view is registered with others."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from sa_yolo.inspection.registration.alignment import IDENTITY, Alignment, FixedViewAligner
from sa_yolo.inspection.registration.box_matching import (
    BOX_NOISE,
    ViewBox,
    compute_class_penalty,
    is_displaced,
    iterate_nearby_pairs,
    match_boxes,
)
from sa_yolo.inspection.registration.grouping import Grouping, get_rank_key
from sa_yolo.inspection.registration.position_veto import is_alignment_plausible, may_overlap
from sa_yolo.inspection.registration.scene import THUMBNAIL_SIDE, Scene
from sa_yolo.inspection.registration.scene_loader import SceneLoader, get_content_key
from sa_yolo.inspection.registration.thumbnails import SignatureIndex, compute_signature
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import SurveyImage

MIN_SIGNATURE_CORRELATION = 0.6
_CANDIDATE_VIEW_COUNT = 2
_VERIFIED_OBSERVATION_COUNT = 2  # per object; further ones match by position alone, which is faster
_MAX_SIZE_RATIO = 3.0  # between the sides of two boxes of one object in a fixed view


class View:
    """A reference image, and the images that differ from it only by a small motion, lighting or noise.

    Attributes:
        members: The alignment of each image with the reference, which is the first.
        boxes: For each object, its best observation with the mean box of all its observations.
    """

    def __init__(self, image: SurveyImage, scene: Scene) -> None:
        self.image = image
        self.scene = scene
        self.members = {image: IDENTITY}
        self.boxes = [ViewBox.from_observation(observation) for observation in image.observations]
        self._observation_counts = dict.fromkeys(self.boxes, 1)

    @cached_property
    def aligner(self) -> FixedViewAligner:
        return FixedViewAligner(self.scene)

    def add_member(self, image: SurveyImage, alignment: Alignment, grouping: Grouping, loader: SceneLoader) -> None:
        """Add `image`, and merge its observations with the objects at their positions."""
        self.members[image] = alignment
        new_boxes = [ViewBox.from_observation(observation, alignment) for observation in image.observations]
        unmatched = dict.fromkeys(new_boxes)
        for new_box, box in _match_positions(new_boxes, self.boxes, alignment.uncertainty):
            is_verified = self._observation_counts.get(box, 0) > _VERIFIED_OBSERVATION_COUNT
            if not is_verified and is_displaced(new_box, box, loader.get_patch):
                continue
            if grouping.merge_groups(new_box.observation, box.observation):
                if new_box in unmatched:
                    del unmatched[new_box]
                    self._update_box(box, new_box)
                else:  # an outlier had split one object into two
                    del self._observation_counts[box]
        self.boxes = list(self._observation_counts)
        # Parallax or the alignment's error can exceed the size of a tiny box.
        imprecise = Alignment(np.eye(3), uncertainty=self.scene.long_side / THUMBNAIL_SIDE)
        for match in match_boxes(list(unmatched), self.boxes, imprecise, loader.get_patch) if unmatched else ():
            grouping.merge_groups(match.first, match.second)
        for new_box in unmatched:
            if not any(grouping.are_grouped(new_box.observation, box.observation) for box in self.boxes):
                self._observation_counts[new_box] = 1
        self.boxes = list(self._observation_counts)

    def _update_box(self, box: ViewBox, new_box: ViewBox) -> None:
        self._observation_counts[box] += 1
        weight = max(1 / self._observation_counts[box], 0.1)  # a moving average, which follows slow growth
        box.centre = box.centre + weight * (new_box.centre - box.centre)
        box.size = box.size + weight * (new_box.size - box.size)
        if get_rank_key(new_box.observation) > get_rank_key(box.observation):
            box.observation, box.to_view = new_box.observation, new_box.to_view


def build_views(images: Sequence[SurveyImage], grouping: Grouping, loader: SceneLoader) -> list[View]:
    """Return the views of the readable `images`, and merge the observations within each in `grouping`."""
    views: list[View] = []
    signatures = SignatureIndex[View]()
    by_content: dict[object, tuple[View, Alignment]] = {}
    previous_views: list[View] = []
    with StageProgress("Extracting features", len(images)) as progress:
        for image, scene in zip(images, loader.iterate_scenes(images), strict=True):
            progress.advance()
            if scene is None:
                continue
            signature = compute_signature(scene.thumbnail)
            membership = by_content.get(get_content_key(image))
            if membership is None or not is_alignment_plausible(image, membership[0].image, membership[1]):
                similar_views = signatures.find_similar_items(signature, MIN_SIGNATURE_CORRELATION)
                # Lighting can change the signature of a fixed camera's view, so the last one is tried too.
                membership = _find_view(image, scene, similar_views) or _find_view(
                    image, scene, [view for view in previous_views if view not in similar_views[:_CANDIDATE_VIEW_COUNT]]
                )
            if membership:
                membership[0].add_member(image, membership[1], grouping, loader)
            else:
                membership = View(image, scene), IDENTITY
                views.append(membership[0])
                signatures.add_item(signature, membership[0])
            by_content[get_content_key(image)] = membership
            previous_views = [membership[0]] if len(membership[0].members) > 1 else []
    return views


def _find_view(image: SurveyImage, scene: Scene, candidates: Iterable[View]) -> tuple[View, Alignment] | None:
    for view in islice((view for view in candidates if may_overlap(image, view.image)), _CANDIDATE_VIEW_COUNT):
        alignment = view.aligner.align_scene(scene)
        if alignment and is_alignment_plausible(image, view.image, alignment):
            return view, alignment
    return None


def _match_positions(
    new_boxes: list[ViewBox], boxes: list[ViewBox], uncertainty: float
) -> list[tuple[ViewBox, ViewBox]]:
    """Return every pair of boxes at one position, best first."""
    pairs = []
    for new_box, box, _ in iterate_nearby_pairs(new_boxes, boxes, IDENTITY):
        smaller_side, larger_side = sorted(math.sqrt(size[0] * size[1]) for size in (new_box.size, box.size))
        shift = float(
            (np.abs(new_box.centre - box.centre) / (np.maximum(new_box.size, box.size) + 2 * BOX_NOISE)).max()
        )
        if shift <= 0.5 and larger_side <= _MAX_SIZE_RATIO * smaller_side + BOX_NOISE and uncertainty < larger_side / 2:
            cost = shift + 1 - smaller_side / larger_side + compute_class_penalty(new_box.observation, box.observation)
            pairs.append((cost, new_box, box))
    return [(new_box, box) for _, new_box, box in sorted(pairs, key=lambda pair: pair[0])]
