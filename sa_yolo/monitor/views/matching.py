"""Align an image with one reference of a view."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.alignment import Alignment, FixedViewAligner, align_features
from sa_yolo.inspection.registration.features import extract_features
from sa_yolo.monitor.tracking.frames import project_boxes
from sa_yolo.monitor.views.model import CameraView, Reference
from sa_yolo.monitor.views.texture import Texture, TextureComparison, compare_textures, is_plain

GOOD_AGREEMENT = 0.7
_MIN_AGREEMENT = 0.3
_MIN_PLAIN_AGREEMENT = 0.5
_MIN_PHASE_RESPONSE = 0.08
_MAX_SHIFT = 0.08  # of the image's centre within one view, as a fraction of the long side
_MAX_ZOOM = 1.15
_MAX_PLAIN_ZOOM = 1.02  # a larger one may be the growth of a stain that is the only texture
_MAX_BLANK_FRACTION = 0.05  # of the cells that are textured
_MAX_OBJECT_FRACTION = 0.4  # the same, for objects on a blank background
_MAX_BLURRED_SHARPNESS = 0.42
_MIN_BLURRED_CORRELATION = 0.45


class ViewMatch(NamedTuple):
    """An image against one reference.

    Args:
        to_view: The homography from the image's pixels to the view's.
        is_plain: Whether the reference has no background to compare.
        is_same_view: Whether the image shows the view. A blurred one may be too poor to tell.
    """

    view: CameraView
    reference: Reference
    to_view: np.ndarray
    comparison: TextureComparison
    is_plain: bool
    is_same_view: bool

    @property
    def sharpness(self) -> float:
        return min(self.comparison.sharpness * self.reference.sharpness, 1)

    @property
    def is_blurred(self) -> bool:
        is_recognizable = self.comparison.layout_correlation > _MIN_BLURRED_CORRELATION
        return is_recognizable and self.sharpness < _MAX_BLURRED_SHARPNESS and not self.is_plain

    @property
    def rank(self) -> tuple[bool, float]:
        return self.is_same_view or self.is_blurred, self.comparison.agreement


def match_reference(texture: Texture, view: CameraView, reference: Reference, stored: Texture) -> ViewMatch:
    """Return the best alignment of `texture` with `reference`, whose texture is `stored`."""
    reference_to_view = np.array(reference.to_view)
    cells = stored.select_background_cells(project_boxes(view.defect_boxes, np.linalg.inv(reference_to_view)))
    has_no_background = is_plain(cells)
    matches: list[ViewMatch] = []
    for homography in _iterate_alignments(texture, stored):
        to_view = reference_to_view @ homography
        if not _is_within_view(to_view, texture, view, has_no_background):
            continue
        warped = texture.warp_to(stored, homography)
        comparison = compare_textures(warped, stored, cells)
        is_same_view = comparison.agreement >= (_MIN_PLAIN_AGREEMENT if has_no_background else _MIN_AGREEMENT)
        if has_no_background and not is_same_view:
            is_same_view = _may_share_plain_background(cells, texture.is_textured)
        matches.append(ViewMatch(view, reference, to_view, comparison, has_no_background, is_same_view))
        if is_same_view and comparison.agreement >= GOOD_AGREEMENT:
            break
    no_match = ViewMatch(view, reference, reference_to_view, TextureComparison(0, 1, 0, 1), has_no_background, False)
    return max(matches, key=lambda match: match.rank, default=no_match)


def align_overlap(texture: Texture, reference: Reference, stored: Texture) -> np.ndarray | None:
    """Return the homography from `texture` to a view that it overlaps after any pan or zoom, or else None."""
    for item in (texture, stored):
        item.scene.features = item.scene.features or extract_features(item.gray, *item.size)
    alignment = align_features(texture.scene, stored.scene, is_nadir_pair=False)
    return None if alignment is None else reference.to_view @ alignment.homography


def _iterate_alignments(texture: Texture, stored: Texture) -> Iterator[np.ndarray]:
    """Yield homographies to `stored`: from optical flow, from phase correlation, and without any motion."""
    if alignment := FixedViewAligner(stored.scene).align_scene(texture.scene):
        yield alignment.homography
    resize = np.diag([*np.divide(stored.size, texture.size), 1])
    if texture.gray.shape == stored.gray.shape and min(stored.gray.shape) > 1:
        # Phase correlation of edges tolerates occlusion and a switch to infrared, which optical flow does not.
        window = cv2.createHanningWindow(stored.gray.shape[::-1], cv2.CV_32F) ** 0.25
        shift, response = cv2.phaseCorrelate(texture.edges * window, stored.edges * window)
        translation = np.eye(3)
        translation[:2, 2] = shift / stored.from_original.diagonal()[:2]
        if response >= _MIN_PHASE_RESPONSE:
            yield translation @ resize
    yield resize


def _is_within_view(to_view: np.ndarray, texture: Texture, view: CameraView, has_no_background: bool) -> bool:
    projection = Alignment(to_view).project_point(np.divide(texture.size, 2))
    shift = np.hypot(*(projection.position - np.divide(view.size, 2))) / max(view.size)
    zoom = projection.scale * max(texture.size) / max(view.size)
    max_zoom = _MAX_PLAIN_ZOOM if has_no_background else _MAX_ZOOM
    return bool(shift <= _MAX_SHIFT and 1 / max_zoom <= zoom <= max_zoom)


def _may_share_plain_background(first_cells: np.ndarray, second_cells: np.ndarray) -> bool:
    """Return whether one image is blank, and the other has at most a few objects."""
    smaller, larger = sorted((float(first_cells.mean()), float(second_cells.mean())))
    return smaller <= _MAX_BLANK_FRACTION and larger <= _MAX_OBJECT_FRACTION
