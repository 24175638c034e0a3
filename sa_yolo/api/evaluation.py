"""`sa_yolo.evaluate` and `sa_yolo.calibrate`: a checkpoint or an export, evaluated on a labelled dataset."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lightning import Callback

from sa_yolo.api import run_context
from sa_yolo.api.config_parser import Config, resolve_arguments, resolve_settings
from sa_yolo.config.recipe import extract_recipe
from sa_yolo.config.settings import Paths, Settings, flatten_settings
from sa_yolo.core.errors import UserError
from sa_yolo.core.logs import log_to_console
from sa_yolo.core.metadata import ClassThreshold, Confidence, ModelMetadata
from sa_yolo.data.curation.preparation import RunPurpose, get_evaluation_split
from sa_yolo.data.curation.provenance import ProvenanceRecord
from sa_yolo.evaluation import metrics, report
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.evaluation.scores import Scores
from sa_yolo.inference.runtimes import is_export, open_runtime
from sa_yolo.io import files
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.system import hardware
from sa_yolo.system.threads import limit_threads
from sa_yolo.training import wandb_logging
from sa_yolo.training.data_module import DetectionData
from sa_yolo.training.data_setup import ResolvedData, read_data_source, resolve_data
from sa_yolo.training.model_setup import load_model, resolve_run
from sa_yolo.training.module import DetectionModule
from sa_yolo.training.recorder import CONFIG_FILE
from sa_yolo.training.trainer import build_trainer, check_trainer, contain_lightning_effects, seed_temporarily

CALIBRATED = "calibrated.ckpt"
# An export's network and input size are fixed, and no Trainer runs it, so only these settings apply.
_EXPORT_SETTINGS = (
    "data.path",
    "data.format",
    "data.rename",
    "data.negatives",
    "data.keep_leaks",
    "data.tile",
    "data.tile_size",
    "model.max_detections",
)
AnyModel = str | os.PathLike[str] | Checkpoint

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """A copy of a checkpoint with new thresholds, and the val scores that they were fitted to."""

    checkpoint: Path
    scores: Scores

    def __str__(self) -> str:
        return (
            f"{self.scores}\nWrote {self.checkpoint}, with these thresholds. Test, export and predict with that file."
        )


def evaluate(
    model: AnyModel,
    data: Paths | None = None,
    *,
    split: Literal["test", "val"] = "test",
    conf: Confidence = None,
    config: Config = (),
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    trainer: Mapping[str, Any] | None = None,
    threads: int | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Scores:
    """Evaluate a model, as `sa-yolo test` and `sa-yolo validate` do. Images that it was trained on are excluded.

    Args:
        model: A checkpoint or an export.
        data: The dataset; by default the one that the checkpoint was trained on. An export requires it.
        split: On `test` the model's thresholds are used. On `val` they are fitted to the images.
        conf: The confidence threshold to evaluate at, or a mapping from class names to thresholds, as for `predict`.
            Other classes then use the model's thresholds, on `val` too. It does not affect mAP.
        config: A shipped config's name, a YAML file or a dictionary of its keys, or a list of those.
        out: The output directory for metrics.json and the plots; by default a new one under runs/.
        callbacks: Lightning callbacks, for a checkpoint.
        trainer: Additional arguments of Lightning's Trainer, for a checkpoint.
        threads: The maximum number of CPU threads.
        verbose: Whether to log notes on the data and the device to the console. `print(scores)` shows the metrics.
        **settings: Fields of `sa_yolo.config.DataSettings` and `ModelSettings`, such as `negatives` or `tile`.

    Example:
        >>> scores = sa_yolo.evaluate("runs/fit-1/best.ckpt", "images/")  # doctest: +SKIP
        >>> scores.map50, scores.per_class["broken"]["recall"]  # doctest: +SKIP
    """
    if split not in ("test", "val"):
        raise UserError(f"split must be test or val, got {split!r}.")
    purpose: RunPurpose = "test" if split == "test" else "validate"
    arguments = settings | {"path": data, "trainer": dict(trainer or {})}
    with log_to_console(verbose), limit_threads(threads):
        if isinstance(model, Checkpoint) or not is_export(Path(model)):
            return _evaluate_checkpoint(model, purpose, config, arguments, out, callbacks, verbose, conf)
        if callbacks:
            raise UserError("No Trainer runs an export, so it takes no callbacks. Give the checkpoint.")
        resolved, _ = resolve_arguments(config, arguments)
        directory = run_context.get_requested_directory(out, resolved)
        return _evaluate_export(Path(model), purpose, resolved, directory, conf)


def calibrate(
    checkpoint: AnyModel,
    data: Paths | None = None,
    *,
    config: Config = (),
    out: str | os.PathLike[str] | None = None,
    trainer: Mapping[str, Any] | None = None,
    threads: int | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Calibration:
    """Fit a checkpoint's thresholds on val again, into a new checkpoint, as `sa-yolo calibrate` does.

    The arguments are those of `evaluate`, without `conf`. `alarm_recall` sets the recall to aim for.

    Example:
        >>> sa_yolo.calibrate("runs/fit-1/best.ckpt", alarm_recall=0.9).checkpoint  # doctest: +SKIP
    """
    if not isinstance(checkpoint, Checkpoint) and is_export(Path(checkpoint)):
        raise UserError(f"{checkpoint} is an export. Calibrate its checkpoint, and export the result.")
    arguments = settings | {"path": data, "trainer": dict(trainer or {})}
    with log_to_console(verbose), limit_threads(threads):
        scores = _evaluate_checkpoint(checkpoint, "calibrate", config, arguments, out, (), verbose)
    return Calibration(scores.folder / CALIBRATED, scores)


def _evaluate_checkpoint(
    model: AnyModel,
    purpose: RunPurpose,
    config: Config,
    arguments: dict[str, Any],
    requested_directory: str | os.PathLike[str] | None,
    callbacks: Sequence[Callback],
    verbose: bool,
    conf: Confidence = None,
) -> Scores:
    checkpoint = model if isinstance(model, Checkpoint) else read_checkpoint(model)
    settings, trainer_options = resolve_arguments(config, arguments, checkpoint)
    metadata = checkpoint.metadata
    uses_tta = metadata.second_look if settings.model.second_look is None else settings.model.second_look
    thresholds = _resolve_thresholds(metadata, conf, uses_tta)
    if purpose == "test" and not thresholds and not uses_tta and metadata.lacks_single_pass_thresholds:
        _logger.warning("This model has thresholds only for TTA. `sa-yolo calibrate` also fits those for one pass.")
    out = run_context.get_requested_directory(requested_directory, settings)
    split = get_evaluation_split(purpose)
    names = report.list_evaluation_files(split) + ([CALIBRATED] if purpose == "calibrate" else [])

    with seed_temporarily(settings.seed_everything):
        trainer = build_trainer(trainer_options, callbacks, verbose)
        source = read_data_source(settings.data, settings.seed_everything, allows_unknown_renames=True)
        if trainer.is_global_zero:
            files.check_output_directory(out, names, source.input_directories)
        loaded_model = load_model(settings.model, checkpoint)
        check_trainer(trainer, settings.model, loaded_model.network)
        resolved = resolve_run(settings.model, source, purpose, loaded_model)
        data = resolved.data
        module, datamodule = DetectionModule.from_resolved(resolved, settings), DetectionData.from_resolved(data)
        module.requested_thresholds = thresholds

        with run_context.lock_output_directory(trainer, out, purpose, names, source) as directory:
            if trainer.is_global_zero:
                run_context.log_notes(run_context.list_startup_notes(trainer, resolved))
            # A study evaluates a run in that run's directory, so the metrics join the W&B run of its training.
            job_type = "train" if (directory / CONFIG_FILE).exists() else "score"
            with run_context.open_loggers(trainer, settings, directory, job_type) as wandb_logger:
                loop = trainer.test if split == "test" else trainer.validate
                with contain_lightning_effects():
                    loop(module, datamodule=datamodule, verbose=False)
                if module.split_result is None:
                    raise UserError(f"No batch was scored. Leave out --trainer.limit_{split}_batches.")
                evaluation, _, split_metrics, fps = module.split_result
                scores = None
                if trainer.is_global_zero:
                    device = hardware.get_device_name(trainer.strategy.root_device)
                    context = _build_report_context(
                        split, settings, data, fps, device, trainer.precision, data.settings.batch_size
                    )
                    scores = report.write_scores(directory, evaluation, data.prepared.source, context)
                    for logger in trainer.loggers:
                        logger.log_metrics(split_metrics | evaluation.get_class_metrics(split) | {f"{split}/fps": fps})
                if wandb_logger:
                    wandb_logging.log_evaluation(settings.wandb, wandb_logger, split, evaluation)
            if purpose == "calibrate" and trainer.is_global_zero:
                recipe = extract_recipe(settings.as_dict()) | {"trainer": checkpoint.settings.get("trainer", {})}
                calibrated = replace(
                    checkpoint, metadata=module.model.metadata, settings=recipe, split=module.model.split
                )
                calibrated.save_weights(directory / CALIBRATED)
        return trainer.strategy.broadcast(scores)  # type: ignore[return-value]


def _evaluate_export(path: Path, purpose: RunPurpose, settings: Settings, out: Path | None, conf: Confidence) -> Scores:
    _require_export_settings(path, settings)
    split = get_evaluation_split(purpose)
    names = report.list_evaluation_files(split)
    source = read_data_source(settings.data, settings.seed_everything, allows_unknown_renames=True)
    files.check_output_directory(out, names, source.input_directories)
    runtime = open_runtime(path)
    metadata = runtime.metadata
    thresholds = _resolve_thresholds(metadata, conf, metadata.second_look)
    data = resolve_data(source, purpose, metadata, [ProvenanceRecord(metadata.seen, {})])
    runtime.metadata = replace(metadata, tile_size=data.tile_size)

    with files.lock_output_directory(out, purpose, names, source.input_directories) as directory:
        run_context.log_notes([runtime.device_line, *data.notes])
        images = data.get_images(split)
        detections, fps = detect_images(runtime, images, max_detections=settings.model.max_detections)
        if split == "test" and not thresholds:
            thresholds = metadata.class_thresholds
        recall = metadata.class_thresholds[0].recall
        evaluation = metrics.evaluate_detections(
            images,
            detections,
            metadata.class_names,
            thresholds or None,
            recall,
            metadata.confidence,
            metadata.has_masks,
        )
        precision = metadata.export["numbers"]
        context = _build_report_context(split, settings, data, fps, runtime.description, precision, runtime.batch_size)
        return report.write_scores(directory, evaluation, data.prepared.source, context)


def _resolve_thresholds(metadata: ModelMetadata, conf: Confidence, uses_tta: bool) -> tuple[ClassThreshold, ...]:
    """Return the model's thresholds with the overrides in `conf`, or an empty tuple if there is no override."""
    overrides = metadata.parse_threshold_overrides(conf)
    if not overrides:
        return ()
    if min(overrides.values()) < metrics.MIN_EVALUATION_SCORE:
        raise UserError(
            f"conf must be {metrics.MIN_EVALUATION_SCORE} or more, the lowest score that is evaluated, "
            f"got {min(overrides.values())}."
        )
    return tuple(
        ClassThreshold(float(overrides[name])) if name in overrides else class_threshold
        for name, class_threshold in zip(metadata.class_names, metadata.get_class_thresholds(uses_tta), strict=True)
    )


def _require_export_settings(path: Path, settings: Settings) -> None:
    if settings.data.path is None:
        raise UserError(f"{path} is an export, which stores no dataset path. Give the dataset as DATA or --data.path.")
    defaults = flatten_settings(resolve_settings([]).as_dict())
    for key, value in flatten_settings(settings.as_dict()).items():
        if key not in _EXPORT_SETTINGS and value != defaults.get(key):
            raise UserError(f"--{key} is for a checkpoint, and {path} is an export. Leave it out.")


def _build_report_context(
    split: str, settings: Settings, data: ResolvedData, fps: float, device: str, precision: str, batch_size: int
) -> report.EvaluationContext:
    return report.EvaluationContext(
        split=split,
        fps=fps,
        device=device,
        numeric_precision=precision,
        image_size=data.image_size,
        batch_size=batch_size,
        leaked_images=data.prepared.leaked_images,
        synthetic=data.is_synthetic,
        tile_size=data.tile_size,
        left_out_images=data.prepared.excluded_count,
        keep_leaks=settings.data.keep_leaks,
        max_detections=settings.model.max_detections,
    )
