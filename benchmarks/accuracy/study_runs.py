"""sa_yolo's runs in the accuracy comparison: a study with one variant for each architecture."""

from pathlib import Path
from typing import Any

from benchmarks.accuracy.budget import ComparisonSession, FinishedRun, TrainingBudget, record_epoch
from benchmarks.harness.baseline import SA_YOLO
from benchmarks.harness.epoch_timer import EpochTimer
from benchmarks.harness.timer import Timer
from sa_yolo.core.errors import UserError
from sa_yolo.evaluation.coco_files import read_coco_detections
from sa_yolo.studies.definition import Study
from sa_yolo.studies.running import run_study
from sa_yolo.training.recorder import RunRecorder


class EpochRecorder(EpochTimer):
    """Stores each epoch's time in the run directory, and stops the run between two epochs after the deadline."""

    def __init__(self, session: ComparisonSession) -> None:
        super().__init__(Timer())
        self.session = session

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        self._end_epoch(trainer)
        self.session.check_deadline()
        super().on_train_epoch_start()

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self._end_epoch(trainer)

    def _end_epoch(self, trainer: Any) -> None:
        if self.timer.is_running:
            self.timer.stop()
            recorder = next(callback for callback in trainer.callbacks if isinstance(callback, RunRecorder))
            record_epoch(recorder.directory, trainer.current_epoch - 1, self.timer, self.session)


def complete_study(
    architectures: list[str],
    seeds: int,
    data: Path,
    directory: Path,
    budget: TrainingBudget,
    split: str,
    session: ComparisonSession,
) -> list[FinishedRun] | None:
    """Run the study in `directory` with `seeds` seeds. Return None if the deadline passes first."""
    if session.is_expired:
        return None
    variants = {arch: {"model.arch": arch} for arch in architectures}
    study = Study("accuracy", "Our side of the comparison", variants, architectures[0], seeds=seeds, split=split)
    options = {
        "data.image_size": budget.image_size,
        "data.batch_size": budget.batch_size,
        "trainer.max_epochs": budget.epochs,
        # Match the baseline: random initialization, each image once per epoch, and the split unchanged.
        "model.pretrained": "none",
        "data.repeats": 1,
        "data.keep_leaks": True,
    }
    try:
        runs = run_study(study, data, directory, options=options, jobs=session.jobs, callbacks=[EpochRecorder(session)])
    except UserError:
        if session.is_expired:  # the study reports a stopped run as failed
            return None
        raise
    finished = []
    for run in runs:
        detections = {Path(name).stem: instances for name, instances in read_coco_detections(run.folder).items()}
        finished.append(FinishedRun(SA_YOLO, run.variant, run.seed, run.folder, detections))
    return finished
