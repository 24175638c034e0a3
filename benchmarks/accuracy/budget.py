"""The training budget, the deadline and the epoch timings, shared by sa_yolo's and the baseline's runs."""

import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.report import get_device_name
from benchmarks.harness.timer import Timer
from sa_yolo.core.instances import Instances
from sa_yolo.io import files

_EPOCHS = "timed_epochs.json"


class TrainingBudget(NamedTuple):
    """The training budget of every run."""

    image_size: int
    batch_size: int
    epochs: int


class ComparisonSession(NamedTuple):
    """The settings of one invocation of the comparison. They may differ when it is resumed."""

    deadline: float  # a Unix timestamp
    jobs: int

    @property
    def is_expired(self) -> bool:
        return time.time() > self.deadline

    def check_deadline(self) -> None:
        """Raise DeadlineExceededError after the deadline. Called before each epoch."""
        if self.is_expired:
            raise DeadlineExceededError("--minutes ran out")


class DeadlineExceededError(Exception):
    """Stops training between two epochs."""


class FinishedRun(NamedTuple):
    """A trained run, with its detections on the evaluated split."""

    side: str
    model: str
    seed: int
    directory: Path
    detections: dict[str, Instances]  # by image index in the shared copy of the dataset
    own_map50: float | None = None  # by Ultralytics' evaluator


def record_epoch(directory: Path, epoch: int, timer: Timer, session: ComparisonSession) -> None:
    """Store the timer's latest iteration. An interrupted epoch that is repeated counts once."""
    measurements = timer.get_measurements()
    record = {"device": get_device_name(), "threads": measurements["threads"]}
    if session.jobs == 1:  # concurrent runs distort each other's times
        record["seconds"] = measurements["iterations"][-1]["seconds"]
    files.write_json(directory / _EPOCHS, _read_epochs(directory) | {str(epoch): record})


def read_training_cost(directory: Path, budget: TrainingBudget) -> dict[str, Any]:
    """Return a run's total seconds, or NaN if an epoch was not timed, with its thread counts and devices."""
    epochs = _read_epochs(directory).values()
    seconds = sum(epoch.get("seconds", math.nan) for epoch in epochs)
    return {
        "seconds": seconds if len(epochs) == budget.epochs else math.nan,
        "threads": sorted({count for epoch in epochs for count in epoch["threads"]}),
        "trained_on": "; ".join(sorted({epoch["device"] for epoch in epochs})),
    }


def _read_epochs(directory: Path) -> dict[str, dict[str, Any]]:
    path = directory / _EPOCHS
    return json.loads(path.read_bytes()) if path.exists() else {}
