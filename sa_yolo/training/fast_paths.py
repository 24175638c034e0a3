"""Choose the fast GPU paths of a training run, from its settings, its Trainer and the self-test."""

import logging
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning_utilities.core.overrides import is_overridden

from sa_yolo.config.settings import ModelSettings
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.system.self_test import SelfTestSuite, get_enabled_paths
from sa_yolo.training import self_test
from sa_yolo.training.distillation import Teacher
from sa_yolo.training.self_test import FUSED_BATCH_NORM, TRAINING_GRAPH
from sa_yolo.training.trainer import get_feature_dtype
from sa_yolo_kernels import resolve_backend

# A graph replaces or relies on these methods of `DetectionModule`, so a subclass that overrides one trains eagerly.
_REPLACED_METHODS = (
    "training_step",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_optimizers",
    "configure_callbacks",
)
# Where PyTorch keeps the hooks of a module or a parameter.
_HOOK_ATTRIBUTES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_post_accumulate_grad_hooks",
)
# These run between the forward pass and the optimizer, so with one of them the update stays outside the graph.
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")

_logger = logging.getLogger(__name__)


class FastPaths(NamedTuple):
    """What a run uses instead of eager PyTorch."""

    cuda_graph: bool = False
    fused_batch_norm: bool = False


def choose_fast_paths(
    trainer: Trainer, settings: ModelSettings, network: DetectionModel, teacher: Teacher | None, obstacle: str | None
) -> FastPaths:
    """Resolve `settings.cuda_graphs` and `settings.backend`. `obstacle` is what `find_graph_obstacle` returned."""
    device = trainer.strategy.root_device
    forced = FastPaths(settings.cuda_graphs is True and obstacle is None, settings.backend == "triton")
    if settings.cuda_graphs != "auto" or device.type != "cuda":
        return forced
    if obstacle is None and settings.compile:
        obstacle = "the self-test does not cover model.compile; set model.cuda_graphs=true to combine them"
    obstacle = obstacle or network.spec.find_subprocess_obstacle()
    if obstacle is None and teacher is not None and teacher.checkpoint is not None:
        obstacle = teacher.checkpoint.spec.find_subprocess_obstacle()
    if obstacle is not None:
        if trainer.is_global_zero:
            _logger.warning("The %s is off: %s.", TRAINING_GRAPH, obstacle)
        return forced

    dtype = get_feature_dtype(trainer)
    tests_batch_norm = settings.backend == "auto" and resolve_backend("auto", device, dtype) == "triton"
    paths = (TRAINING_GRAPH, FUSED_BATCH_NORM) if tests_batch_norm else (TRAINING_GRAPH,)
    arguments = {
        "spec": network.spec.as_dict(),
        "teacher": _describe_architecture(teacher) if teacher else None,
        "optimizer": settings.optimization.optimizer,
        "dtype": str(dtype).removeprefix("torch."),
        "backend": settings.backend,
        "deterministic_mode": torch.get_deterministic_debug_mode(),
        "tests_batch_norm": tests_batch_norm,
    }
    enabled = get_enabled_paths(SelfTestSuite(self_test.__name__, paths), device, network.spec.name, arguments)
    # The fused batch norm is timed only inside a graph, so `auto` uses it only there.
    return FastPaths(
        TRAINING_GRAPH in enabled, forced.fused_batch_norm or {TRAINING_GRAPH, FUSED_BATCH_NORM} <= enabled
    )


def find_graph_obstacle(trainer: Trainer, module: LightningModule, base: type, network: DetectionModel) -> str | None:
    """Return why the training step of `module`, an instance of `base`, cannot be a CUDA graph, or None if it can."""
    if not network.spec.has_fixed_shapes:
        return f"the loss of {network.spec.name} has data-dependent shapes"
    if trainer.strategy.root_device.type != "cuda":
        return f"it requires a CUDA device, got {trainer.strategy.root_device}"
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        return f"it requires a single device, got {type(trainer.strategy).__name__}"
    if trainer.precision not in ("bf16-mixed", "32-true"):
        return f"it requires trainer.precision bf16-mixed or 32, got {trainer.precision}"
    if trainer._detect_anomaly:
        return "trainer.detect_anomaly reads every gradient on the host"
    for name, part in (*network.named_modules(prefix="network"), *network.named_parameters(prefix="network")):
        if any(getattr(part, attribute, None) for attribute in _HOOK_ATTRIBUTES):
            return f"{name} has a hook, which a graph would not call"
    overridden = [name for name in _REPLACED_METHODS if is_method_replaced(name, module, base)]
    if overridden:
        return f"{type(module).__name__} overrides {overridden[0]}"
    return "a learning rate scheduler replaces the built-in schedule" if trainer.lr_scheduler_configs else None


def is_method_replaced(name: str, module: LightningModule, base: type) -> bool:
    """Return whether a subclass of `base` overrides the method, or it is set on the instance, as LightningCLI does."""
    return name in vars(module) or is_overridden(name, module, base)


def has_gradient_hook(module: LightningModule, base: type) -> bool:
    """Return whether a callback, or a subclass of `base`, may read or change gradients before the optimizer."""
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    return any(is_overridden(name, callback, Callback) for callback in callbacks for name in _GRADIENT_HOOKS) or any(
        is_method_replaced(name, module, base) for name in (*_GRADIENT_HOOKS, "configure_gradient_clipping")
    )


def _describe_architecture(teacher: Teacher) -> str | dict[str, Any]:
    if teacher.checkpoint is not None:
        return teacher.checkpoint.spec.as_dict()
    return teacher.backbone.model.pretrained_cfg["architecture"]  # type: ignore[union-attr,index,return-value]
