"""Dispatch each result of a run to the output writers."""

from contextlib import ExitStack
from pathlib import Path

from sa_yolo.inference.background_writer import WriteErrorCollector
from sa_yolo.inference.output_names import is_written
from sa_yolo.inference.prediction import Prediction
from sa_yolo.predict.annotated_images import AnnotatedImageWriter
from sa_yolo.predict.label_files import LabelFormat, write_labels
from sa_yolo.predict.live_findings import FinishedVideo, LiveFindingsWriter
from sa_yolo.predict.scene_recorder import SceneRecorder


class OutputWriter:
    """Writes a run's findings, label files and annotated images, each of which is optional.

    Args:
        directory: The output directory.
        output_names: Each input's name, from `assign_output_names`.
        write_errors: Collects the write errors.
        findings: The findings writer, or None to write no findings.
        label_format: The format of the label files, or None to write none.
        writes_annotated_images: Whether to write annotated images and videos.
        has_masks: Whether the model has masks.
    """

    def __init__(
        self,
        directory: Path,
        output_names: dict[str, Path],
        write_errors: WriteErrorCollector,
        findings: LiveFindingsWriter | None,
        label_format: LabelFormat | None,
        writes_annotated_images: bool,
        has_masks: bool,
    ) -> None:
        self._directory = directory
        self._output_names = output_names
        self._write_errors = write_errors
        self._findings = findings
        self._scenes = SceneRecorder(directory) if findings else None
        self._label_format = label_format
        self._has_masks = has_masks
        self._annotated_images = AnnotatedImageWriter(directory, write_errors) if writes_annotated_images else None

    def add_findings(self, prediction: Prediction) -> list[int]:
        """Return the track id of each box, or an empty list if `prediction` is not tracked."""
        return self._findings.add_prediction(prediction) if self._findings else []

    def write_prediction(self, prediction: Prediction, is_replayed: bool) -> None:
        """Write labels and the annotated image. If `is_replayed` from the journal, write only the missing files."""
        source = str(prediction.path)
        if self._scenes and not is_replayed:
            self._scenes.add_prediction(prediction)
        if self._label_format:
            with self._write_errors.catch_errors(source, "labels"):
                write_labels(
                    self._directory,
                    prediction,
                    self._output_names[source],
                    self._label_format,
                    self._has_masks,
                    is_replayed,
                )
        if self._annotated_images:
            self._annotated_images.add_prediction(prediction, self._output_names[source], is_replayed)

    def finish_video(self) -> FinishedVideo:
        """Finalize the outputs of the current video, and return its record."""
        if self._annotated_images:
            self._annotated_images.finish_video()
        return self._findings.finish_video() if self._findings else {}

    def has_video_outputs(self, source: str, video: FinishedVideo) -> bool:
        """Return whether a finished video's annotated copy and frames still exist. The user may have deleted them."""
        if self._annotated_images and not is_written(self._annotated_images.get_video_path(self._output_names[source])):
            return False
        return self._findings is None or self._findings.has_video_outputs(source, video)

    def add_finished_video(self, video: FinishedVideo) -> None:
        """Restore the record that `finish_video` returned in a stopped run."""
        if self._findings:
            self._findings.add_finished_video(video)

    def close(self) -> None:
        with ExitStack() as stack:  # all are closed, even if one raises
            for output in (self._findings, self._annotated_images, self._scenes):
                if output:
                    stack.callback(output.close)
