"""`sa_yolo.fit`: a complete training run, from a dataset to a directory of checkpoints."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from lightning import Callback, Trainer

from sa_yolo.api import model_comparison, run_context
from sa_yolo.api.config_parser import Config, resolve_arguments
from sa_yolo.config.settings import Paths, Settings, ensure_list
from sa_yolo.core.errors import UserError
from sa_yolo.core.logs import log_to_console
from sa_yolo.data.loading.heuristics import choose_repeats
from sa_yolo.evaluation.intervals import compute_threshold_metrics
from sa_yolo.evaluation.scores import format_table, format_threshold_table, list_class_notes
from sa_yolo.io import files
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.system.threads import limit_threads
from sa_yolo.training import best_epoch, wandb_logging
from sa_yolo.training.checkpoint_io import AtomicCheckpointIO, recover_latest_path
from sa_yolo.training.data_module import DetectionData, compute_epoch_count
from sa_yolo.training.data_setup import ResolvedData, read_data_source
from sa_yolo.training.loss_log import DivergenceError
from sa_yolo.training.model_setup import load_model, resolve_run
from sa_yolo.training.module import DetectionModule
from sa_yolo.training.recorder import (
    BEST_CHECKPOINT,
    CONFIG_FILE,
    HISTORY_FILE,
    LAST_CHECKPOINT,
    RUN_FILES,
    RunRecorder,
)
from sa_yolo.training.trainer import build_trainer, check_trainer, contain_lightning_effects, seed_temporarily

_logger = logging.getLogger(__name__)


class RunFinishedError(UserError):
    """The run to resume has already reached `max_epochs` or `max_steps`."""


@dataclass(frozen=True)
class Run:
    """The result of a completed training run.

    Args:
        folder: The run directory.
        best: The checkpoint with the highest val fitness. Use it to test, export and predict.
        last: The checkpoint of the last epoch, from which the run can be resumed.
        best_epoch: The 1-based number of the best epoch.
        history: Each epoch's losses and val metrics, as in metrics.csv.
        val: The best epoch's val metrics, as in metrics.json, or None if no epoch was validated.
        notes: The messages that `fit` logged about the data, the weights and the device.
        comparison: After fine-tuning on merged datasets or reviewed images, the new and the initial model's metrics.
    """

    folder: Path
    best: Path
    last: Path
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)
    val: dict[str, Any] | None = field(repr=False)
    notes: list[str] = field(repr=False)
    comparison: model_comparison.ModelComparison | None = field(default=None, repr=False)

    def __str__(self) -> str:
        table = ""
        if self.val:
            table = f"Val at the best epoch, {self.best_epoch}:\n{format_table(self.val)}\n\n"
            table += "\n".join(
                [format_threshold_table(self.val["alarms"]), *list_class_notes(self.val["alarms"]), "\n"]
            )
        if self.comparison:
            table += f"{self.comparison}\n\n"
        return f"{table}The run is in {self.folder}. Next: sa-yolo test {self.best}"


def fit(
    data: Paths | None = None,
    *,
    epochs: int | None = None,
    seed: int | None = None,
    config: Config = (),
    resume: str | os.PathLike[str] | Checkpoint | None = None,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    trainer: Mapping[str, Any] | None = None,
    threads: int | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train a detector, as `sa-yolo fit` does.

    Args:
        data: The dataset directory, or a list of directories to merge by class name.
        epochs: The number of epochs. By default the recipe's, with a small dataset repeated within each.
        seed: The seed of every random number generator; 0 by default.
        config: A shipped config's name, a YAML file or a dictionary of its keys, or a list of those. The
            default is `best`, unless `settings` select a network, as `arch`, `pretrained` and `init` do. Any config
            replaces that default, so give `["best", "mine.yaml"]` to change it.
        resume: A checkpoint to resume from. A run's last.ckpt resumes in that run's directory.
        out: The output directory; by default a new one under runs/.
        callbacks: Lightning callbacks. At an epoch's end they run after its checkpoints are queued for writing.
        trainer: Additional arguments of Lightning's Trainer, such as `{"devices": 2}`.
        threads: The maximum number of CPU threads.
        verbose: Whether to log the notes and each epoch's summary to the console.
        **settings: Fields of `sa_yolo.config.ModelSettings` and `DataSettings`, such as `arch`, `pretrained`,
            `image_size` and `batch_size`, and `wandb`, a dictionary of `WandbSettings`.

    Raises:
        UserError: For any error that the caller can correct. The message names the remedy.

    Example:
        >>> run = sa_yolo.fit("images/", arch="sa-yolo11n", epochs=60, image_size=416)  # doctest: +SKIP
        >>> sa_yolo.evaluate(run.best).map50  # doctest: +SKIP
    """
    checkpoint = resume if resume is None or isinstance(resume, Checkpoint) else read_checkpoint(resume)
    trainer_arguments = dict(trainer or {})
    if epochs is not None:
        trainer_arguments["max_epochs"] = epochs
    arguments = settings | {"path": data, "seed_everything": seed, "trainer": trainer_arguments}
    resolved, trainer_options = resolve_arguments(config, arguments, checkpoint, is_fit=True)
    output_directory = run_context.get_requested_directory(out, resolved)
    with log_to_console(verbose), limit_threads(threads), seed_temporarily(resolved.seed_everything):
        return _run_training(resolved, trainer_options, checkpoint, output_directory, callbacks, verbose)


