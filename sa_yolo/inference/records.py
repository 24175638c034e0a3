"""Write and read detections.json and detections.csv. Both are valid after every image, so they survive interruption."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.boxes import DUPLICATE_IOU, select_nms_indices
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import compute_polygon_area, deserialize_polygons, serialize_polygons
from sa_yolo.inference.prediction import InputProblem, Prediction, StreamGap
from sa_yolo.io.incremental_file import BYTE_ORDER_MARK, IncrementalFile, encode_csv_rows
from sa_yolo.storage.review_records import ImageKey, ImageReview
from sa_yolo.storage.review_store import read_decisions

JSON_FILE = "detections.json"
CSV_FILE = "detections.csv"
FORMAT_VERSION = 2  # version 1 files have no format_version key; polygons are optional keys of version 2
_COLUMNS = ("path", "frame", "seconds", "class", "score", "x1", "y1", "x2", "y2", "page")
# Limits the problems and gaps listed during a run, because the JSON footer is rewritten for each image.
_MAX_INTERIM_ENTRIES = 100
_ACCEPTED_PRIORITY = 2  # added to a score


@dataclass
class PredictionRunSummary:
    """The running totals and status of a predict run."""

    image_count: int = 0
    box_counts: Counter[str] = field(default_factory=Counter)  # by class
    capped_image_count: int = 0
    is_ood: bool | None = None
    ood_message: str = ""
    problems: list[InputProblem] = field(default_factory=list)
    gaps: list[StreamGap] = field(default_factory=list)
    complete: bool = False


class DetectionRecordWriter:
    """Writes detections.json and detections.csv incrementally.

    Args:
        directory: The output directory.
        header: The JSON entries that are known before the first image.
        summary: Read at every write, for the JSON footer.
        has_masks: Whether the model has masks, in which case the CSV file has the column `area_px`.
    """

    def __init__(
        self, directory: Path, header: dict[str, Any], summary: PredictionRunSummary, has_masks: bool = False
    ) -> None:
        self._summary = summary
        self._mask_columns = ("area_px",) if has_masks else ()
        self._separator = b""
        start = json.dumps({"format_version": FORMAT_VERSION, **header}).removesuffix("}") + ', "images": ['
        self._json = IncrementalFile(directory / JSON_FILE, start.encode(), self._format_footer(_MAX_INTERIM_ENTRIES))
        columns = _COLUMNS + self._mask_columns
        self._csv = IncrementalFile(directory / CSV_FILE, BYTE_ORDER_MARK + encode_csv_rows([columns]))

    def write_prediction(
        self, prediction: Prediction, ood_score: float | None = None, track_ids: Sequence[int] = ()
    ) -> None:
        """Append one prediction, with its OOD score and, in a video, the track id of each box."""
        entry = _serialize_prediction(prediction)
        for box, track_id in zip(entry["boxes"], track_ids, strict=False):
            box["track"] = track_id
        if ood_score is not None:
            entry["distance"] = round(ood_score, 2)
        text = self._separator + b"\n" + json.dumps(entry).encode()
        self._separator = b","
        self._json.append(text, self._format_footer(_MAX_INTERIM_ENTRIES))
        location = (prediction.path, prediction.frame, entry.get("seconds"))
        rows = [
            (*location, box["class"], box["score"], *box["xyxy"], prediction.page, *map(box.get, self._mask_columns))
            for box in entry["boxes"]
        ]
        self._csv.append(encode_csv_rows(rows))

    def write_summary(self) -> None:
        """Rewrite the JSON footer after the summary has changed."""
        self._json.append(b"", self._format_footer(_MAX_INTERIM_ENTRIES))

    def close(self) -> None:
        with closing(self._json), closing(self._csv):
            self._json.append(b"", self._format_footer(None))

    def _format_footer(self, max_entries: int | None) -> bytes:
        summary = self._summary
        footer = {
            "unfamiliar": summary.is_ood,
            "unfamiliar_message": summary.ood_message or None,
            "problems": [problem._asdict() for problem in summary.problems[:max_entries]],
            "gaps": [_serialize_gap(gap) for gap in summary.gaps[:max_entries]],
            "complete": summary.complete,
        }
        return f"\n], {json.dumps(footer).removeprefix('{')}\n".encode()


def read_detections(path: Path) -> dict[str, Any]:
    """Read a detections.json of any release in the current format. Keys that an older file lacks are empty or None.

    A version 1 file has several overlapping boxes per object. They are suppressed as `predict` now does, except those
    that have a review decision. A box has both `polygons`, which `deserialize_polygons` accepts, and `area_px`, or
    neither.

    Example:
        >>> read_detections(Path("results/detections.json"))["complete"]  # doctest: +SKIP
        True
    """
    try:
        stored = json.loads(path.read_bytes())
        version = stored.get("format_version", 1)
        is_newer = version > FORMAT_VERSION
        images = list(stored["images"])
        if version == 1:
            reviews = read_decisions(path.parent) if path.name == JSON_FILE else {}
            images = [_suppress_duplicates(entry, reviews) for entry in images]
        if not is_newer:
            for entry in images:
                for box in entry["boxes"]:
                    _normalize_polygons(box)
    except (ValueError, LookupError, AttributeError, TypeError):
        raise UserError(f"{path} is not a file that `sa-yolo predict` wrote, or is damaged.") from None
    if is_newer:
        raise UserError(f"{path} has format version {version}, from a later sa_yolo. Upgrade.")
    defaults: dict[str, Any] = dict.fromkeys(("model", "model_name", "paths_from", "unfamiliar", "unfamiliar_message"))
    defaults["settings"] = {}
    defaults |= {key: [] for key in ("classes", "equipment", "cautions", "skipped", "problems", "gaps")}
    return defaults | stored | {"format_version": FORMAT_VERSION, "images": images}


def resolve_input_path(detections_file: Path, paths_from: str | None, path: str) -> Path | None:
    """Return the current location of a run's input, or None if it no longer exists or was a stream.

    A relative path is resolved against the run's working directory, then the directory of its detections.json, then
    the current directory.

    Args:
        detections_file: The run's detections.json.
        paths_from: That file's `paths_from` entry.
        path: The input's path as stored in that file.
    """
    directory = os.path.dirname(os.path.realpath(detections_file))
    base_directories = [os.path.join(directory, paths_from)] if paths_from else []
    for path_variant in (path, path.replace("\\", "/")):  # the run may have been made on Windows
        for base_directory in (*base_directories, directory, "."):
            if os.path.isfile(os.path.join(base_directory, path_variant)):
                return Path(os.path.realpath(os.path.join(base_directory, path_variant)))
    return None


def _normalize_polygons(box: dict[str, Any]) -> None:
    """Validate a stored box's polygons, drop empty ones, and compute a missing area."""
    if not box.get("polygons"):
        box.pop("polygons", None)
        box.pop("area_px", None)
        return
    rings = deserialize_polygons(box["polygons"])
    area = box.get("area_px")
    box["area_px"] = compute_polygon_area(rings) if area is None else float(area)


