"""Track detections in a camera's views, whose tracks and previews are in its store."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from sa_yolo.monitor.sources.captures import CapturedImage
from sa_yolo.monitor.state import CameraStore
from sa_yolo.monitor.tracking.frames import AlignedFrame, Lighting, decode_jpeg, encode_jpeg
from sa_yolo.monitor.tracking.rules import CONFIRMATION_COUNT, GROWTH_STEP, ImageContext, TrackChange
from sa_yolo.monitor.tracking.tracker import PreviewRecord, TrackingResult, ViewTracks, prune_tracks, update_tracks
from sa_yolo.monitor.tracking.tracks import Detection, Track
from sa_yolo.monitor.views.model import CameraView
from sa_yolo.monitor.views.selection import ViewSelection

TRACKS_KEY = "tracks"
_NEW_VIEW_IMAGE_COUNT = 2 * CONFIRMATION_COUNT
_MIN_VISIBLE_FRACTION = 0.3  # of a defect that is inherited from an overlapping view


class ViewTracker:
    """Applies one image to the tracks of its view. Nothing is stored until `save_state`.

    Args:
        selection: The image's view.
        preview: The image at `PREVIEW_SIDE`.
    """

    def __init__(
        self, store: CameraStore, selection: ViewSelection, capture: CapturedImage, preview: np.ndarray
    ) -> None:
        assert selection.view is not None
        self._store = store
        self._view = selection.view
        self._selection = selection
        self._capture = capture
        self._preview = preview
        self._state = read_tracks(store, self._view.index)
        lighting = Lighting.from_pixels(preview)
        self._frame = AlignedFrame(capture.pixels, selection.to_view, lighting)
        to_original = np.diag([*np.divide(capture.pixels.shape[1::-1], preview.shape[1::-1]), 1])
        self._record = PreviewRecord((selection.to_view @ to_original).tolist(), lighting)

    def inherit_defects(self, other_view: CameraView, to_other_view: np.ndarray) -> None:
        """Copy the defects of a view that this image overlaps, so that a camera's move does not make them new."""
        homography = self._selection.to_view @ np.linalg.inv(to_other_view)
        known_ids = {None, *(track.defect_id for track in self._state.tracks)}
        for track in read_tracks(self._store, other_view.index).tracks:
            detection = track.detection.project(homography)
            is_visible = self._frame.compute_visible_fraction(detection.box) >= _MIN_VISIBLE_FRACTION
            if is_visible and track.defect_id not in known_ids:
                copy = replace(track, detection=detection, background_patch=None)
                copy.reset_presence(track.is_present)
                self._state.tracks.append(copy)

    def track_detections(self, detections: Sequence[Detection], is_repeat: bool) -> TrackingResult:
        """Update the tracks with `detections`, which are in the image's pixels."""
        capture, selection = self._capture, self._selection
        context = ImageContext(
            self._frame,
            cache(self._read_preview),
            self._view.size,
            selection.is_plain,
            is_current=not (is_repeat or capture.is_late),
            is_new_view=self._view.image_count <= _NEW_VIEW_IMAGE_COUNT,
        )
        paused_tracks = [track for track in self._state.tracks if self._is_outdated_for(track)]
        in_view = [detection.project(selection.to_view) for detection in detections]
        return update_tracks(self._state, in_view, context, paused_tracks)

    def save_state(self) -> None:
        state, view = self._state, self._view
        prune_tracks(state)
        self._store.write_bytes(_get_preview_key(state.preview_count), encode_jpeg(self._preview), view.index)
        state.previews = [*state.previews, self._record][-CONFIRMATION_COUNT:]
        state.preview_count += 1
        self._store.write_json(TRACKS_KEY, state, view.index)
        view.defect_boxes = [track.detection.box for track in state.tracks if track.defect_id]

    def _read_preview(self, age: int) -> AlignedFrame | None:
        if age > len(self._state.previews):
            return None
        record, pixels = self._record, self._preview
        if age:
            record = self._state.previews[-age]
            pixels = decode_jpeg(
                self._store.read_bytes(_get_preview_key(self._state.preview_count - age), self._view.index)
            )
        return AlignedFrame(pixels, np.array(record.to_view), record.lighting)

    def _is_outdated_for(self, track: Track) -> bool:
        """Return whether the image may show a defect as it was before it was cleared or repaired."""
        start, end = track.ignored_period or (0, 0)
        return bool(track.defect_id) and (self._capture.is_late or start <= self._capture.time.timestamp() < end)


def read_tracks(store: CameraStore, view_index: int) -> ViewTracks:
    return ViewTracks.from_json(store.read_json(TRACKS_KEY, view_index))


def propagate_changes(store: CameraStore, changes: Sequence[TrackChange], other_views: Sequence[CameraView]) -> None:
    """Apply `changes` to the same defects in overlapping views, which must not raise the events again."""
    by_defect_id = {change.track.defect_id: change for change in changes}
    for view in (view for view in other_views if view.defect_boxes):
        state = read_tracks(store, view.index)
        tracks = [track for track in state.tracks if track.defect_id in by_defect_id]
        for track in tracks:
            change = by_defect_id[track.defect_id]
            track.status = track.ignored_period = None
            if change.area_ratio and track.baseline:
                track.min_level = max(track.min_level, 1) * max(change.area_ratio.value, GROWTH_STEP)
            else:
                track.reset_presence(change.track.is_present)
        if tracks:
            store.write_json(TRACKS_KEY, state, view.index)


def _get_preview_key(preview_index: int) -> str:
    return f"preview/{preview_index % CONFIRMATION_COUNT}"
