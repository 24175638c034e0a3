"""Run the Ultralytics baseline as a black box. It is AGPL, so only a worker process imports it."""

import importlib.util
from collections.abc import Callable
from typing import Any

from benchmarks.harness import threads
from benchmarks.harness.timer import Timer
from sa_yolo.system.process import count_usable_cores

SA_YOLO = "sa_yolo"
ULTRALYTICS = "Ultralytics"
MISSING_MESSAGE = "Ultralytics is not installed, so there is no baseline. docs/benchmarks.md says how to install it."


def is_installed() -> bool:
    """Return whether Ultralytics is installed, without importing it."""
    return importlib.util.find_spec("ultralytics") is not None


def get_device() -> str:
    """Return the device that sa_yolo selects too."""
    import torch

    return "cuda:0" if torch.cuda.is_available() else "cpu"


def load_model(model: str, timer: Timer, task: str = "detect") -> Any:
    """Load a baseline model from weights, an export or a YAML name, with the benchmark's thread count."""
    from ultralytics import YOLO

    loaded = YOLO(model, task=task)
    if model.endswith((".pt", ".yaml")):
        pin_thread_count(loaded, timer)
    else:
        # An export's runtime uses every core. More torch threads would contend with it, and slow the baseline.
        timer.count_threads = count_usable_cores
    return loaded


def pin_thread_count(model: Any, timer: Timer) -> None:
    """Restore and record torch's thread count, which Ultralytics sets to one less than the core count on a CPU."""
    for event in ("on_pretrain_routine_start", "on_train_start", "on_val_start", "on_predict_start"):
        model.add_callback(event, lambda _: threads.apply_target_count())
    for event in ("on_train_batch_end", "on_val_batch_end", "on_predict_batch_end"):
        model.add_callback(event, lambda _: timer.record_threads())


def train_model(timer: Timer, arch: str, data: str, settings: dict[str, Any], **callbacks: Callable) -> None:
    """Train from scratch, or resume from the file `settings["resume"]`. Each epoch is one timed iteration.

    Args:
        timer: Times the epochs.
        arch: Such as "yolo11s" or "yolo11s-seg".
        data: A YOLO dataset's directory. Ultralytics writes caches into it, so pass a copy.
        settings: Ultralytics' arguments, such as `imgsz`.
        callbacks: Additional Ultralytics callbacks, by event.
    """
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.models.yolo.segment import SegmentationTrainer

    task = "segment" if arch.endswith("-seg") else "detect"

    class Trainer(SegmentationTrainer if task == "segment" else DetectionTrainer):
        def read_results_csv(self) -> dict[str, Any]:
            return {}  # the original needs polars, and only supplies checkpoint metadata

    model = load_model(settings.get("resume", f"{arch}.yaml"), timer, task)
    model.add_callback("on_train_epoch_start", lambda _: timer.start())
    model.add_callback("on_fit_epoch_end", lambda _: timer.stop())
    for event, callback in callbacks.items():
        model.add_callback(event, callback)
    # Its plots would download a font.
    model.train(
        trainer=Trainer, data=f"{data}/data.yaml", device=get_device(), pretrained=False, plots=False, **settings
    )
