"""A split's evaluation results as metrics.json, as a Python object and as text."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.evaluation.matching import LOOSE_MATCH_IOU
from sa_yolo.io.tables import format_text_table

METRICS_FILE = "metrics.json"
FORMAT_VERSION = 2
HEADLINE_METRICS = ("precision", "recall", "f1", "map50", "map50_95")
MASK_METRICS = ("mask_map50", "mask_map50_95", "mask_iou", "area_error")
_MASK_KEYS = ("masks", *MASK_METRICS)  # absent for a model without masks
LEAKAGE_NOTE = "published protocol, leaks kept"


class MetricRow(TypedDict):
    """The metrics of one class or one box size. Undefined values are None."""

    precision: float | None
    recall: float | None
    f1: float | None
    map50: float | None
    map50_95: float | None
    boxes: int
    found: NotRequired[int]  # from format version 2
    false_alarms: NotRequired[int]
    masks: NotRequired[int]  # this and the following keys: per class, for a model with masks
    mask_map50: NotRequired[float | None]
    mask_map50_95: NotRequired[float | None]
    mask_iou: NotRequired[float | None]
    area_error: NotRequired[float | None]


@dataclass(frozen=True, repr=False)
class Scores:
    """The results of `test` or `validate`. The fields are the keys of metrics.json.

    Precision, recall and F1 count the boxes that `predict` reports. `folder` is the output directory. `masks` and
    the fields after it are None for a model without masks, whose metrics.json omits them.

    Example:
        >>> scores = sa_yolo.evaluate("runs/fit-1/best.ckpt", split="test")  # doctest: +SKIP
        >>> print(scores.map50, scores.per_class["broken"]["recall"])  # doctest: +SKIP
        >>> print(scores)  # the table that `sa-yolo test` prints  # doctest: +SKIP
    """

    folder: Path
    format_version: int
    precision: float | None
    recall: float | None
    f1: float | None
    map50: float | None
    map50_95: float | None
    boxes: int
    found: int | None
    false_alarms: int | None
    images: int
    confidence: float | None
    class_mean: dict[str, float | None]
    per_class: dict[str, MetricRow]
    per_size: dict[str, MetricRow]
    alarms: dict[str, Any]
    capped_images: int | None
    split: str
    fps: float
    device: str
    numeric_precision: str
    image_size: int
    batch_size: int
    leaked_images: int
    synthetic: bool
    tile_size: int | None
    left_out_images: int
    keep_leaks: bool
    max_detections: int
    masks: int | None = None
    mask_map50: float | None = None
    mask_map50_95: float | None = None
    mask_iou: float | None = None
    area_error: float | None = None

    @classmethod
    def read(cls, folder: Path | str) -> "Scores":
        """Read the metrics.json in a directory that `test`, `validate` or a study wrote."""
        metrics: dict[str, Any] = dict.fromkeys(_MASK_KEYS) | read_metrics(Path(folder))
        return cls(Path(folder), **{field.name: metrics[field.name] for field in fields(cls)[1:]})

    def as_dict(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        omitted_keys = _MASK_KEYS if self.masks is None else ()
        return {field.name: getattr(self, field.name) for field in fields(self)[1:] if field.name not in omitted_keys}

    def __repr__(self) -> str:
        keys = (*HEADLINE_METRICS, *(MASK_METRICS if self.masks else ()))
        metrics_text = ", ".join(f"{key}={_format_number(getattr(self, key))}" for key in keys)
        return f"Scores(split={self.split!r}, images={self.images}, {metrics_text}, folder={str(self.folder)!r})"

    def __str__(self) -> str:
        lines = [self._format_heading(), format_table(self.as_dict()), ""]
        if self.alarms:
            lines += [format_threshold_table(self.alarms), "", *self._list_threshold_notes()]
        lines += self._list_notes()
        lines.append(f"{self.fps:.1f} FPS at batch {self.batch_size} on {self.device}.")
        lines.append(f"Metrics and plots are in {self.folder}")
        return "\n".join(lines)

    def _format_heading(self) -> str:
        kind = f"synthetic {self.split}" if self.synthetic else self.split
        tiles = f", in tiles of {self.tile_size} px" if self.tile_size else ""
        protocol = f" ({LEAKAGE_NOTE})" if self.keep_leaks else ""
        return f"{self.images} {kind} images{tiles}{protocol}:"

    def _list_notes(self) -> list[str]:
        if self.format_version < 2:
            notes = [f"An earlier release measured precision, recall and F1 at one threshold, {self.confidence:.3f}."]
        else:
            notes = ["Precision, recall and F1 count the boxes that `predict` reports."]
        if self.masks:
            notes.append("Mask IoU (mean) and area error (median) are over the objects that were found.")
        if self.masks is not None and self.masks < self.boxes:
            notes.append(f"{self.boxes - self.masks} object(s) have no labelled polygon, so mask metrics ignore them.")
        if self.split == "val" and self.alarms.get("fitted", True):
            notes.append("The thresholds were fitted to these images. Use `test` for an unbiased estimate.")
        if self.left_out_images:
            notes.append(f"{self.left_out_images} more image(s) were left out because of data leakage.")
        if self.keep_leaks:
            notes.append(
                f"This is the published protocol with leaks kept: {self.leaked_images} image(s) are known leaks. "
                "For metrics without data leakage, omit --data.keep_leaks."
            )
        elif self.leaked_images:
            notes.append(f"These scores are too high: {self.leaked_images} image(s) overlap images of earlier splits.")
        if self.capped_images:
            notes.append(
                f"{self.capped_images} image(s) reached the cap of {self.max_detections} boxes, so objects may have "
                "been lost. Raise it with --model.max_detections."
            )
        return notes

    def _list_threshold_notes(self) -> list[str]:
        notes = []
        background = self.alarms["photos_with_no_box"]
        if background["photos"]:
            image_count, false_positive_count = background["photos"], background["false_alarms"]
            notes.append(f"{image_count} image(s) with no labelled box gave {false_positive_count} false positive(s).")
        return notes + list_class_notes(self.alarms)


def read_metrics(directory: Path) -> dict[str, Any]:
    """Read a directory's metrics.json. A file from an earlier release keeps its values, and gains the missing keys."""
    path = directory / METRICS_FILE
    try:
        metrics = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{path} is missing or damaged. Evaluate the model again.") from None
    version = metrics.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a later sa_yolo. Upgrade.")
    if version == 1:
        defaults = {
            "format_version": 1,
            "alarms": {},  # the earliest files have none
            "tile_size": None,
            "found": None,
            "false_alarms": None,
            "class_mean": {key: metrics[key] for key in ("precision", "recall", "f1")},
            "capped_images": None,
            "left_out_images": 0,
            "keep_leaks": metrics["leaked_images"] > 0,  # version 1 did not exclude leaked images
            "max_detections": MAX_DETECTIONS,
        }
        metrics = defaults | metrics
    return metrics