def _run_training(
    requested: Settings,
    trainer_options: dict[str, Any],
    checkpoint: Checkpoint | None,
    out: Path | None,
    callbacks: Sequence[Callback],
    verbose: bool,
) -> Run:
    resumes = checkpoint is not None
    max_epochs = requested.trainer.get("max_epochs")
    if checkpoint is not None:
        _require_unfinished(checkpoint, max_epochs)
    if max_epochs is None:
        max_epochs = requested.model.optimization.usual_epochs
    resume_directory = _find_resume_directory(checkpoint, out)
    out, names = (resume_directory, ()) if resume_directory else (out, RUN_FILES)

    # Invalid options are rejected before any image is decoded or any file is written.
    source = read_data_source(requested.data, requested.seed_everything, allows_unknown_renames=resumes)
    trainer = build_trainer(trainer_options | {"max_epochs": max_epochs}, callbacks, verbose)
    compute_epoch_count(trainer, 1)  # raises for an infinite run
    if trainer.is_global_zero:
        files.check_output_directory(out, names, source.input_directories)

    model = load_model(requested.model, checkpoint) if checkpoint else None
    resolved = resolve_run(requested.model, source, "fit", model, resumes)
    resolved = replace(resolved, data=_resolve_repeats(requested, resolved.data))
    trainer_settings = requested.trainer | {"max_epochs": max_epochs}
    settings = replace(requested, trainer=trainer_settings, model=resolved.settings, data=resolved.data.settings)

    module = DetectionModule.from_resolved(resolved, settings)
    datamodule = DetectionData.from_resolved(resolved.data)
    check_trainer(trainer, settings.model, module.network)
    module.require_graph_support(trainer)

    notes = run_context.list_startup_notes(trainer, resolved)
    with (
        run_context.lock_output_directory(trainer, out, "fit", names, source) as directory,
        run_context.open_loggers(trainer, settings, directory, "train") as wandb_logger,
    ):
        if trainer.is_global_zero:
            run_context.log_notes(notes)
        recorder = RunRecorder(directory, checkpoint.path if checkpoint else None, verbose)
        trainer.callbacks.insert(0, recorder)  # type: ignore[attr-defined]
        _run_trainer(trainer, module, datamodule, recorder)
        evaluation = best_epoch.evaluate_record(recorder.best, module)
        if trainer.is_global_zero:
            recorder.write_plots(evaluation, settings.data.keep_leaks)
        val_metrics = evaluation.metrics | {"alarms": compute_threshold_metrics(evaluation)} if evaluation else None
        run = _build_result(recorder, val_metrics, notes)
        if trainer.is_global_zero:
            run = _add_comparison(run, settings, resolved.data, str(trainer.strategy.root_device))
        if wandb_logger:
            wandb_logging.log_evaluation(settings.wandb, wandb_logger, "val", evaluation)
            wandb_logging.log_checkpoint(settings.wandb, wandb_logger, run.best)
    return run


def _add_comparison(run: Run, settings: Settings, data: ResolvedData, device: str) -> Run:
    """With `keep_leaks` the test images may have been trained on, and a resumed run's `init` may have been deleted."""
    init = settings.model.init
    if init is None or settings.data.keep_leaks or not model_comparison.has_new_site(data.source.dataset):
        return run
    if not (os.path.exists(init) and run.best.exists()):
        return run
    comparison = model_comparison.compare_models(Path(init), run.best, data.prepared.source, device)
    comparison.write_json(run.folder)
    return replace(run, comparison=comparison)


