"""Choose the view that an image shows, and learn new views and new appearances of known ones."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.inspection.register.cameras import UnusableReason
from sa_yolo.inspection.registration.thumbnails import compute_signature
from sa_yolo.monitor.state import CameraStore
from sa_yolo.monitor.views.health import CONFIRMATION_COUNT
from sa_yolo.monitor.views.matching import GOOD_AGREEMENT, ViewMatch, align_overlap, match_reference
from sa_yolo.monitor.views.model import CameraView, Reference
from sa_yolo.monitor.views.texture import Texture, is_plain

_MAX_VIEW_COUNT = 64  # established ones; as many again may be provisional
_PROVISIONAL_CANDIDATE_COUNT = 3  # the provisional views that an image is compared with
_OVERLAP_CANDIDATE_COUNT = 3
_MAX_REFERENCE_COUNT = 4
_MIN_REFERENCE_INTERVAL = 3  # images of the view
_MIN_REFERENCE_AGREEMENT = 0.4
_ADOPTION_COUNT = 10  # consecutive images after which a new view is established
_MAX_UNKNOWN_COUNT = 32  # consecutive images without an established view, as in the first tour of the presets
_PLAIN_PRESET_VISIT_COUNT = 4
_MAX_COVERED_TEXTURE = 0.4  # the fraction of a view's texture that a cover leaves
_MAX_DARK_BRIGHTNESS = 25
_SIGNATURE_SCALE = 127


class ViewSelection(NamedTuple):
    """The result for one image.

    Args:
        reason: Why the image is unusable, or None.
        view: The view in which to track its detections, or None.
        to_view: The homography from the image's pixels to the view's.
        is_plain: Whether the view has no background that could reveal a cover.
        is_confirmed: Whether `reason` rests on several images already.
    """

    reason: UnusableReason | None
    view: CameraView | None = None
    to_view: np.ndarray = np.eye(3)
    is_plain: bool = False
    is_confirmed: bool = False


@dataclass
class ViewSet:
    """A camera's views.

    Args:
        next_index: The index of the next new view.
        sequence: The number of images that have been assigned to a view.
        visit_length: The number of consecutive ones that showed the latest view.
        unknown_count: The number of consecutive ones that showed no established view.
    """

    views: list[CameraView] = field(default_factory=list)
    next_index: int = 0
    sequence: int = 0
    visit_length: int = 0
    unknown_count: int = 0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ViewSet":
        return replace(cls(**data), views=list(map(CameraView.from_json, data["views"])))

    @property
    def established_views(self) -> list[CameraView]:
        return [view for view in self.views if view.is_established]


class ViewSelector:
    """Updates `view_set` with each image. The references' textures are in `store`."""

    def __init__(self, view_set: ViewSet, store: CameraStore) -> None:
        self._set = view_set
        self._store = store

    def select_view(self, texture: Texture) -> ViewSelection:
        matches = self._match_views(texture)
        best = max(matches, key=lambda match: match.rank, default=None)
        if best and best.is_blurred:
            return ViewSelection("blurred")
        if best and best.is_same_view:
            view, to_view, has_no_background = best.view, best.to_view, best.is_plain
            self._update_references(texture, best)
        else:
            has_lost_texture, has_no_background = self._has_lost_texture(matches), is_plain(texture.is_textured)
            if has_lost_texture and texture.brightness < _MAX_DARK_BRIGHTNESS:
                return ViewSelection("black")
            view, to_view = self._add_view(texture), np.eye(3)
            view.may_be_cover = has_lost_texture and has_no_background
        self._record_visit(view, texture)
        if view.may_be_cover and (not view.is_established or self._set.visit_length > 2 * view.longest_visit):
            return ViewSelection("covered")
        has_moved = self._set.visit_length >= CONFIRMATION_COUNT or self._set.unknown_count > _MAX_UNKNOWN_COUNT
        reason: UnusableReason | None = "moved" if has_moved and not view.is_established else None
        return ViewSelection(reason, view, to_view, has_no_background, is_confirmed=reason is not None)

    def find_overlaps(self, texture: Texture, view: CameraView) -> list[tuple[CameraView, np.ndarray]]:
        """Return the other views with defects that `texture` overlaps, and the homography to each."""
        others = [other for other in self._sort_views(texture) if other is not view and other.defect_boxes]
        latest = sorted(others, key=lambda other: -other.last_sequence)[:1]
        overlaps = []
        for other in [*latest, *(other for other in others if other not in latest)][:_OVERLAP_CANDIDATE_COUNT]:
            reference = other.references[0]
            if (homography := align_overlap(texture, reference, self._read_texture(other, reference))) is not None:
                overlaps.append((other, homography))
        return overlaps

    def match_view(self, texture: Texture, view: CameraView) -> ViewMatch:
        """Return the best match of `texture` with a reference of `view`."""
        matches = []
        for reference in view.references:
            matches.append(match_reference(texture, view, reference, self._read_texture(view, reference)))
            if _is_conclusive(matches[-1]):
                break
        return max(matches, key=lambda match: match.rank)

    def _match_views(self, texture: Texture) -> list[ViewMatch]:
        views = self._sort_views(texture)
        provisional_views = [view for view in views if not view.is_established][:_PROVISIONAL_CANDIDATE_COUNT]
        matches = []
        for view in (view for view in views if view.is_established or view in provisional_views):
            matches.append(self.match_view(texture, view))
            if _is_conclusive(matches[-1]):
                break
        # A provisional view may be a known one behind an obstacle, or out of focus.
        known_matches = [match for match in matches if match.view.is_established and match.is_same_view]
        return [match for match in known_matches if not match.is_plain] or matches

    def _sort_views(self, texture: Texture) -> list[CameraView]:
        signature = compute_signature(texture.scene.thumbnail)
        return sorted(
            self._set.views, key=lambda view: -signature @ np.frombuffer(bytes.fromhex(view.signature), np.int8)
        )

    def _has_lost_texture(self, matches: list[ViewMatch]) -> bool:
        """Return whether the image lacks the texture of the established view that was last seen."""
        established = (match for match in matches if match.view.is_established and not match.is_plain)
        latest = max(established, key=lambda match: match.view.last_sequence, default=None)
        return latest is not None and latest.comparison.retained_fraction < _MAX_COVERED_TEXTURE

    def _record_visit(self, view: CameraView, texture: Texture) -> None:
        view_set = self._set
        if not view.image_count or view.last_sequence != view_set.sequence:
            for previous in (other for other in view_set.views if other.last_sequence == view_set.sequence):
                previous.longest_visit = max(previous.longest_visit, view_set.visit_length)
            view.visit_count += 1
            view_set.visit_length = 0
        view_set.sequence += 1
        view_set.visit_length += 1
        view.last_sequence = view_set.sequence
        view.image_count += 1
        view.signature = (compute_signature(texture.scene.thumbnail) * _SIGNATURE_SCALE).astype(np.int8).tobytes().hex()
        if view.may_be_cover:
            view.is_established = view.visit_count >= _PLAIN_PRESET_VISIT_COUNT
        elif view.visit_count > 1 or view_set.visit_length >= _ADOPTION_COUNT or not view.index:
            view.is_established = True
        view_set.unknown_count = 0 if view.is_established else view_set.unknown_count + 1

    def _add_view(self, texture: Texture) -> CameraView:
        view_set = self._set
        for is_established in (False, True):
            group = [view for view in view_set.views if view.is_established == is_established]
            if len(group) >= _MAX_VIEW_COUNT:  # its defects stay open in the register
                evicted = min(group, key=lambda view: (bool(view.defect_boxes), view.last_sequence))
                view_set.views.remove(evicted)
                self._store.delete_view(evicted.index)
        view = CameraView(view_set.next_index, list(texture.size), last_sequence=-1)
        view_set.next_index += 1
        view_set.views.append(view)
        self._add_reference(view, texture, np.eye(3), 1.0)
        return view

    def _update_references(self, texture: Texture, match: ViewMatch) -> None:
        view, agreement = match.view, match.comparison.agreement
        view.references.sort(key=lambda reference: reference != match.reference)
        is_new_appearance = _MIN_REFERENCE_AGREEMENT <= agreement < GOOD_AGREEMENT and not match.is_plain
        if is_new_appearance and view.image_count - view.last_reference_count >= _MIN_REFERENCE_INTERVAL:
            self._add_reference(view, texture, match.to_view, match.sharpness)

    def _add_reference(self, view: CameraView, texture: Texture, to_view: np.ndarray, sharpness: float) -> None:
        slot = len(view.references)
        if slot == _MAX_REFERENCE_COUNT:  # the first reference stays, so that the coordinates cannot drift
            replaced = next(reference for reference in reversed(view.references) if reference.slot)
            view.references.remove(replaced)
            slot = replaced.slot
        view.references.insert(0, Reference(slot, list(texture.size), to_view.tolist(), sharpness))
        view.last_reference_count = view.image_count
        self._store.write_array(f"reference/{slot}", texture.gray, view.index)

    def _read_texture(self, view: CameraView, reference: Reference) -> Texture:
        return Texture(self._store.read_array(f"reference/{reference.slot}", view.index), reference.size)


def _is_conclusive(match: ViewMatch) -> bool:
    return match.is_same_view and match.comparison.agreement >= GOOD_AGREEMENT and match.view.is_established
