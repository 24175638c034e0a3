"""Track defects through a video. They are static, so the camera's motion predicts their boxes."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.motion import MotionEstimator, rescale_motion, transform_boxes
from sa_yolo.core.polygons import Rings
from sa_yolo.inference.prediction import Prediction
from sa_yolo.io.images import save_image

MAX_GAP_SECONDS = 2.0
FRAMES_DIRECTORY = "frames"
_MAX_BUFFERED_FRAMES = 8
_MOTION_IMAGE_SIDE = 480  # camera motion is estimated at this size
_CORNER_COUNT = 150
_MAX_MATCH_COST = 1.5  # centre distance in box sizes, plus a penalty for size change
_DRIFT_MOMENTUM = 0.6


class FrameDetection(NamedTuple):
    """One box in one frame."""

    label: int
    score: float
    box: np.ndarray
    frame: int
    seconds: float
    polygons: Rings | None


@dataclass(eq=False)
class Track:
    """The state of one tracked object."""

    id: int  # starts at 1 in each video
    best: FrameDetection
    predicted_box: np.ndarray  # in the latest frame
    first_seconds: float
    last_seconds: float
    frame_count: int = 1
    # Parallax in pixels per second, on top of the camera motion: near objects move faster than the ground.
    drift: np.ndarray = field(default_factory=lambda: np.zeros(2))


class Tracker:
    """Associates the detections of one video into tracks. Each `Prediction` must have its pixels.

    Attributes:
        tracks: The active tracks.
        track_ids: The track id of each box in the latest frame.
    """

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.track_ids: list[int] = []
        self._track_count = 0
        self._gray_frame: np.ndarray | None = None
        self._seconds = 0.0

    def add_frame(self, prediction: Prediction) -> list[Track]:
        """Update the tracks with the next frame, and return those that have ended."""
        timestamp = prediction.seconds or 0.0
        max_gap_seconds = max(MAX_GAP_SECONDS, 3 / (prediction.fps or 1))
        # The gap is measured to the previous frame, so that dropped frames do not end a track.
        ended_tracks = [track for track in self.tracks if self._seconds - track.last_seconds > max_gap_seconds]
        self.tracks = [track for track in self.tracks if track not in ended_tracks]
        self.track_ids = []
        if self.tracks or len(prediction):
            self._compensate_camera_motion(prediction.image(), timestamp - self._seconds)
            self._add_boxes(prediction, timestamp)
        self._seconds = timestamp
        return ended_tracks

    def _compensate_camera_motion(self, pixels: np.ndarray, seconds: float) -> None:
        """Apply the estimated camera motion and the track's drift to each `predicted_box`."""
        height, width = pixels.shape[:2]
        letterbox = Letterbox(width, height, min(_MOTION_IMAGE_SIDE, max(width, height)))
        previous_frame = self._gray_frame
        self._gray_frame = cv2.cvtColor(letterbox.resize(pixels), cv2.COLOR_RGB2GRAY)
        if not self.tracks or previous_frame is None or previous_frame.shape != self._gray_frame.shape:
            return
        motion = rescale_motion(
            MotionEstimator(previous_frame, _CORNER_COUNT).estimate_motion(self._gray_frame),
            max(width, height) / letterbox.size,
        )
        for track in self.tracks:
            track.predicted_box = transform_boxes(track.predicted_box, motion) + np.tile(track.drift * seconds, 2)

    def _add_boxes(self, prediction: Prediction, timestamp: float) -> None:
        matches = self._match_tracks(prediction)
        for index, box in enumerate(prediction.boxes):
            score = round(float(prediction.scores[index]), 5)  # as in detections.json, so the best frames agree
            detection = FrameDetection(
                int(prediction.labels[index]), score, box, prediction.frame or 0, timestamp, prediction.polygons[index]
            )
            track = matches.get(index)
            if track is None:
                self._track_count += 1
                self.tracks.append(Track(self._track_count, detection, box, timestamp, timestamp))
                self.track_ids.append(self._track_count)
                continue
            self.track_ids.append(track.id)
            if _is_inside_frame(track.predicted_box, prediction) and _is_inside_frame(box, prediction):
                residual = _compute_centres(box) - _compute_centres(track.predicted_box)
                elapsed = max(timestamp - track.last_seconds, 1e-3)
                track.drift = track.drift + (1 - _DRIFT_MOMENTUM) * residual / elapsed
            track.predicted_box = box
            track.last_seconds = timestamp
            track.frame_count += 1
            if detection.score > track.best.score:
                track.best = detection

    def _match_tracks(self, prediction: Prediction) -> dict[int, Track]:
        """Return the matched track for each box index. Matching is greedy, by ascending cost."""
        predicted_boxes = np.array([track.predicted_box for track in self.tracks]).reshape(-1, 1, 4)
        labels = np.array([track.best.label for track in self.tracks]).reshape(-1, 1)
        shifts = _compute_centres(prediction.boxes) - _compute_centres(predicted_boxes)
        distances = np.linalg.norm(
            shifts / np.maximum(_compute_sizes(predicted_boxes), _compute_sizes(prediction.boxes)), axis=2
        )
        size_changes = np.abs(np.log(_compute_sizes(prediction.boxes) / _compute_sizes(predicted_boxes))).mean(axis=2)
        costs = distances + size_changes / 2

        rows, columns = np.nonzero((costs < _MAX_MATCH_COST) & (labels == prediction.labels))
        order = np.argsort(costs[rows, columns], kind="stable")
        matches: dict[int, Track] = {}
        matched_rows = set()
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if row not in matched_rows and column not in matches:
                matched_rows.add(row)
                matches[column] = self.tracks[row]
        return matches