def _require_unfinished(checkpoint: Checkpoint, max_epochs: int | None) -> None:
    if not checkpoint.completed_epochs:
        raise UserError(f"{checkpoint.path} holds no run to resume. To train from it, give it as --model.init.")
    if 0 < (max_epochs or 0) <= checkpoint.completed_epochs:
        raise _create_finished_error(checkpoint.path, f"{checkpoint.completed_epochs} epochs", "--trainer.max_epochs")


def _create_finished_error(path: Path, length: str, flag: str) -> RunFinishedError:
    return RunFinishedError(f"{path} has finished its {length}. To train on, give a larger {flag}.")


def _find_resume_directory(checkpoint: Checkpoint | None, out: Path | None) -> Path | None:
    """Return the run directory to continue writing to. Only a resume from its last.ckpt does that."""
    if checkpoint is None or checkpoint.path.name != LAST_CHECKPOINT:
        return None
    directory = checkpoint.path.parent
    is_requested = out is None or out.resolve() == directory.resolve()
    return directory if is_requested and (directory / CONFIG_FILE).exists() else None


def _resolve_repeats(requested: Settings, data: ResolvedData) -> ResolvedData:
    """Return `data` with `repeats` set. A small dataset is repeated only if no run length was requested."""
    if data.settings.repeats is not None:
        return data
    if requested.trainer.get("max_epochs") is not None or requested.trainer.get("max_steps", -1) > 0:
        return replace(data, settings=replace(data.settings, repeats=1))
    images_per_step = data.settings.batch_size * requested.trainer.get("accumulate_grad_batches", 1)
    repeats = choose_repeats(len(data.list_epoch_images()), images_per_step, requested.model.optimization.usual_epochs)
    notes = (*data.notes, *ensure_list(repeats.message))
    return replace(data, settings=replace(data.settings, repeats=repeats.pass_count), notes=notes)


def _run_trainer(trainer: Trainer, module: DetectionModule, data: DetectionData, recorder: RunRecorder) -> None:
    try:
        try:
            with contain_lightning_effects():
                trainer.fit(module, datamodule=data, ckpt_path=recorder.resume_path, weights_only=True)
        finally:
            cast(AtomicCheckpointIO, trainer.strategy.checkpoint_io).release_buffers()
    except DivergenceError as error:
        raise UserError(_describe_divergence(error, trainer, module, recorder)) from None
    except (KeyboardInterrupt, SystemExit):
        last = recover_latest_path(recorder.directory / LAST_CHECKPOINT)
        if trainer.is_global_zero and last.exists():
            _logger.info("Stopped. To resume: sa-yolo fit --ckpt_path %s", last)
        raise
    if recorder.resume_path and not recorder.epochs_trained:
        has_reached_max_steps = 0 < trainer.max_steps <= trainer.global_step
        if has_reached_max_steps:
            raise _create_finished_error(recorder.resume_path, f"{trainer.global_step} steps", "--trainer.max_steps")
        raise _create_finished_error(recorder.resume_path, f"{len(recorder.history)} epochs", "--trainer.max_epochs")


def _describe_divergence(
    error: DivergenceError, trainer: Trainer, module: DetectionModule, recorder: RunRecorder
) -> str:
    last = recorder.directory / LAST_CHECKPOINT
    last_status = f"{last} keeps epoch {len(recorder.history)}" if last.exists() else "No epoch was saved"
    other_remedy = " or use --trainer.precision 32" if trainer.precision == "16-mixed" else ""
    return (
        f"Training diverged in epoch {trainer.current_epoch + 1}: {error}. {last_status}. "
        f"Lower --model.optimization.learning_rate (now {module.learning_rate:g}){other_remedy}."
    )


def _build_result(recorder: RunRecorder, val: dict[str, Any] | None, notes: list[str]) -> Run:
    paths = {
        name: recover_latest_path(recorder.directory / name)
        for name in (BEST_CHECKPOINT, LAST_CHECKPOINT, HISTORY_FILE, CONFIG_FILE)
    }
    fallback_notes = [
        f"Another program has {recorder.directory / name} open, so its latest content is in {path}."
        for name, path in paths.items()
        if path.name != name
    ]
    run_context.log_notes(fallback_notes)
    epoch = recorder.best.get("epoch", 0)
    return Run(
        recorder.directory,
        paths[BEST_CHECKPOINT],
        paths[LAST_CHECKPOINT],
        epoch,
        recorder.history,
        val,
        notes + fallback_notes,
    )
