"""The journal from which a stopped run resumes. It is deleted once the run has written all outputs.

The format is JSON Lines: a header with the run's identity, and then each result in order. Once all outputs of a video
are complete, one further line records its findings and tracks.
"""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import create_polygon_column, deserialize_polygons
from sa_yolo.inference.prediction import InputProblem, Prediction
from sa_yolo.io.files import write_json
from sa_yolo.io.incremental_file import IncrementalFile

FILE_NAME = ".progress.jsonl"
_FORMAT_VERSION = 1
_PREDICTION_FIELDS = ("path", "width", "height", "page", "frame", "seconds", "fps", "is_capped", "content_id")


class ResumeJournal:
    """Opens the journal in `directory`, or creates it.

    Args:
        directory: The output directory, which this process has locked.
        identity: Everything that determines the results. Each key is also the error text for a mismatch of its value.
        batch_size: The run resumes at a batch boundary, because a score's last digits depend on its batch.

    Attributes:
        recorded_count: The number of results to replay from a stopped run.
        finished_videos: The findings of each completed video, by path.
    """

    def __init__(self, directory: Path, identity: dict[str, Any], batch_size: int) -> None:
        self._path = directory / FILE_NAME
        self.recorded_count = 0
        self.finished_videos: dict[str, dict[str, Any]] = {}
        header = {"format_version": _FORMAT_VERSION, "identity": identity}
        if not self._path.exists():
            write_json(self._path, header)
        self._check_identity(header)
        self._file = IncrementalFile(self._path, self._read_complete_batches(batch_size))

    def iterate_results(self, class_names: list[str]) -> Iterator[Prediction | InputProblem]:
        """Yield the recorded results exactly, but without pixels."""
        entries = (entry for entry, _ in islice(self._iterate_entries(), 1, None) if "finished" not in entry)
        for entry in islice(entries, self.recorded_count):
            yield InputProblem(*entry["problem"]) if "problem" in entry else _deserialize_prediction(entry, class_names)

    def append_result(self, result: Prediction | InputProblem) -> None:
        if isinstance(result, InputProblem):
            self._append_entry({"problem": result})
            return
        descriptor = None if result.appearance is None else result.appearance.tolist()
        fields = {name: getattr(result, name) for name in _PREDICTION_FIELDS}
        tables = {"boxes": result.to_table().tolist(), "near_misses": result.near_misses.to_table().tolist()}
        if result.has_polygons.any():  # unrounded, so that a replay writes the same outputs
            tables["polygons"] = [rings and [ring.tolist() for ring in rings] for rings in result.polygons]
        self._append_entry({"fields": fields, **tables, "appearance": descriptor})

    def finish_video(self, path: str, findings: dict[str, Any]) -> None:
        self._append_entry({"finished": path, "findings": findings})

    def close(self) -> None:
        self._file.close()

    def delete(self) -> None:
        self._path.unlink()

    def _append_entry(self, entry: dict[str, Any]) -> None:
        self._file.append(json.dumps(entry).encode() + b"\n")

    def _iterate_entries(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each entry and its end offset, stopping at the first truncated or corrupt line."""
        end_offset = 0
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    return
                try:
                    entry = json.loads(line)
                except ValueError:
                    return
                end_offset += len(line)
                yield entry, end_offset

    def _check_identity(self, expected_header: dict[str, Any]) -> None:
        directory = self._path.parent
        stored = next((entry for entry, _ in self._iterate_entries()), {})
        if stored.get("format_version") != _FORMAT_VERSION:
            raise UserError(
                f"{directory} contains a stopped run that this release cannot resume. Choose another --out."
            )
        differences = [
            key for key, value in expected_header["identity"].items() if stored["identity"].get(key) != value
        ]
        if differences:
            raise UserError(
                f"{directory} contains a stopped run with {' and '.join(differences)}. "
                "Repeat that run's command to resume it, or choose another --out."
            )

    def _read_complete_batches(self, batch_size: int) -> int:
        """Set `recorded_count` and `finished_videos`, and return the length in bytes of the entries they cover."""
        entries = self._iterate_entries()
        _, valid_byte_count = next(entries)
        result_count = 0
        finished = {}
        for entry, end_offset in entries:
            if "finished" in entry:
                finished[entry["finished"]] = entry["findings"]
            else:
                result_count += 1
            if result_count % batch_size == 0:
                self.recorded_count = result_count
                self.finished_videos |= finished
                finished = {}
                valid_byte_count = end_offset
        return valid_byte_count


def _deserialize_prediction(entry: dict[str, Any], class_names: list[str]) -> Prediction:
    detections = Instances.from_table(entry["boxes"])
    descriptor = None if entry["appearance"] is None else np.array(entry["appearance"])
    fields = entry["fields"] | {"appearance": descriptor, "near_misses": Instances.from_table(entry["near_misses"])}
    fields["polygons"] = create_polygon_column(
        rings and deserialize_polygons(rings) for rings in entry.get("polygons", ())
    )
    return Prediction(detections.boxes, detections.labels, detections.scores, class_names=class_names, **fields)
