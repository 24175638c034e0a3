"""The LightningModule that trains a detector."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, cast

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.tuner.lr_finder import _LRCallback
from torch import Tensor, nn

from sa_yolo.config.arguments import (
    ModelArguments,
    get_hyperparameters,
    merge_layers,
    merge_settings,
    read_config_section,
)
from sa_yolo.config.recipe import extract_recipe, load_stored_recipe
from sa_yolo.config.settings import ModelSettings, Settings
from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import METADATA_KEY, ClassThreshold
from sa_yolo.data.curation.preparation import RunPurpose
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.inference.ood import add_val_scores, build_ood_profile
from sa_yolo.inference.prediction import Prediction
from sa_yolo.losses import unified_iou_scale
from sa_yolo.losses.terms import LossTerms
from sa_yolo.models.architecture_check import require_unmodified_architecture
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.models.detection_model import DetectionModel, DetectionOutput
from sa_yolo.models.layers.blocks import set_fused_batch_norm
from sa_yolo.models.yolo import Yolo
from sa_yolo.system import hardware
from sa_yolo.system.process import release_freed_memory
from sa_yolo.training import deferred_parameters, fast_paths, optimization
from sa_yolo.training.batch_norm_recalibration import BatchNormRecalibration
from sa_yolo.training.core_sharing import CoreSharing
from sa_yolo.training.data_module import DetectionData, compute_epoch_count
from sa_yolo.training.data_setup import ResolvedData
from sa_yolo.training.distillation_step import DistillationStep
from sa_yolo.training.ema_callback import EmaCallback
from sa_yolo.training.evaluator import SplitEvaluator, SplitResult
from sa_yolo.training.graph_step import GraphStep, WeightUpdate
from sa_yolo.training.hyperparameters import remove_hyperparameters, set_hyperparameters
from sa_yolo.training.loss_log import LossLog, name_losses
from sa_yolo.training.model_setup import ModelBundle, ResolvedRun, load_model, resolve_run
from sa_yolo.training.step import TrainingStep
from sa_yolo.training.trainer import check_trainer

_BATCHES_BETWEEN_READS = 32  # reading a loss makes the host wait for the GPU

_logger = logging.getLogger(__name__)


class PredictionBatch(list[Prediction]):
    """The predictions for one batch, as `Trainer.predict` returns them."""

    def to(self, *_: Any, **__: Any) -> Self:
        """Lightning moves outputs to the CPU. Without this it would recurse, and reject the frozen `Prediction`."""
        return self


class DetectionModule(LightningModule):
    """Trains a detector under any Lightning Trainer or LightningCLI, on a `DetectionData`.

    The network is built in `setup`, because the dataset determines its classes. The exponential moving average (EMA) of
    the weights is what is validated and saved, and what the module holds after training. Overriding
    `configure_optimizers`, or LightningCLI's `--optimizer`, replaces the built-in optimizer and its schedule.

    Args:
        config: A shipped config's name, such as best, or a YAML file. The other arguments override its `model` section.
        **settings: Any field of `sa_yolo.config.ModelSettings`, such as `arch`, `pretrained` or `optimization`.

    Example:
        >>> module = DetectionModule(config="best", optimization={"learning_rate": 0.002})  # doctest: +SKIP
        >>> Trainer(max_epochs=3).fit(module, datamodule=DetectionData("images/", config="best"))  # doctest: +SKIP
    """

    network: DetectionModel

    def __init__(
        self,
        *,
        config: str | os.PathLike | None = None,
        **settings: Unpack[ModelArguments],  # type: ignore[misc]
    ) -> None:
        super().__init__()
        self._arguments = merge_layers(read_config_section(config, "model"), settings)  # these override a checkpoint's
        self._run_settings: Settings | None = None  # set by `from_resolved`
        self._set_settings(merge_settings(ModelSettings, self._arguments))
        self.split_result: SplitResult | None = None  # of the latest validation or test
        self.requested_thresholds: tuple[ClassThreshold, ...] = ()  # to evaluate at, as `test --conf` sets them
        self.epoch_metrics: dict[str, float] = {}
        self._model: ModelBundle | None = None
        self._has_started_training = False  # in the current Trainer call
        self._is_range_test = False  # whether `Tuner.lr_find` is running
        self._deferred_optimizers: list[torch.optim.Optimizer] = []
        self._graph_step: GraphStep | None = None
        self._graph_includes_update = False
        self._is_update_due = False
        self._losses = LossLog()
        self._memory_format = torch.contiguous_format
        self._evaluator: SplitEvaluator | None = None

    @classmethod
    def from_resolved(cls, run: ResolvedRun, run_settings: Settings) -> Self:
        """Build the module for `DetectionData.from_resolved(run.data)`. The caller logs the settings and metrics."""
        module = cls()
        module._run_settings = run_settings
        module._set_settings(run.settings)
        module.model = run.model
        return module

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: Any = None, **settings: Any
    ) -> Self:
        """Load the module from any sa_yolo checkpoint. No code in the file is executed.

        Args:
            checkpoint_path: Such as a run's best.ckpt, or a file that Lightning's ModelCheckpoint wrote.
            map_location: The target device; by default the CPU.
            **settings: Arguments of the constructor, which override the stored settings.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        parameter_names = inspect.signature(cls.__init__).parameters  # a subclass may have saved its own
        stored = {name: value for name, value in checkpoint.hyperparameters.items() if name in parameter_names}
        module = cls(**stored | settings)
        module._load_model(checkpoint)
        module.load_state_dict(checkpoint.extra_weights, strict=False)
        return module.to(map_location or "cpu")

    def _load_model(self, checkpoint: Checkpoint) -> None:
        self._set_settings(
            merge_settings(ModelSettings, load_stored_recipe(checkpoint.settings)["model"], self._arguments)
        )
        self.model = load_model(self.settings, checkpoint)

    def _set_settings(self, settings: ModelSettings) -> None:
        self._settings = settings
        set_hyperparameters(self, get_hyperparameters(settings))

    @property
    def settings(self) -> ModelSettings:
        """The resolved settings or, before the first Trainer call, the requested ones."""
        return self._settings

    @property
    def run_settings(self) -> Settings:
        """All settings of the current run, as config.yaml and the checkpoints record them."""
        settings = self._run_settings or Settings(self.data.source.seed, {"max_epochs": self.trainer.max_epochs})
        return replace(settings, model=self.settings, data=self.data.settings)

    @property
    def learning_rate(self) -> float | None:
        """The peak learning rate of the built-in schedule. `Tuner.lr_find` sets it to its suggestion."""
        return self.settings.optimization.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        self._arguments = merge_layers(self._arguments, {"optimization.learning_rate": learning_rate})
        optimization_settings = replace(self.settings.optimization, learning_rate=learning_rate)
        self._set_settings(replace(self.settings, optimization=optimization_settings))

    @property
    def model(self) -> ModelBundle:
        """The network with its metadata: the classes, the input size and the thresholds."""
        if self._model is None:
            raise UserError("This DetectionModule has no network yet. Train it, or use `load_from_checkpoint`.")
        return self._model

    @model.setter
    def model(self, model: ModelBundle) -> None:
        self._model = model
        self.network = model.network

    @property
    def datamodule(self) -> DetectionData:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, DetectionData):
            raise UserError("A DetectionModule requires its dataset as `datamodule=sa_yolo.DetectionData(path)`.")
        return datamodule

    @property
    def data(self) -> ResolvedData:
        return self.datamodule.resolved

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Until the network exists, yield a placeholder, so that LightningCLI can instantiate `--optimizer`."""
        if self._model is None and recurse:
            yield deferred_parameters.create_placeholder()
        else:
            yield from super().parameters(recurse)

    def forward(self, images: Tensor) -> DetectionOutput:
        """Map uint8 RGB images (batch, 3, height, width) to candidates, with `boxes` and `scores`."""
        return self.model.network(self._normalize_images(images))

    # Setup

    def configure_callbacks(self) -> list[Callback]:
        settings = self.settings.optimization
        self._ema_callback = EmaCallback(settings)
        self._recalibration = BatchNormRecalibration(settings.fresh_norm_steps)
        callbacks = [self._ema_callback, self._recalibration]
        # A compiled network would be compiled again for each thread count.
        return callbacks if self.settings.compile else [*callbacks, CoreSharing()]

    def setup(self, stage: str) -> None:
        self._has_started_training = self._is_range_test = False
        if self._run_settings is None:
            self._resolve(stage, resumes=False)
        self._configure_for_trainer(stage)

    def _resolve(self, stage: str, resumes: bool) -> None:
        """Under the user's Trainer, the module and the data module first meet in `setup`."""
        purpose = cast(RunPurpose, "test" if stage == "predict" else stage)
        run = resolve_run(self.settings, self.datamodule.source, purpose, self._model, resumes)
        self._set_settings(run.settings)
        self.model = run.model
        self.datamodule.resolved = run.data

    def _configure_for_trainer(self, stage: str) -> None:
        check_trainer(self.trainer, self.settings, self.network)
        device_type = self.trainer.strategy.root_device.type
        self._memory_format = hardware.select_memory_format(device_type, "16" in self.trainer.precision)
        self.network.to(memory_format=self._memory_format)
        self._evaluator = None  # `teardown` does not run after an exception
        if stage == "fit":
            self.require_graph_support(self.trainer)
            if "configure_optimizers" in vars(self):  # LightningCLI's, which returns an existing optimizer
                self._deferred_optimizers += deferred_parameters.find_deferred_optimizers(self.configure_optimizers())
            for optimizer in self._deferred_optimizers:
                deferred_parameters.bind_parameters(optimizer, self)

    def teardown(self, stage: str) -> None:
        self._evaluator = None  # frees its CUDA graphs and its copy of the network

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        path = str(self.trainer.ckpt_path)
        if self._has_started_training:  # the Tuner restores its snapshot into the network that the optimizer holds
            self.model = replace(self.model, metadata=read_checkpoint(path).metadata)
        elif self._run_settings is None:
            # `setup` ran before the user's Trainer read its `ckpt_path`, so the run is resolved again.
            stage = cast(str, self.trainer.state.fn)
            self._load_model(read_checkpoint(path))
            self._resolve(stage, resumes=stage == "fit")
            self._configure_for_trainer(stage)
            if stage == "fit" and hasattr(self, "_ema_callback"):
                self._ema_callback.optimization = self.settings.optimization
                self._recalibration.until_step = self.settings.optimization.fresh_norm_steps
        for state in checkpoint.get("optimizer_states", []):
            if self.trainer.state.fn == "fit" and not self._has_started_training:
                self._require_same_optimizer(state, path)
            for group in filter(optimization.is_builtin_group, state["param_groups"]):
                group["fused"] = self._can_fuse_optimizer()  # depends on this machine, not on the one that saved it

    def _require_same_optimizer(self, state: dict[str, Any], path: str) -> None:
        is_builtin = all(map(optimization.is_builtin_group, state["param_groups"]))
        if not is_builtin and not fast_paths.is_method_replaced("configure_optimizers", self, DetectionModule):
            raise UserError(
                f"{path} was trained with a custom optimizer. Resume it with the same --optimizer or "
                "configure_optimizers, or start a new run from it with --model.init."
            )
        if is_builtin and self._deferred_optimizers:
            raise UserError(
                f"{path} was trained with the built-in optimizer. Resume it without --optimizer, or start a new run "
                "from it with --model.init."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_unmodified_architecture(self.network)
        remove_hyperparameters(checkpoint)
        record = {"settings": extract_recipe(self.run_settings.as_dict()), "split": self.model.split}
        checkpoint[METADATA_KEY] = self.model.metadata.as_dict() | record

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = self.settings.optimization
        optimizer = optimization.build_optimizer(settings, self, self._can_fuse_optimizer(), self.model.pretrained_part)
        if self._has_custom_schedule():  # an override calls this, and its scheduler scales the initial rates
            optimization.set_peak_learning_rates(settings, optimizer)
        return optimizer

    def _has_custom_schedule(self) -> bool:
        """Return whether the user, the Tuner or a callback's scheduler controls the learning rates."""
        is_replaced = fast_paths.is_method_replaced("configure_optimizers", self, DetectionModule)
        return is_replaced or bool(self._trainer and self.trainer.lr_scheduler_configs)

    def _can_fuse_optimizer(self) -> bool:
        # A fused step unscales float16 gradients itself, which is too late for clipping.
        return self.trainer.strategy.root_device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"

    def _normalize_images(self, images: Tensor) -> Tensor:
        return images.to(self.dtype, memory_format=self._memory_format, copy=True).div_(255)

    # Training

    def on_train_start(self) -> None:
        require_unmodified_architecture(self.network)
        if not hasattr(self, "_ema_callback"):
            _logger.warning(
                "%s.configure_callbacks omits super().configure_callbacks(), so the EMA of the weights is off.",
                type(self).__name__,
            )
        self._has_started_training = True
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        self._is_range_test = any(isinstance(callback, _LRCallback) for callback in callbacks)
        optimization.align_state_strides(self.trainer.optimizers[0])
        self._step = self._build_step()
        self._enable_fast_paths()
        data = self.data
        self._ood_profile = build_ood_profile(data.get_images("train"), data.get_images("val"), data.cache.load_image)
        if not self.model.metadata.familiarity:  # a checkpoint may be saved before any validation
            self.model = replace(self.model, metadata=replace(self.model.metadata, familiarity=self._ood_profile))

    def _build_step(self) -> TrainingStep:
        arguments = (self.settings.gains, self._normalize_images, self.settings.compile)
        teacher = self.model.teacher
        if teacher is None:
            return TrainingStep(self.network, *arguments)
        teacher.backbone.to(self.device, cast(torch.dtype, self.dtype)).to(memory_format=self._memory_format)
        images = teacher.add_pseudo_labels(self.model.unlabelled, self.data.class_names, self.device)
        unlabelled = self.datamodule.unlabelled_dataloader(images) if images else None
        return DistillationStep(cast(Yolo, self.network), *arguments, teacher, unlabelled)

    def require_graph_support(self, trainer: Trainer) -> None:
        """Raise a UserError if `cuda_graphs` is True and training under `trainer` cannot be captured."""
        obstacle = fast_paths.find_graph_obstacle(trainer, self, DetectionModule, self.network)
        if self.settings.cuda_graphs is True and obstacle:
            raise UserError(f"model.cuda_graphs=true cannot be used: {obstacle}. Set it to auto or false.")

    def _enable_fast_paths(self) -> None:
        trainer = self.trainer
        obstacle = fast_paths.find_graph_obstacle(trainer, self, DetectionModule, self.network)
        if obstacle is None and self._ema_callback.average is None:
            obstacle = "the Tuner has removed the EMA callback"
        paths = fast_paths.choose_fast_paths(trainer, self.settings, self.network, self.model.teacher, obstacle)
        set_fused_batch_norm(self.network, paths.fused_batch_norm)
        self._graph_step = None
        self._graph_includes_update = paths.cuda_graph and not fast_paths.has_gradient_hook(self, DetectionModule)
        if paths.cuda_graph:
            clipping = (trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
            clip_gradients = partial(optimization.clip_gradients, self.network, *clipping)
            assert self._ema_callback.average is not None, "callbacks start before the module"
            update = WeightUpdate(clip_gradients, trainer.optimizers[0], self._ema_callback.average)
            self._graph_step = GraphStep(self._step, update)

    def on_train_end(self) -> None:
        set_fused_batch_norm(self.network, False)
        if self._graph_step is not None:
            self._graph_step.runner.release_graphs()
            self._graph_step = None

    def on_train_epoch_start(self) -> None:
        self._step.start_epoch(self.current_epoch)
        self.epoch_metrics = {}
        self.split_result = None
        self._losses = LossLog()

    def training_step(self, batch: DetectionBatch, batch_index: int) -> Tensor:
        trainer = self.trainer
        losses = self._compute_losses(batch, batch_index)
        terms = torch.stack(list(losses.values()))
        if not self._is_range_test:  # which is expected to diverge
            self._losses.add(list(losses), terms)
        if self.device.type == "cpu" or (batch_index + 1) % _BATCHES_BETWEEN_READS == 0:
            self._losses.read()
        # Lightning and DDP average over accumulated batches and over devices. The recipes' rates are for a sum.
        return terms.sum() * (len(batch.images) * trainer.accumulate_grad_batches * trainer.world_size)

    def _compute_losses(self, batch: DetectionBatch, batch_index: int) -> LossTerms:
        progress = self._apply_schedule(batch_index)
        if self._graph_step is None:
            extended = self._step.extend_batch(batch)
            return self._step.compute_losses(extended.images, extended.get_targets(progress), len(batch.images))
        if batch_index % self.trainer.accumulate_grad_batches == 0:
            self._graph_step.zero_gradients()
        return self._graph_step.run(batch, progress, self._is_update_due)

    def _compute_progress(self, batch_index: int) -> tuple[float, float]:
        """Return the completed fraction of the run, and the run's length in epochs."""
        batch_count = self.trainer.num_training_batches
        epoch_count = compute_epoch_count(self.trainer, math.ceil(batch_count / self.trainer.accumulate_grad_batches))
        if self._is_range_test:  # the loss depends on the progress, and must vary only with the learning rate
            return 0.0, epoch_count
        return min(1.0, (self.current_epoch + batch_index / batch_count) / epoch_count), epoch_count

    def _apply_schedule(self, batch_index: int) -> float:
        """Set this batch's learning rates, unless the schedule is custom, and return the run's completed fraction."""
        progress, epoch_count = self._compute_progress(batch_index)
        optimizer = self.trainer.optimizers[0]
        if not self._has_custom_schedule():
            optimization.set_learning_rates(self.settings.optimization, optimizer, progress, epoch_count)
        self.epoch_metrics["learning_rate"] = float(optimizer.param_groups[0]["lr"])
        if self.network.spec.box_loss in ("uiou", "uciou"):
            self.epoch_metrics["uiou_scale"] = float(unified_iou_scale(progress))
        return progress

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        if self._graph_step is None:
            loss.backward()
        elif not self._graph_includes_update:  # the graph has run the backward pass already
            self._graph_step.attach_gradients()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Lightning calls this for the last batch of each accumulation window. The closure calls `training_step`."""
        if not (self._graph_includes_update and optimizer_closure):
            return super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        self._is_update_due = True
        try:
            optimizer_closure()
        finally:
            self._is_update_due = False

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        optimization.clip_gradients(self, gradient_clip_val, gradient_clip_algorithm)

    def get_training_losses(self, synchronize: bool = False) -> dict[str, float]:
        """Return this device's mean losses in the epoch. Without `synchronize`, batches still on a GPU are omitted."""
        if synchronize:
            self._losses.read()
        return name_losses("train", self._losses.compute_means())

    def on_train_epoch_end(self) -> None:
        self._log_metrics(self.get_training_losses(synchronize=True))

    # Evaluation and prediction

    def on_validation_start(self) -> None:
        self._losses.read()
        self._start_evaluation("val")

    def validation_step(self, batch: DetectionBatch) -> None:
        self._get_evaluator().add(batch)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        evaluation = self._finish_evaluation().evaluation
        confidence = evaluation.metrics["confidence"]
        metadata = replace(self.model.metadata, confidence=confidence, fitted_thresholds=evaluation.class_thresholds)
        metadata = replace(metadata, val_map50=evaluation.metrics["map50"])
        metadata = replace(metadata, single_pass_thresholds=self._get_evaluator().single_pass_thresholds)
        if self.trainer.state.fn == "fit":
            metadata = replace(metadata, familiarity=add_val_scores(self._ood_profile, evaluation.detections))
        self.model = replace(self.model, metadata=metadata)
        self.datamodule.class_scores[:] = [row["map50_95"] or 0.0 for row in evaluation.metrics["per_class"].values()]

    def on_test_start(self) -> None:
        self._start_evaluation("test")

    def test_step(self, batch: DetectionBatch) -> None:
        self._get_evaluator().add(batch)

    def on_test_epoch_end(self) -> None:
        release_freed_memory()
        self._finish_evaluation()

    def on_predict_start(self) -> None:
        self._start_evaluation("test")

    def predict_step(self, batch: DetectionBatch) -> PredictionBatch:
        """Return each image's detections at the model's thresholds, as xyxy boxes in the original image's pixels."""
        return PredictionBatch(self._get_evaluator().predict(batch))

    def _get_evaluator(self) -> SplitEvaluator:
        if self._evaluator is None:
            arguments = (self.data, self.settings, self.device, self.trainer.precision)
            self._evaluator = SplitEvaluator(self.network, self._normalize_images, *arguments)
        return self._evaluator

    def _start_evaluation(self, split: str) -> None:
        self._get_evaluator().start(
            split, self.model.metadata, self.trainer.state.fn == "fit", self.requested_thresholds
        )

    def _finish_evaluation(self) -> SplitResult:
        self.split_result = self._get_evaluator().finish(self.trainer.world_size)
        self.epoch_metrics |= self.split_result.metrics
        self._log_metrics(self.split_result.metrics)
        return self.split_result

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        """Log for callbacks such as EarlyStopping, and for the loggers of the user's Trainer."""
        self.log_dict(metrics, logger=None if self._run_settings is None else False)
