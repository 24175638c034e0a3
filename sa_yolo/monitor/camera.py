"""Apply one capture to its camera's stored state, and raise the events that it confirms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from sa_yolo.core.polygons import convert_to_geometry
from sa_yolo.inspection.register.cameras import CameraStatus, UnusableReason
from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.io.images import decode_image, encode_image
from sa_yolo.monitor.config import CameraConfig
from sa_yolo.monitor.events import AlarmEvent
from sa_yolo.monitor.evidence import EvidenceRecorder, LocatedImage, create_event, format_capture_time
from sa_yolo.monitor.outbox import enqueue_event
from sa_yolo.monitor.register import WatchRegister
from sa_yolo.monitor.sources.captures import Capture, CapturedImage, Unreachable
from sa_yolo.monitor.state import CameraStore
from sa_yolo.monitor.tracking.frames import PREVIEW_SIDE
from sa_yolo.monitor.tracking.tracks import Detection
from sa_yolo.monitor.view_tracking import ViewTracker, propagate_changes
from sa_yolo.monitor.views.health import CameraHealth
from sa_yolo.monitor.views.selection import ViewSelection, ViewSelector, ViewSet
from sa_yolo.monitor.views.texture import Texture, compute_checksum

if TYPE_CHECKING:
    from shapely import Geometry

_STATE_KEY = "camera"
_MIN_IGNORED_FRACTION = 0.5  # of a detection's area
_OVERLAP_IMAGE_COUNT = 2  # a new view's first images, which are compared with the other views
_DETAILS: dict[UnusableReason | None, str] = {
    "black": "the image is too dark to show anything",
    "blurred": "the image has lost its fine detail",
    "frozen": "the same image keeps arriving",
    "covered": "most of the view is hidden",
    "moved": "the image shows none of the known views",
}


@dataclass
class CameraState:
    """`sequence` is the number of captures so far."""

    health: CameraHealth = field(default_factory=CameraHealth)
    view_set: ViewSet = field(default_factory=ViewSet)
    sequence: int = 0


class CameraMonitor:
    """Holds no state between captures. `model` is the hash of the model."""

    def __init__(self, config: CameraConfig, register: WatchRegister, model: str | None) -> None:
        self._config = config
        self._register = register
        self._model = model
        self._store = CameraStore(register.database, config.name)
        self._marked_texture = self._read_marked_texture()

    def process_capture(self, capture: Capture, detections: Sequence[Detection] = ()) -> list[AlarmEvent]:
        """Update the state and enqueue the events, in the caller's transaction."""
        state = self._read_state()
        state.sequence += 1
        events: list[tuple[AlarmEvent, bytes | None]] = []
        if isinstance(capture, Unreachable):
            events += self._update_health(state, capture, ViewSelection("unreachable", is_confirmed=capture.is_final))
        else:
            preview = downscale_image(capture.pixels, PREVIEW_SIDE)
            texture = Texture.from_pixels(preview, capture.pixels.shape[1::-1])
            selector = ViewSelector(state.view_set, self._store)
            state.health.record_checksum(compute_checksum(capture.pixels))
            selection = ViewSelection("black") if texture.is_black else selector.select_view(texture)
            # Repeats count towards a new defect until the freeze is confirmed, so that one is not missed.
            if state.health.is_frozen and selection.reason is None:
                selection = selection._replace(reason="frozen")
            if not capture.is_late:
                events += self._update_health(state, capture, selection, preview)
            if selection.view and not (state.health.is_frozen and state.health.reason == "frozen"):
                tracker = ViewTracker(self._store, selection, capture, preview)
                if selection.view.image_count <= _OVERLAP_IMAGE_COUNT:
                    for other_view, homography in selector.find_overlaps(texture, selection.view):
                        tracker.inherit_defects(other_view, homography)
                events += self._track_defects(state, tracker, selection, capture, detections)
                tracker.save_state()
        self._store.write_json(_STATE_KEY, state)
        for event, crop in events:
            enqueue_event(self._register.database, event, crop)
        return [event for event, _ in events]

    def _read_state(self) -> CameraState:
        data = self._store.read_json(_STATE_KEY)
        if data is None:
            return CameraState()
        return CameraState(CameraHealth(**data["health"]), ViewSet.from_json(data["view_set"]), data["sequence"])

    def _update_health(
        self, state: CameraState, capture: Capture, selection: ViewSelection, preview: np.ndarray | None = None
    ) -> list[tuple[AlarmEvent, bytes | None]]:
        health, time = state.health, format_capture_time(capture)
        status = self._register.read_status(capture.camera) or CameraStatus(capture.camera, None, "", time, None, 0)
        event_type = health.record_result(selection.reason, selection.is_confirmed)
        previous_reason = status.reason
        if health.reason != previous_reason:
            detail = capture.detail if isinstance(capture, Unreachable) else _DETAILS.get(health.reason, "")
            status = status._replace(reason=health.reason, detail=detail, since=time)
        if preview is not None:
            image = encode_image(PIL.Image.fromarray(preview), "JPEG", quality=60)
            status = status._replace(image=image, image_time=time, view_count=len(state.view_set.established_views))
        self._register.write_status(status)
        if event_type is None:
            return []
        fields = {"reason": health.reason or previous_reason, "detail": status.detail}
        return [(create_event(event_type, capture, state.sequence, fields), status.image)]

    def _track_defects(
        self,
        state: CameraState,
        tracker: ViewTracker,
        selection: ViewSelection,
        capture: CapturedImage,
        detections: Sequence[Detection],
    ) -> list[tuple[AlarmEvent, bytes]]:
        assert selection.view is not None
        tracked: list[Detection] = []
        others: list[Detection] = []
        for detection in detections:
            is_equipment = detection.class_name in self._register.survey.equipment
            (others if is_equipment or self._is_ignored(detection, capture) else tracked).append(detection)
        result = tracker.track_detections(tracked, is_repeat=state.health.repeat_count > 0)
        if not result.changes:  # a change adds observations, which must outrank the previous ones by `last_seen`
            for track in result.detection_indices:
                if track.is_present and track.observation_id and not capture.is_late:
                    self._register.set_last_seen(track.observation_id, format_capture_time(capture))
            return []
        located = LocatedImage(
            capture, tracked, others, selection.view.index, selection.to_view, state.sequence, self._model
        )
        recorder = EvidenceRecorder(self._register, located, result)
        events = recorder.record_changes(self._config.scale, self._align_with_marks(state, selection))
        other_views = [view for view in state.view_set.views if view is not selection.view]
        propagate_changes(self._store, result.changes, other_views)
        return events

    @cached_property
    def _ignored_area(self) -> "Geometry":
        import shapely

        return shapely.union_all(
            [convert_to_geometry([np.array(region, np.float32)]) for region in self._config.ignore]
        )

    def _is_ignored(self, detection: Detection, capture: CapturedImage) -> bool:
        if not self._config.ignore:
            return False
        geometry = detection.to_region(capture.pixels.shape[1::-1]).geometry
        return geometry.intersection(self._ignored_area).area >= _MIN_IGNORED_FRACTION * geometry.area

    def _read_marked_texture(self) -> Texture | None:
        marks = self._config.scale
        if marks is None or marks.image is None:
            return None
        pixels = decode_image(marks.image)
        marks.check_image_size(pixels.shape[1], pixels.shape[0], f"The scale of camera {self._config.name}")
        return Texture.from_pixels(pixels, pixels.shape[1::-1])

    def _align_with_marks(self, state: CameraState, selection: ViewSelection) -> np.ndarray | None:
        """Return the homography to the scale's image, if it shows this view. Without one, the first view is marked."""
        assert selection.view is not None
        if self._marked_texture is None:
            return None if selection.view.index else selection.to_view
        match = ViewSelector(state.view_set, self._store).match_view(self._marked_texture, selection.view)
        return np.linalg.inv(match.to_view) @ selection.to_view if match.is_same_view else None
