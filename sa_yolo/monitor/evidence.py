"""Store an image that confirms changes, and build their events."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from sa_yolo.drawing.boxes import iterate_box_crops
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.inspection.area.scale import PlaneScale
from sa_yolo.inspection.survey import MarkedView, Observation, SurveyImage, compute_digest
from sa_yolo.io.camera import read_capture_metadata
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.io.files import open_atomic
from sa_yolo.io.images import encode_image
from sa_yolo.monitor.events import AlarmEvent, EventType
from sa_yolo.monitor.register import WatchRegister
from sa_yolo.monitor.sources.captures import Capture, CapturedImage
from sa_yolo.monitor.tracking.rules import TrackChange
from sa_yolo.monitor.tracking.tracker import TrackingResult
from sa_yolo.monitor.tracking.tracks import Detection, Track
from sa_yolo.reports.crops import encode_view

IMAGES_DIRECTORY = "images"
REOPENING_AUTHOR = "sa-yolo watch"
_JPEG_START = b"\xff\xd8\xff"
_CROP_SIDE = 384
_REGISTRATION_ERROR = 0.02  # relative, of an area


class LocatedImage(NamedTuple):
    """An image with its detections, and its relation to its view.

    Args:
        detections: The tracked ones, in the image's pixels.
        other_detections: Equipment, and those in ignored regions.
        to_view: The homography from the image's pixels to the view's.
        sequence: The number of captures that the camera has had, which makes ids unique.
        model: The hash of the model.
    """

    capture: CapturedImage
    detections: Sequence[Detection]
    other_detections: Sequence[Detection]
    view_index: int
    to_view: np.ndarray
    sequence: int
    model: str | None


def create_event(
    event_type: EventType, capture: Capture, sequence: int, fields: dict[str, Any], defect_id: str | None = None
) -> AlarmEvent:
    """Return an event whose id depends only on the camera's captures, so that repeating them after a kill keeps it."""
    event_id = compute_digest(_identify_capture(capture, sequence), event_type, defect_id)
    return AlarmEvent(event_id, event_type, capture.time, capture.camera, defect_id, fields)


def format_capture_time(capture: Capture) -> str:
    return capture.time.astimezone().isoformat(timespec="seconds")


