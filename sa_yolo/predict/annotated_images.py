"""Write annotated images and videos."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from sa_yolo.inference.background_writer import BackgroundWriter, WriteErrorCollector
from sa_yolo.inference.output_names import get_image_output_name, is_written
from sa_yolo.inference.prediction import Prediction
from sa_yolo.io.images import ANNOTATED_IMAGE_COMMENT, save_image
from sa_yolo.io.video import DEFAULT_FPS
from sa_yolo.io.video_writer import VideoWriter

DIRECTORY_NAME = "pictures"
_MAX_JPEG_SIDE = 65_500


class AnnotatedImageWriter:
    """Draws and writes in background threads, into the `pictures/` subdirectory of `directory`."""

    def __init__(self, directory: Path, write_errors: WriteErrorCollector) -> None:
        self._directory = directory / DIRECTORY_NAME
        self._write_errors = write_errors
        self._image_writer = BackgroundWriter()
        self._frame_writer = BackgroundWriter(in_order=True)
        self._video: _AnnotatedVideo | None = None

    def add_prediction(self, prediction: Prediction, name: Path, is_replayed: bool = False) -> None:
        """Queue an image or a frame. If `is_replayed` from the journal, an existing annotated image is kept."""
        pixel_count = prediction.width * prediction.height
        if prediction.frame is not None:
            if self._video is None:
                self._video = _AnnotatedVideo(self.get_video_path(name), str(prediction.path), self._write_errors)
            self._frame_writer.submit_task(partial(self._video.write_frame, prediction), pixel_count)
            return
        suffix = "jpg" if max(prediction.width, prediction.height) <= _MAX_JPEG_SIDE else "png"
        path = self._directory / f"{get_image_output_name(prediction, name)}.{suffix}"
        if not (is_replayed and is_written(path)):
            self._image_writer.submit_task(partial(self._write_image, prediction, path), pixel_count)

    def get_video_path(self, name: Path) -> Path:
        return self._directory / f"{name}.mp4"

    def finish_video(self) -> None:
        """Block until the current video's file is complete. Call it after the last frame."""
        self._frame_writer.wait()
        self._close_video()

    def close(self) -> None:
        with ExitStack() as stack:  # all callbacks run, in reverse order, even if one raises
            stack.callback(self._image_writer.close)
            stack.callback(self._close_video)
            stack.callback(self._frame_writer.close)

    def _close_video(self) -> None:
        video = self._video
        self._video = None
        if video is not None:
            video.close()

    def _write_image(self, prediction: Prediction, path: Path) -> None:
        with self._write_errors.catch_errors(str(prediction.path), "annotated image"):
            path.parent.mkdir(parents=True, exist_ok=True)
            save_image(prediction.draw(), path, quality=90, comment=ANNOTATED_IMAGE_COMMENT)


class _AnnotatedVideo:
    """After a write error it ignores further frames, and the frames already written stay playable."""

    def __init__(self, path: Path, source: str, write_errors: WriteErrorCollector) -> None:
        self._path = path
        self._catch_errors = partial(write_errors.catch_errors, source, "annotated video")
        self._writer: VideoWriter | None = None
        self._is_writable = True

    def write_frame(self, prediction: Prediction) -> None:
        if not self._is_writable:
            return
        self._is_writable = False
        with self._catch_errors():
            if self._writer is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._writer = VideoWriter(
                    self._path, prediction.width, prediction.height, prediction.fps or DEFAULT_FPS
                )
            pixels = np.asarray(prediction.draw()) if len(prediction) else prediction.image()
            self._writer.write_frame(pixels, prediction.seconds or 0)
            self._is_writable = True

    def close(self) -> None:
        if self._writer is None:
            return
        if self._is_writable:
            with self._catch_errors():
                self._writer.close()
        else:
            self._writer.abort()
