"""Train an Ultralytics segmentation model from scratch within a budget of CPU seconds, and read its detections."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.accuracy.budget import DeadlineExceededError
from benchmarks.harness import baseline, threads
from benchmarks.harness.timer import Timer
from benchmarks.harness.worker import run_in_worker
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import create_polygon_column
from sa_yolo.data.formats.masks import decode_coco_rle
from sa_yolo.io import files

_COST_FILE = "cost.json"  # written when training has finished
_PROBE_EPOCH_COUNT = 2  # the first includes one-time costs, so the last is measured
_MAX_PLAIN_EPOCH_COUNT = 10  # its default number of final epochs without mosaic


def train_within_budget(arch: str, data: Path, directory: Path, cpu_seconds: float, settings: dict[str, Any]) -> dict:
    """Train unless `directory` has a finished run, and return that run's epoch count and CPU seconds.

    A probe, which is not charged, measures an epoch, so that the learning rate schedule ends with the budget. Start-up
    is not charged either, and no time goes to validation before the last epoch.

    Args:
        arch: Such as "yolo11s-seg".
        data: A YOLO-seg dataset's directory, which gets caches.
        directory: The run directory. Its siblings share the probe, so they may differ only in their seed.
        cpu_seconds: The budget.
        settings: Ultralytics' arguments, with at least `imgsz` and `batch`. They override the defaults here.
    """
    variables = {"OMP_NUM_THREADS": str(threads.get_target_count())}

    def train_once(run_directory: Path, epoch_count: int, stop_epoch: int | None = None) -> list[float]:
        if not (run_directory / _COST_FILE).exists():
            defaults = {"epochs": epoch_count, "close_mosaic": min(_MAX_PLAIN_EPOCH_COUNT, epoch_count // 5)}
            defaults |= {"nbs": settings["batch"], "val": False, "save": False, "cache": "ram", "workers": 0}
            output = {"project": run_directory.parent, "name": run_directory.name, "exist_ok": True}
            arguments = {"arch": arch, "data": data, "settings": defaults | settings | output, "stop_epoch": stop_epoch}
            epochs = run_in_worker(train_baseline, arguments, variables)["iterations"]
            files.write_json(run_directory / _COST_FILE, [epoch["cpu_seconds"] for epoch in epochs])
        return json.loads((run_directory / _COST_FILE).read_bytes())

    epoch_seconds = train_once(directory.with_name("probe"), 100, _PROBE_EPOCH_COUNT)[-1]
    seconds = train_once(directory, max(1, round(cpu_seconds / epoch_seconds)))
    return {"epochs": len(seconds), "CPU seconds": sum(seconds)}


def train_baseline(timer: Timer, arch: str, data: str, settings: dict[str, Any], stop_epoch: int | None) -> None:
    """A worker function: train, and stop after `stop_epoch` epochs if that is not None."""

    def on_fit_epoch_end(trainer: Any) -> None:
        if trainer.epoch + 1 == stop_epoch:
            raise DeadlineExceededError("the probe is complete")

    with suppress(DeadlineExceededError):
        baseline.train_model(timer, arch, data, settings, on_fit_epoch_end=on_fit_epoch_end)


def detect_split(
    data: Path, directory: Path, settings: dict[str, Any], split: str, images: Sequence[LabelledImage]
) -> list[Instances]:
    """Return a finished run's detections on `images`, which are the `split` that was copied to `data`."""
    path = directory / split / "predictions.json"
    if not path.exists():
        arguments = {"data": data, "directory": directory, "image_size": settings["imgsz"], "split": split}
        run_in_worker(predict_split, arguments, {"OMP_NUM_THREADS": str(threads.get_target_count())})
    records = json.loads(path.read_bytes()) if path.exists() else []  # it writes no file without detections
    return convert_predictions(records, len(images))


def predict_split(timer: Timer, data: str, directory: str, image_size: int, split: str) -> None:
    """A worker function: write predictions.json with Ultralytics' `val`, whose settings give its best mAP."""
    model = baseline.load_model(f"{directory}/weights/best.pt", timer, task="segment")
    settings = {"data": f"{data}/data.yaml", "split": split, "imgsz": image_size, "batch": 1, "save_json": True}
    model.val(device=baseline.get_device(), project=directory, name=split, exist_ok=True, plots=False, **settings)


def convert_predictions(records: list[dict[str, Any]], image_count: int) -> list[Instances]:
    """Convert COCO results with RLE masks, whose image ids are indices, to each image's detections."""
    rows, polygons = defaultdict(list), defaultdict(list)
    for record in sorted(records, key=lambda record: record["score"], reverse=True):
        index = int(record["image_id"])
        x, y, width, height = record["bbox"]
        rows[index].append([x, y, x + width, y + height, record["score"], record["category_id"] - 1])
        polygons[index].append(decode_coco_rle("", record["segmentation"], index).polygons)
    detections = [Instances.from_table(rows[index]) for index in range(image_count)]
    for index, instances in enumerate(detections):
        instances.polygons[:] = create_polygon_column(polygons[index])
    return detections
