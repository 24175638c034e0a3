"""Compare a fine-tuned model with its initial model, on each site's test images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation import metrics
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.inference.runtimes import Runtime
from sa_yolo.io import files
from sa_yolo.io.tables import format_text_table
from sa_yolo.models.transfer import read_weights
from sa_yolo.torch_inference.runtime import TorchRuntime

COMPARISON_FILE = "comparison.json"
FORMAT_VERSION = 1
_MIN_RELIABLE_IMAGE_COUNT = 20


class ComparisonRow(NamedTuple):
    """One model's metrics on one dataset's test images. The counts are of defects, at that model's thresholds."""

    site: str
    model: str  # "old" or "new"
    photos: int
    defects: int
    found: int
    false_alarms: int
    map50: float | None  # of all classes


@dataclass(frozen=True)
class ModelComparison:
    """The comparison that `fit` reports after fine-tuning, and writes to comparison.json.

    Example:
        >>> run = sa_yolo.fit(["photos/", "found/"], init="best.ckpt")  # doctest: +SKIP
        >>> [(row.site, row.model, row.found) for row in run.comparison.rows]  # doctest: +SKIP
    """

    rows: list[ComparisonRow]
    notes: list[str]

    def __str__(self) -> str:
        lines: list[tuple[object, ...]] = [("", "images", "defects", "model", "found", "false positives", "mAP50")]
        for row in self.rows:
            site = (row.site, row.photos, row.defects) if row.model == "old" else ("", "", "")
            map50 = "-" if row.map50 is None else f"{row.map50:.3f}"
            lines.append((*site, row.model, row.found, row.false_alarms, map50))
        table = ["The old and the new model, on test images that neither has seen:", format_text_table(lines)]
        return "\n".join([*(table if self.rows else []), *self.notes])

    def write_json(self, directory: Path) -> None:
        rows = [row._asdict() for row in self.rows]
        files.write_json(
            directory / COMPARISON_FILE, {"format_version": FORMAT_VERSION, "rows": rows, "notes": self.notes}, indent=2
        )


def has_new_site(data: DetectionDataset) -> bool:
    """Return whether `data` is a review dataset or merges several datasets."""
    return bool(data.parts) or data.format == "review"


def compare_models(old: Path, new: Path, data: DetectionDataset, device: str) -> ModelComparison:
    """Evaluate both models on the same test images.

    Args:
        old: The run's initial weights.
        new: The run's best checkpoint.
        data: The run's dataset. Its test split has no image in either model's provenance record.
        device: The device to run them on.
    """
    checkpoints = {"old": read_weights(old), "new": read_weights(new)}
    runtimes = {
        name: TorchRuntime(checkpoint.load_model(), checkpoint.metadata, device)
        for name, checkpoint in checkpoints.items()
    }
    equipment = checkpoints["new"].metadata.equipment
    test_images = data.splits["test"]
    sites = {part.name: [image for image in test_images if image.path in part.paths] for part in data.parts}
    rows = []
    notes = []
    for site, images in (sites or {data.origin.name: test_images}).items():
        if not images:
            notes.append(f"{site} has no test photo that neither model has seen, so they are not compared there.")
            continue
        for name, runtime in runtimes.items():
            scores = _compute_metrics(runtime, images, data.class_names)
            defects = [row for class_name, row in scores["per_class"].items() if class_name not in equipment]
            counts = [sum(row[key] for row in defects) for key in ("boxes", "found", "false_alarms")]
            rows.append(ComparisonRow(site, name, len(images), counts[0], counts[1], counts[2], scores["map50"]))
        if len(images) < _MIN_RELIABLE_IMAGE_COUNT:
            notes.append(f"{site} has only {len(images)} test photo(s), so its figures are rough.")
    if not checkpoints["old"].metadata.seen:
        notes.append("The old model does not record its photos, so it may have been trained on some of these.")
    return ModelComparison(rows, notes)


def _compute_metrics(runtime: Runtime, images: Sequence[LabelledImage], class_names: list[str]) -> dict[str, Any]:
    """Classes are matched by name. A model has no detections of a class that it lacks."""
    metadata = runtime.metadata
    label_map = np.array([class_names.index(name) if name in class_names else -1 for name in metadata.class_names])
    relabelled = [
        replace(instances, labels=label_map[instances.labels])
        for instances in detect_images(runtime, images).detections
    ]
    detections = [instances.select(instances.labels >= 0) for instances in relabelled]
    thresholds_by_class = dict(zip(metadata.class_names, metadata.class_thresholds, strict=True))
    thresholds = [thresholds_by_class.get(name, ClassThreshold(1.0)) for name in class_names]
    return metrics.evaluate_detections(images, detections, class_names, thresholds).metrics