def _suppress_duplicates(entry: dict[str, Any], reviews: dict[ImageKey, ImageReview]) -> dict[str, Any]:
    """Apply NMS to an image's boxes. An accepted box has priority. A rejection uncovers no suppressed box."""
    boxes = entry["boxes"]
    if len(boxes) < 2:
        return entry
    review = reviews.get(ImageKey(entry["path"], entry.get("frame"), entry.get("page")))
    decisions = [review.get_decision(box["class"], box["xyxy"]) if review else None for box in boxes]
    priorities = [_ACCEPTED_PRIORITY if decision and decision.status == "accepted" else 0 for decision in decisions]
    kept_indices = select_nms_indices(
        np.array([box["xyxy"] for box in boxes], np.float32),
        np.unique([box["class"] for box in boxes], return_inverse=True)[1],
        np.add([box.get("score", 1) for box in boxes], priorities),
        DUPLICATE_IOU,
        len(boxes),
    )
    return entry | {"boxes": [box for index, box in enumerate(boxes) if index in kept_indices or decisions[index]]}


def _serialize_prediction(prediction: Prediction) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": prediction.path, "width": prediction.width, "height": prediction.height}
    if prediction.content_id is not None:
        entry["content_id"] = prediction.content_id
    if prediction.page is not None:
        entry["page"] = prediction.page
    if prediction.frame is not None:
        entry["frame"] = prediction.frame
        entry["seconds"] = round(prediction.seconds or 0, 3)
    if prediction.is_capped:
        entry["capped"] = True
    entry["boxes"] = _serialize_boxes(prediction, prediction.class_names)
    if len(prediction.near_misses):
        entry["near_misses"] = _serialize_boxes(prediction.near_misses, prediction.class_names)
    if prediction.appearance is not None:
        entry["appearance"] = prediction.appearance.astype(float).round(3).tolist()
    return entry


def _serialize_boxes(detections: Instances, class_names: list[str]) -> list[dict[str, Any]]:
    boxes = detections.to_json_entries(class_names)
    for box, score, rings in zip(boxes, detections.scores.tolist(), detections.polygons, strict=True):
        box["score"] = round(score, 5)
        if rings:
            box |= {"polygons": serialize_polygons(rings), "area_px": round(compute_polygon_area(rings), 2)}
    return boxes


def _serialize_gap(gap: StreamGap) -> dict[str, Any]:
    end = None if gap.end is None else round(gap.end, 3)
    return {"path": gap.path, "start": round(gap.start, 3), "end": end}