class EvidenceRecorder:
    """Records the changes that one image confirms, in the caller's transaction."""

    def __init__(self, register: WatchRegister, located: LocatedImage, result: TrackingResult) -> None:
        self._register = register
        self._located = located
        self._result = result
        capture = located.capture
        image_id = _identify_capture(capture, located.sequence)
        name = f"{IMAGES_DIRECTORY}/{capture.camera}/{capture.time.astimezone(UTC):%Y%m%dT%H%M%SZ}-{image_id[:8]}.jpg"
        height, width = capture.pixels.shape[:2]
        self._image = SurveyImage(name, width, height, id=image_id, recorded_path=name, model=located.model)
        self._new_ids: set[str] = set()

    def record_changes(self, marks: ScaleMarks | None, to_marked: np.ndarray | None) -> list[tuple[AlarmEvent, bytes]]:
        """Store the image and the changes, and return each event with its crop.

        Args:
            marks: The camera's scale.
            to_marked: The homography from this image to the marked one, or None if that shows another view.
        """
        scale = None
        if marks and to_marked is not None:
            scale = marks.build_scale().transfer_to_image(to_marked)
            marks_id = self._register.add_scale_marks(marks)
            self._image.marked_view = MarkedView(marks_id, _REGISTRATION_ERROR, to_marked.ravel().tolist())
        self._write_file()
        changed_tracks = [change.track for change in self._result.changes]
        tracks = [
            track for track in dict.fromkeys([*changed_tracks, *self._result.detection_indices]) if track.is_present
        ]
        for track in tracks:
            self._add_observation(track)
        entry = self._build_entry(tracks)
        self._register.add_image(self._image, encode_view(self._located.capture.pixels), entry)
        return [self._record_change(change, scale) for change in self._result.changes]

    def _write_file(self) -> None:
        """The file is complete before its rows are committed. Retention deletes one that a kill leaves behind."""
        capture, image = self._located.capture, self._image
        content = capture.content
        if not (content and content.startswith(_JPEG_START)):
            content = encode_image(PIL.Image.fromarray(capture.pixels), "JPEG", quality=95)
        file = self._register.directory / image.recorded_path
        file.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(file) as output:
            output.write(content)
        image.content_id = compute_content_id(file)
        image.capture = read_capture_metadata(file)._replace(time=format_capture_time(capture))
        to_view = self._located.to_view
        view_id = int(compute_digest(capture.camera, self._located.view_index)[:12], 16)
        image.fixed_view = (view_id, abs(float(np.linalg.det(to_view[:2, :2]))), *to_view.ravel().tolist())

    def _locate_track(self, track: Track) -> Detection:
        """Return its detection in this image. The image that confirms a change need not have one."""
        if (index := self._result.detection_indices.get(track)) is not None:
            return self._located.detections[index]
        return track.detection.project(np.linalg.inv(self._located.to_view))

    def _add_observation(self, track: Track) -> None:
        detection = self._locate_track(track)
        x1, y1, x2, y2 = detection.box
        observation = Observation(self._image, detection.class_name, (x1, y1, x2, y2), detection.score)
        observation.id = compute_digest(self._image.id, observation.key)
        observation.polygons = detection.to_region((self._image.width, self._image.height)).polygons
        observation.last_seen = self._image.capture.time
        if track.defect_id is None:
            track.defect_id = self._register.allocate_defect_id(observation.id, self._new_ids)
        observation.defect_id, track.observation_id = track.defect_id, observation.id
        self._image.observations.append(observation)

    def _build_entry(self, tracks: Sequence[Track]) -> dict[str, Any]:
        """Detections that are not confirmed defects are near misses, so that a review for training sees them all."""
        image, located = self._image, self._located
        confirmed = list(map(self._locate_track, tracks))
        others = [item for item in (*located.detections, *located.other_detections) if item not in confirmed]
        equipment = [item for item in others if item.class_name in self._register.survey.equipment]
        return {
            "path": image.recorded_path,
            "width": image.width,
            "height": image.height,
            "content_id": image.content_id,
            "boxes": [_serialize_detection(item) for item in (*confirmed, *equipment)],
            "near_misses": [_serialize_detection(item) for item in others if item not in equipment],
        }

    def _record_change(self, change: TrackChange, scale: PlaneScale | None) -> tuple[AlarmEvent, bytes]:
        track, image, capture = change.track, self._image, self._located.capture
        assert track.defect_id is not None
        detection = self._locate_track(track)
        ratio = change.area_ratio
        growth = {
            "area_ratio": ratio and round(ratio.value, 3),
            "area_ratio_interval": ratio and [bound and round(bound, 3) for bound in (ratio.low, ratio.high)],
        }
        if track.defect_id not in self._new_ids:
            data = {"type": change.type, "camera": capture.camera, "time": image.capture.time, "image": image.id}
            self._register.add_event("change", track.defect_id, {**data, "box": detection.box, **growth})
        if track.status == "rejected":
            self._reopen_defect(track.defect_id)
        region = detection.to_region((image.width, image.height))
        area = scale.measure_area(region) if scale else None
        fields = _serialize_detection(detection) | {
            "area_px": round(region.area.value, 1),
            "area_kind": region.kind,
            "area_m2": area and float(f"{area.value:.4g}"),
            **growth,
            "reopened": change.type != "defect.cleared" and track.status is not None,
            "view": self._located.view_index,
            "image": image.recorded_path,
            "source": capture.source,
        }
        track.status = track.ignored_period = None
        label = self._register.survey.class_names.index(detection.class_name)
        (crop,) = iterate_box_crops(capture.pixels, region.image_size, np.array([detection.box]), [label], _CROP_SIDE)
        event = create_event(change.type, capture, self._located.sequence, fields, track.defect_id)
        return event, encode_image(crop, "JPEG", quality=85)

    def _reopen_defect(self, defect_id: str) -> None:
        data = {"status": "unchecked", "severity": None, "note": "", "defect_ids": [defect_id]}
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._register.add_event("review", defect_id, data | {"time": time}, REOPENING_AUTHOR)


def _identify_capture(capture: Capture, sequence: int) -> str:
    digest = capture.digest if isinstance(capture, CapturedImage) else None
    return compute_digest(capture.camera, sequence, capture.time.timestamp(), digest)


def _serialize_detection(detection: Detection) -> dict[str, Any]:
    entry = {"class": detection.class_name, "score": detection.score, "xyxy": detection.box}
    return entry | ({"polygons": detection.polygons} if detection.polygons else {})
