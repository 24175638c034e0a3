"""Attach saved frames and flight log metadata to a video's images, and track a video whose run did not."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import SurveyImage
from sa_yolo.inspection.tracking import Tracker, VideoTrackRecorder, get_frame_path
from sa_yolo.io.flight_log import FlightLog
from sa_yolo.io.video import read_video


def load_video_frames(frames: list[SurveyImage], file: Path | None, directory: Path, output_directory: Path) -> None:
    """Set the `file`, `capture` and `pose` of `frames`.

    Args:
        frames: The frames of one video, with only their detections.
        file: The video, or None if it is missing or was a stream.
        directory: The run's output directory.
        output_directory: Where to save the best frames, if the run recorded no track ids.
    """
    name = frames[0].source
    if any(observation.track_id is None for image in frames for observation in image.observations):
        _track_video(frames, file, output_directory)
        directory = output_directory
        name = str(file)  # the full path, because `output_directory` may serve several runs
    flight_log = FlightLog(file) if file else None
    for image in frames:
        if flight_log:
            image.capture, image.pose = flight_log.get_camera_metadata(image.seconds or 0, image.width, image.height)
        if image.observations:
            frame_path = get_frame_path(directory, name, image.frame or 0)
            image.file = frame_path if frame_path.is_file() else None


def _track_video(frames: list[SurveyImage], file: Path | None, output_directory: Path) -> None:
    """Track a video whose run recorded no track ids. If `file` is None, there is no camera motion compensation."""
    names = sorted({observation.class_name for image in frames for observation in image.observations})
    if file is not None:
        with (
            suppress(UserError, StopIteration),
            closing(read_video(str(file))) as video,
            StageProgress("Tracking", len(frames)) as progress,
        ):
            recorder = VideoTrackRecorder(output_directory, str(file))
            for image in frames:
                pixels = next(frame.pixels for frame in video if frame.frame_index == image.frame)
                recorder.save_frames(recorder.add_frame(_convert_to_prediction(image, names, pixels)))
                _assign_track_ids(image, recorder.track_ids)
                progress.advance()
            recorder.save_frames(recorder.get_active_tracks())
            return
    tracker = Tracker()
    for image in frames:
        tracker.add_frame(_convert_to_prediction(image, names, np.zeros((8, 8, 3), np.uint8)))
        _assign_track_ids(image, tracker.track_ids)


def _convert_to_prediction(image: SurveyImage, names: list[str], pixels: np.ndarray) -> Prediction:
    detected = image.observations
    return Prediction(
        np.array([observation.box for observation in detected], np.float32).reshape(-1, 4),
        np.array([names.index(observation.class_name) for observation in detected], np.int64),
        np.array([observation.score for observation in detected], np.float32),
        class_names=names,
        width=image.width,
        height=image.height,
        frame=image.frame,
        seconds=image.seconds,
        pixels=pixels,
    )


def _assign_track_ids(image: SurveyImage, track_ids: list[int]) -> None:
    for observation, track_id in zip(image.observations, track_ids, strict=True):
        observation.track_id = track_id
