"""The baseline's runs in the accuracy comparison. They resume from their last complete epoch."""

import json
from pathlib import Path
from typing import Any

from benchmarks.accuracy.budget import (
    ComparisonSession,
    DeadlineExceededError,
    FinishedRun,
    TrainingBudget,
    record_epoch,
)
from benchmarks.harness import baseline, threads
from benchmarks.harness.timer import Timer
from benchmarks.harness.worker import run_in_worker
from sa_yolo.core.instances import Instances
from sa_yolo.io import files

# With this suffix, a baseline steps its optimizer after every batch, as sa_yolo does. Its default is every 64 images.
EVERY_BATCH = "-stepping"
_TRAINED = "trained"  # an empty marker file


def complete_run(
    model: str, seed: int, data: Path, directory: Path, budget: TrainingBudget, split: str, session: ComparisonSession
) -> FinishedRun | None:
    """Train one run in `directory`, and predict `split`. Return None if the deadline passes first."""
    variables = {"OMP_NUM_THREADS": str(max(1, threads.get_target_count() // session.jobs))}
    shared_arguments = {"data": data, "directory": directory, "budget": budget}
    if not (directory / _TRAINED).exists() and not session.is_expired:
        print(f"Training {baseline.ULTRALYTICS} {model}, seed {seed}", flush=True)
        run_in_worker(train_baseline, shared_arguments | {"model": model, "seed": seed, "session": session}, variables)
    if not (directory / _TRAINED).exists():
        return None
    path = directory / f"{split}_detections.json"
    if not path.exists():
        files.write_json(
            path, run_in_worker(predict_split, shared_arguments | {"split": split}, variables)["detections"]
        )
    stored = json.loads(path.read_bytes())
    detections = {image_id: Instances.from_table(rows) for image_id, rows in stored["rows"].items()}
    return FinishedRun(baseline.ULTRALYTICS, model, seed, directory, detections, stored["own_map50"])


def train_baseline(timer: Timer, model: str, seed: int, data: str, directory: str, budget: list, session: list) -> None:
    """A worker function: train until the last epoch or the deadline."""
    run_directory = Path(directory)
    image_size, batch_size, epochs = budget
    conditions = ComparisonSession(*session)
    settings = {"imgsz": image_size, "batch": batch_size, "epochs": epochs, "seed": seed}
    settings |= {"project": str(run_directory.parent), "name": run_directory.name, "exist_ok": True}
    if model.endswith(EVERY_BATCH):
        settings["nbs"] = batch_size
    if (run_directory / "weights/last.pt").exists():
        settings["resume"] = str(run_directory / "weights/last.pt")

    def on_model_save(trainer: Any) -> None:
        timer.stop()
        record_epoch(run_directory, trainer.epoch, timer, conditions)
        if trainer.epoch + 1 < epochs:
            conditions.check_deadline()
        else:
            (run_directory / _TRAINED).touch()

    try:
        baseline.train_model(timer, model.removesuffix(EVERY_BATCH), data, settings, on_model_save=on_model_save)
    except DeadlineExceededError:
        return
    (run_directory / _TRAINED).touch()  # in case of early stopping


def predict_split(timer: Timer, data: str, directory: str, budget: list, split: str) -> dict[str, Any]:
    """A worker function: predict with Ultralytics' `val`, whose settings give its best mAP."""
    image_size, batch_size, _ = budget
    settings = {"data": f"{data}/data.yaml", "split": split, "imgsz": image_size, "batch": batch_size}
    settings |= {"project": directory, "name": split, "exist_ok": True, "plots": False, "save_json": True}
    scores = baseline.load_model(f"{directory}/weights/best.pt", timer).val(device=baseline.get_device(), **settings)
    path = Path(directory, split, "predictions.json")
    predictions = json.loads(path.read_bytes()) if path.exists() else []  # it writes no file without detections
    rows: dict[str, list] = {}
    for prediction in sorted(predictions, key=lambda prediction: prediction["score"], reverse=True):
        x, y, width, height = prediction["bbox"]
        label = prediction["category_id"] - 1
        rows.setdefault(str(prediction["image_id"]), []).append(
            [x, y, x + width, y + height, prediction["score"], label]
        )
    return {"detections": {"rows": rows, "own_map50": float(scores.box.map50)}}