def get_frame_path(directory: Path, source: str, frame: int) -> Path:
    """Return the path of a track's saved best frame. `source` is the video's path as the run recorded it."""
    name = hashlib.sha256(os.fsencode(source)).hexdigest()[:12]
    return directory / FRAMES_DIRECTORY / f"{name}_{frame:06}.jpg"


class VideoTrackRecorder:
    """Tracks one video and saves each track's best frame, because a stream cannot be read twice.

    Args:
        directory: The output directory.
        source: The video's path as the run recorded it.
    """

    def __init__(self, directory: Path, source: str) -> None:
        self._directory = directory
        self._source = source
        self._tracker = Tracker()
        self._buffered_frames: dict[int, np.ndarray] = {}  # deferred, because a better frame often follows
        self._best_frames: dict[int, int] = {}  # by track id
        self._reference_counts: Counter[int] = Counter()  # the number of tracks whose best frame this is

    @property
    def track_ids(self) -> list[int]:
        """The track id of each box in the latest frame."""
        return self._tracker.track_ids

    def add_frame(self, prediction: Prediction) -> list[Track]:
        """Update the tracks with the next frame, and return those that have ended. Pass them to `save_frames`."""
        ended_tracks = self._tracker.add_frame(prediction)
        for track in self._tracker.tracks:
            previous_best_frame = self._best_frames.get(track.id)
            if previous_best_frame == track.best.frame:
                continue
            self._best_frames[track.id] = track.best.frame
            self._reference_counts[track.best.frame] += 1
            self._buffered_frames[track.best.frame] = prediction.image()
            if previous_best_frame is not None:
                self._release_frame(previous_best_frame)
        return ended_tracks

    def get_active_tracks(self) -> list[Track]:
        """Return the tracks that have not ended. After the last frame, pass them to `save_frames`."""
        return self._tracker.tracks

    def save_frames(self, ended_tracks: list[Track]) -> None:
        """Write the best frames of `ended_tracks`, and the frames that exceed the buffer's capacity."""
        frames = {track.best.frame for track in ended_tracks} | set(list(self._buffered_frames)[:-_MAX_BUFFERED_FRAMES])
        pending_frames = {frame: self._buffered_frames.pop(frame) for frame in frames & self._buffered_frames.keys()}
        for frame, pixels in pending_frames.items():
            path = get_frame_path(self._directory, self._source, frame)
            path.parent.mkdir(exist_ok=True)
            save_image(Image.fromarray(pixels), path, quality=92)

    def _release_frame(self, frame: int) -> None:
        self._reference_counts[frame] -= 1
        if not self._reference_counts[frame]:
            del self._reference_counts[frame]
            self._buffered_frames.pop(frame, None)
            get_frame_path(self._directory, self._source, frame).unlink(missing_ok=True)


def _compute_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _compute_sizes(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 1)


def _is_inside_frame(box: np.ndarray, prediction: Prediction) -> bool:
    """Return whether `box` is clear of the frame's border. A clipped box has a biased centre."""
    return bool(box[:2].min() > 1 and box[2] < prediction.width - 1 and box[3] < prediction.height - 1)
