"""Track videos and append to findings.csv during a run. The report replaces that file at the end."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.polygons import Rings, compute_polygon_area
from sa_yolo.drawing.boxes import iterate_box_crops
from sa_yolo.inference.background_writer import WriteErrorCollector
from sa_yolo.inference.output_names import is_written
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inspection.finding_rows import BOX_COLUMNS, FINDING_COLUMNS, Row, round_area
from sa_yolo.inspection.tracking import Track, VideoTrackRecorder, get_frame_path
from sa_yolo.io.incremental_file import BYTE_ORDER_MARK, IncrementalFile, encode_csv_rows
from sa_yolo.reports.crops import CROP_SIDE, save_crop
from sa_yolo.reports.tables import FINDINGS_FILE_NAME, get_crop_name

# The journal's record of a finished video, with the keys "rows" (of findings.csv), "frames" (the indices of the saved
# frames) and "numbers" (each frame's track ids).
FinishedVideo = dict[str, list[Any]]


class LiveFindingsWriter:
    """Writes a row for each box of a still image immediately, and for each video track when it ends.

    Args:
        directory: The output directory.
        class_names: The model's classes.
        equipment: The classes that are not findings.
        model_hash: Written into each row.
        write_errors: Collects the errors from writing frames and crops.
    """

    def __init__(
        self,
        directory: Path,
        class_names: list[str],
        equipment: list[str],
        model_hash: str,
        write_errors: WriteErrorCollector,
    ) -> None:
        self._directory = directory
        self._class_names = class_names
        self._equipment = equipment
        self._model_hash = model_hash
        self._write_errors = write_errors
        self._row_count = 0
        self._recorder: VideoTrackRecorder | None = None
        self._source = ""
        self._frame_size = (0, 0)
        self._video = _create_video_record()
        self._csv = IncrementalFile(
            directory / FINDINGS_FILE_NAME, BYTE_ORDER_MARK + encode_csv_rows([FINDING_COLUMNS])
        )

    def add_prediction(self, prediction: Prediction) -> list[int]:
        """Return the track id of each box of a video frame, or an empty list for a still image."""
        self._source = str(prediction.path)
        if prediction.frame is None:
            for label, score, box, rings in zip(
                prediction.labels.tolist(),
                prediction.scores.tolist(),
                prediction.boxes,
                prediction.polygons,
                strict=True,
            ):
                self._add_row(label, score, box, rings, {"page": prediction.page})
            return []
        self._frame_size = (prediction.width, prediction.height)
        self._recorder = self._recorder or VideoTrackRecorder(self._directory, self._source)
        self._write_tracks(self._recorder, self._recorder.add_frame(prediction))
        self._video["numbers"].append(self._recorder.track_ids)
        return self._recorder.track_ids

    def finish_video(self) -> FinishedVideo:
        """End the current video's tracks, and return its record. Call it after the last frame."""
        recorder = self._recorder
        self._recorder = None
        if recorder:
            self._write_tracks(recorder, recorder.get_active_tracks())
        video = self._video
        self._video = _create_video_record()
        return video

    def has_video_outputs(self, source: str, video: FinishedVideo) -> bool:
        """Return whether all saved frames of a finished video still exist."""
        return all(is_written(get_frame_path(self._directory, source, frame_index)) for frame_index in video["frames"])

    def add_finished_video(self, video: FinishedVideo) -> None:
        """Restore the rows that `finish_video` returned in a stopped run."""
        self._row_count += len(video["rows"])
        self._csv.append(encode_csv_rows(map(row.get, FINDING_COLUMNS) for row in video["rows"]))

    def close(self) -> None:
        with closing(self._csv):
            self.finish_video()

    def _write_tracks(self, recorder: VideoTrackRecorder, ended_tracks: list[Track]) -> None:
        with self._write_errors.catch_errors(self._source, "best frames"):
            recorder.save_frames(ended_tracks)
        for track in ended_tracks:
            best = track.best
            self._video["frames"].append(best.frame)
            details: Row = {
                "frame": best.frame,
                "seconds": round(best.seconds, 3),
                "first_seconds": round(track.first_seconds, 3),
                "last_seconds": round(track.last_seconds, 3),
                "frames_seen": track.frame_count,
            }
            if self._class_names[best.label] not in self._equipment:
                details["crop"] = self._write_crop(track)
                self._video["rows"].append(self._add_row(best.label, best.score, best.box, best.polygons, details))

    def _write_crop(self, track: Track) -> str | None:
        """Write the crop immediately, because a stream may run for days before its report."""
        name = get_crop_name(self._row_count + 1)
        frame_path = get_frame_path(self._directory, self._source, track.best.frame)
        with self._write_errors.catch_errors(self._source, "crops"):
            (self._directory / name).parent.mkdir(exist_ok=True)
            (crop,) = iterate_box_crops(
                frame_path, self._frame_size, track.best.box[None], [track.best.label], CROP_SIDE
            )
            save_crop(crop, self._directory / name)
            return name
        return None

    def _add_row(self, label: int, score: float, box: np.ndarray, rings: Rings | None, details: Row) -> Row | None:
        if self._class_names[label] in self._equipment:
            return None
        self._row_count += 1
        row: Row = dict.fromkeys(FINDING_COLUMNS) | dict(
            zip(BOX_COLUMNS, box.astype(float).round(1).tolist(), strict=True)
        )
        row |= {"id": self._row_count, "class": self._class_names[label], "score": round(score, 4)}
        row |= {"source": self._source, "model": self._model_hash} | details
        if rings:
            row["area_px"] = round_area(compute_polygon_area(rings))
        self._csv.append(encode_csv_rows([row.values()]))
        return row


def _create_video_record() -> FinishedVideo:
    return {"rows": [], "frames": [], "numbers": []}
