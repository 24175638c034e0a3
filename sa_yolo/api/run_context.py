"""Shared steps of the calls that run a Trainer: the output directory, the loggers and the startup notes."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from sa_yolo.config.settings import Settings
from sa_yolo.io import files
from sa_yolo.system.device_description import format_device_line
from sa_yolo.training import wandb_logging
from sa_yolo.training.data_setup import DataSource
from sa_yolo.training.model_setup import ResolvedRun
from sa_yolo.training.stock_callbacks import add_required_logger
from sa_yolo.training.trainer import get_feature_dtype

_logger = logging.getLogger(__name__)


def get_requested_directory(out: str | os.PathLike[str] | None, settings: Settings) -> Path | None:
    """Return the requested output directory, or None for a new one under runs/."""
    requested = out or settings.out
    return Path(requested).expanduser() if requested else None


def lock_output_directory(
    trainer: Trainer, out: Path | None, command: str, names: Sequence[str], source: DataSource
) -> AbstractContextManager[Path]:
    """Lock the output directory on rank 0, which is the only rank that writes to it."""
    if trainer.is_global_zero:
        return files.lock_output_directory(out, command, names, source.input_directories)
    return nullcontext(Path())


def list_startup_notes(trainer: Trainer, run: ResolvedRun) -> list[str]:
    device: torch.device = trainer.strategy.root_device
    return [
        format_device_line(run.model.network, device, get_feature_dtype(trainer)),
        *run.data.notes,
        *run.model.notes,
    ]


def log_notes(notes: Iterable[str]) -> None:
    for note in notes:
        _logger.info("%s", note)


@contextmanager
def open_loggers(trainer: Trainer, settings: Settings, directory: Path, job_type: str) -> Iterator[Any]:
    """Log `settings` to every logger, and yield the W&B logger, or None if there is none."""
    trainer.enable_autolog_hparams = False  # it would log the model's and the data's settings again, under other keys
    if not trainer.is_global_zero:
        add_required_logger(trainer, directory)
        yield None
        return
    with (
        wandb_logging.open_wandb_logger(settings.wandb, directory, job_type)
        if settings.wandb.project
        else nullcontext() as wandb_logger
    ):
        if wandb_logger:
            trainer.loggers = [*trainer.loggers, wandb_logger]
        add_required_logger(trainer, directory)
        for logger in trainer.loggers:
            logger.log_hyperparams(settings.as_dict())
        yield wandb_logger
