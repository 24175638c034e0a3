"""Write a training run's output directory."""

import csv
import io
import logging
import math
import time
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from lightning import Callback, LightningModule, Trainer

from sa_yolo.core.logs import TO_STDOUT, log_to_console
from sa_yolo.core.progress import format_duration
from sa_yolo.data import split_files
from sa_yolo.evaluation.metrics import Evaluation
from sa_yolo.evaluation.plots import plot_history
from sa_yolo.evaluation.report import list_plot_files, write_plots
from sa_yolo.training import best_epoch
from sa_yolo.training.checkpoint_io import AtomicCheckpointIO, recover_latest_path, write_with_fallback
from sa_yolo.training.loss_log import DivergenceError
from sa_yolo.training.module import DetectionModule

BEST_CHECKPOINT = "best.ckpt"
LAST_CHECKPOINT = "last.ckpt"
CONFIG_FILE = "config.yaml"
HISTORY_FILE = "metrics.csv"
HISTORY_PLOT = "training.png"
SPLIT_DIRECTORY = "split"
RUN_FILES = (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    CONFIG_FILE,
    HISTORY_FILE,
    HISTORY_PLOT,
    SPLIT_DIRECTORY,
    *list_plot_files("val"),
)

_logger = logging.getLogger(__name__)


class RunRecorder(Callback):
    """After each epoch, writes the checkpoints and a row of metrics.csv, and logs that row and a summary line."""

    def __init__(self, directory: Path, resume_path: Path | None, is_verbose: bool) -> None:
        self.directory = directory
        self.resume_path = resume_path
        self.is_verbose = is_verbose
        self.history: list[dict[str, float]] = []
        self.best: best_epoch.EpochRecord = {}
        self.epochs_trained = 0  # excluding those before a resume
        self._val_digest = ""
        self._has_trained = False
        self._weights: list[torch.Tensor] = []
        self._epoch_started = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.directory = trainer.strategy.broadcast(self.directory)  # only rank 0 knows a new directory's name

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DetectionModule, pl_module)
        self._val_digest = best_epoch.compute_val_digest(module)
        if trainer.is_global_zero:
            self._initialize_directory(module)
        self.best = trainer.strategy.broadcast(self.best)
        self._epoch_started = time.perf_counter()

    def _initialize_directory(self, module: DetectionModule) -> None:
        for leftover in self.directory.glob(".*.ckpt.*.partial"):  # from a kill
            leftover.unlink()
        if module.data.prepared.is_split_generated:
            split_files.save_split(
                self.directory / SPLIT_DIRECTORY, module.data.prepared.labelled, module.data.source.seed
            )
        config = yaml.safe_dump(module.run_settings.as_dict(), sort_keys=False, allow_unicode=True)
        write_with_fallback(self.directory / CONFIG_FILE, config.encode(errors="surrogateescape"))
        if self.resume_path is not None:
            best = self.directory / BEST_CHECKPOINT
            previous_best = recover_latest_path(best) if best.exists() else self.resume_path
            self.best = best_epoch.adopt_best_checkpoint(previous_best, best, module, self.state_key)

    def on_train_batch_end(self, *_: Any) -> None:
        self._has_trained = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_trained:  # on resuming, Lightning can end once more the epoch that was saved
            return
        self._has_trained = False
        self.epochs_trained += 1
        module = cast(DetectionModule, pl_module)
        epoch = trainer.current_epoch + 1
        metrics = {"epoch": epoch, "step": trainer.global_step} | module.get_training_losses(synchronize=True)
        metrics |= module.epoch_metrics
        self._require_finite(module, metrics)

        evaluation = module.split_result.evaluation if module.split_result else None
        is_best = best_epoch.compute_fitness(evaluation) >= self.best.get("fitness", best_epoch.NOT_VALIDATED)
        if is_best:
            image_indices = module.split_result.indices if module.split_result else []
            self.best = best_epoch.build_record(epoch, evaluation, image_indices, self._val_digest)
        now = time.perf_counter()
        metrics["seconds"] = now - self._epoch_started
        self._epoch_started = now
        # A run that `max_steps` ended within an epoch finishes that epoch when it is resumed.
        self.history = [*(row for row in self.history if row["epoch"] != epoch), metrics]

        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._save(trainer, is_best)
        if trainer.is_global_zero:
            self._report(trainer, metrics, evaluation)
            summary = _format_summary(metrics, trainer.max_epochs, is_best and evaluation is not None)
            if trainer.max_steps < 0 and (
                remaining_seconds := estimate_remaining_seconds(
                    self.history[-self.epochs_trained :], trainer.max_epochs
                )
            ):
                summary += f"  {format_duration(remaining_seconds)} remaining"
            # A `ddp_spawn` process does not inherit the caller's handler.
            with log_to_console(self.is_verbose):
                _logger.info("%s", summary, extra=TO_STDOUT)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """No process leaves `fit` before rank 0 has written the checkpoints."""
        cast(AtomicCheckpointIO, trainer.strategy.checkpoint_io).wait()
        if trainer.is_global_zero and self.epochs_trained:
            self._write_history(durable=True)
        trainer.strategy.barrier("RunRecorder.on_train_end")

    def _require_finite(self, module: DetectionModule, metrics: dict[str, float]) -> None:
        if not self._weights:  # training updates them in place, so one traversal of the network is enough
            tensors = module.network.state_dict(keep_vars=True).values()
            self._weights = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not (torch.nn.utils.get_total_norm(self._weights).isfinite() and math.isfinite(metrics.get("val/loss", 0))):
            raise DivergenceError("the weights or the val loss are not finite")

    def _save(self, trainer: Trainer, is_best: bool) -> None:
        # Best first: a kill between the two then only repeats this epoch.
        paths = (
            [self.directory / BEST_CHECKPOINT, self.directory / LAST_CHECKPOINT]
            if is_best
            else [self.directory / LAST_CHECKPOINT]
        )
        # In saving, this flag only says to keep the optimizer too. The file loads with weights_only=True.
        trainer.save_checkpoint(paths[-1], weights_only=False, storage_options=paths)

    def _write_history(self, durable: bool) -> None:
        text = io.StringIO()
        columns = list(dict.fromkeys(key for row in self.history for key in row))
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{value:.7g}" for key, value in row.items()} for row in self.history)
        write_with_fallback(self.directory / HISTORY_FILE, text.getvalue().encode(), durable)

    def _report(self, trainer: Trainer, metrics: dict[str, float], evaluation: Evaluation | None) -> None:
        # An fsync would wait for the checkpoint that is being written. A resumed run rewrites the file from `history`.
        self._write_history(durable=False)
        if evaluation:
            metrics = metrics | {"val/best_fitness": self.best["fitness"]} | evaluation.get_class_metrics("val")
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)

    def write_plots(self, evaluation: Evaluation | None, keep_leaks: bool) -> None:
        """Plot the history, and the best epoch's validation results."""
        if self.history:
            plot_history(self.directory / HISTORY_PLOT, self.history)
        if evaluation:
            write_plots(self.directory, "val", evaluation, keep_leaks)


def estimate_remaining_seconds(history: list[dict[str, float]], epoch_count: int | None) -> float:
    """Extrapolate from the epochs that this process trained. The first includes warm-up, so later ones replace it."""
    rows = history[1:] or history
    return max(0, (epoch_count or 0) - rows[-1]["epoch"]) * sum(row["seconds"] for row in rows) / len(rows)


def _format_summary(metrics: dict[str, float], epochs: int | None, is_best: bool) -> str:
    keys_by_title = {
        "train loss": "train/loss",
        "val loss": "val/loss",
        "mAP50": "val/map50",
        "mAP50-95": "val/map50_95",
    }
    parts = [f"Epoch {metrics['epoch']}/{epochs}" if (epochs or 0) > 0 else f"Epoch {metrics['epoch']}"]
    parts += [f"{title} {metrics[key]:.3f}" for title, key in keys_by_title.items() if key in metrics]
    parts.append(f"{metrics['seconds']:.1f} s")
    if is_best:
        parts.append("best")
    return "  ".join(parts)
