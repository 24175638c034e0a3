"""Train and evaluate one run of a study, resuming from wherever it stopped."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import torch
from lightning import Callback

from sa_yolo.api.evaluation import evaluate
from sa_yolo.api.training import RunFinishedError, fit
from sa_yolo.core.logs import TO_STDOUT
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.data.loading.heuristics import DEFAULT_IMAGE_SIZE
from sa_yolo.evaluation.report import list_evaluation_files
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.models.factory import build_from_spec
from sa_yolo.studies.definition import Study
from sa_yolo.studies.directory import StudyRun, read_run_dataset
from sa_yolo.system.process import keep_freed_memory
from sa_yolo.training.recorder import BEST_CHECKPOINT, LAST_CHECKPOINT, RUN_FILES

_TRAINED_MARKER = ".trained"
_DONE_MARKER = ".done"

_logger = logging.getLogger(__name__)


def is_run_complete(run: StudyRun) -> bool:
    return (run.folder / _DONE_MARKER).exists() and (run.folder / BEST_CHECKPOINT).exists()


def complete_run(study: Study, callbacks: Sequence[Callback], run: StudyRun) -> None:
    """Train and evaluate `run`, and mark it complete. This executes in a worker process."""
    keep_freed_memory()
    if study.trains:
        _train_run(run, callbacks)
        _remove_outputs(run, list_evaluation_files(study.split))
        split: Literal["test", "val"] = "test" if study.split == "test" else "val"
        scores = evaluate(run.folder / BEST_CHECKPOINT, split=split, config=run.settings, out=run.folder)
        _logger.info("%s", scores, extra=TO_STDOUT)
    else:
        _write_untrained_checkpoint(run)
    (run.folder / _DONE_MARKER).touch()


def _train_run(run: StudyRun, callbacks: Sequence[Callback]) -> None:
    has_best = (run.folder / BEST_CHECKPOINT).exists()
    if has_best and (run.folder / _TRAINED_MARKER).exists():
        return
    resume = run.folder / LAST_CHECKPOINT if has_best and (run.folder / LAST_CHECKPOINT).exists() else None
    if resume is None:
        _remove_outputs(run, RUN_FILES)
    with suppress(RunFinishedError):  # it was interrupted between its last epoch and the marker below
        result = fit(config=run.settings, resume=resume, out=run.folder, callbacks=callbacks)
        _logger.info("%s", result, extra=TO_STDOUT)
    (run.folder / _TRAINED_MARKER).touch()


def _remove_outputs(run: StudyRun, names: Sequence[str]) -> None:
    """Remove the files and directories `names` that an interrupted attempt left."""
    for path in (run.folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def _write_untrained_checkpoint(run: StudyRun) -> None:
    torch.manual_seed(run.seed)
    class_names = read_run_dataset(run).class_names
    image_size = run.settings.data.image_size or DEFAULT_IMAGE_SIZE
    model = build_from_spec(run.settings.model.build_spec(), len(class_names))
    calibrate_batch_norm(model, torch.rand(2, 3, image_size, image_size))
    metadata = ModelMetadata(
        model.spec.as_dict(), class_names, image_size, padding=run.settings.data.padding or model.padding
    )
    Checkpoint(run.folder / BEST_CHECKPOINT, metadata, model.state_dict()).save_weights(run.folder / BEST_CHECKPOINT)