def get_class_thresholds(metrics: dict[str, Any]) -> list[ClassThreshold]:
    """Return the thresholds at which `metrics` was computed, to evaluate subsets of the split consistently."""
    if metrics["format_version"] < 2:
        return [ClassThreshold(metrics["confidence"])] * len(metrics["per_class"])
    return [ClassThreshold(row["threshold"]) for row in metrics["alarms"]["per_class"].values()]


def format_table(metrics: dict[str, Any]) -> str:
    """Format the overall, per-class and per-size metrics as a text table, followed by any mask metrics."""
    class_rows = [("all", metrics), *metrics["per_class"].items()]
    size_rows = [(f"{size} boxes", row) for size, row in metrics["per_size"].items()]
    titles = ("boxes", "found", "false", "precision", "recall", "F1", "mAP50", "mAP50-95")
    table = _format_rows(class_rows + size_rows, ("boxes", "found", "false_alarms", *HEADLINE_METRICS), titles)
    if not metrics.get("masks"):
        return table
    mask_titles = ("masks", "mask mAP50", "mask mAP50-95", "mask IoU", "area error")
    return f"{table}\n\n{_format_rows(class_rows, _MASK_KEYS, mask_titles)}"


def list_class_notes(threshold_metrics: dict[str, Any]) -> list[str]:
    """Return the caveats about each class's threshold, from the `alarms` entry of metrics.json."""
    return [f"{name}: {note}." for name, row in threshold_metrics["per_class"].items() for note in row["notes"]]


def format_threshold_table(threshold_metrics: dict[str, Any]) -> str:
    """Format the `alarms` entry of metrics.json as a text table."""
    recall_titles = ("recall (95% interval)", f"recall at IoU {LOOSE_MATCH_IOU}")
    lines = [("", "threshold", *recall_titles, "false positives per 100 images (95% interval)")]
    for name, row in [("all", threshold_metrics), *threshold_metrics["per_class"].items()]:
        threshold = f"{row['threshold']:.3f}" if "threshold" in row else ""
        recall = "{:.2f} ({:.2f} to {:.2f})".format(row["recall"], *row["recall_interval"]) if row["boxes"] else "-"
        false_positive_rate = "{:.1f} ({:.1f} to {:.1f})".format(
            row["false_alarms_per_100"], *row["false_alarms_interval"]
        )
        loose_recall = "-" if row.get("loose_recall") is None else f"{row['loose_recall']:.2f}"
        lines.append((name, threshold, recall, loose_recall, false_positive_rate))
    return format_text_table(lines)


def _format_rows(rows: list[tuple[str, dict[str, Any]]], keys: tuple[str, ...], titles: tuple[str, ...]) -> str:
    lines = [(name, *(_format_number(row.get(key)) for key in keys)) for name, row in rows]
    return format_text_table([("", *titles), *lines])


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.3f}"
