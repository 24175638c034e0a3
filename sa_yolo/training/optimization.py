"""The built-in optimizer and its learning rate schedule."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sa_yolo.config.settings import Optimization
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.yolo import Yolo
from sa_yolo.training.muon import Muon

_DEFAULT_LEARNING_RATES = {"sgd": 0.01, "muon": 0.005}
_SECOND_BETA = 0.999
_MIN_EPOCHS_PER_WARMUP_EPOCH = 5


def resolve_optimization(settings: Optimization, network: DetectionModel, is_new: bool) -> Optimization:
    """Return `settings` with the default optimizer and learning rate for `network`, where they are None."""
    optimizer = settings.optimizer or ("muon" if is_new and isinstance(network, Yolo) else "adamw")
    learning_rate = settings.learning_rate
    if learning_rate is None:
        learning_rate = _DEFAULT_LEARNING_RATES.get(optimizer, network.adamw_learning_rate)
    return replace(settings, optimizer=optimizer, learning_rate=learning_rate)


def build_optimizer(
    settings: Optimization, network: nn.Module, fused: bool, pretrained: nn.Module | None = None
) -> torch.optim.Optimizer:
    """Build the optimizer, with learning rates of 0. The submodule `pretrained` gets separate parameter groups."""
    pretrained_parameters = set(pretrained.parameters()) if pretrained else set()
    trained = [(name, parameter) for name, parameter in network.named_parameters() if parameter.requires_grad]
    groups = []
    for is_pretrained in (False, True):
        for kind in ("weights", "scales", "biases"):
            members = [
                parameter
                for name, parameter in trained
                if _classify_parameter(name, parameter) == kind
                and (parameter in pretrained_parameters) == is_pretrained
            ]
            decay = settings.weight_decay if kind == "weights" else 0.0
            if members or not is_pretrained:  # older runs have the first three groups, even if one is empty
                groups.append({"params": members, "name": kind, "weight_decay": decay, "pretrained": is_pretrained})
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, 0.0, settings.momentum, nesterov=settings.momentum > 0, fused=fused)
    optimizer_class = Muon if settings.optimizer == "muon" else torch.optim.AdamW
    return optimizer_class(groups, 0.0, (settings.momentum, _SECOND_BETA), fused=fused)


def is_builtin_group(group: dict[str, Any]) -> bool:
    """Return whether `build_optimizer` created this parameter group."""
    return group.get("name") in ("weights", "scales", "biases") and "fused" in group


def set_peak_learning_rates(settings: Optimization, optimizer: torch.optim.Optimizer) -> None:
    """Set the learning rates that the schedule would have without warmup and decay."""
    set_learning_rates(replace(settings, warmup_epochs=0), optimizer, progress=0, epoch_count=1)


def set_learning_rates(
    settings: Optimization, optimizer: torch.optim.Optimizer, progress: float, epoch_count: float
) -> None:
    """Apply the schedule at `progress`, the completed fraction of the run. It has no state to restore on resuming."""
    assert settings.learning_rate is not None
    learning_rate = settings.learning_rate * (1 - progress * (1 - settings.final_rate))
    warmup_epochs = min(settings.warmup_epochs, epoch_count / _MIN_EPOCHS_PER_WARMUP_EPOCH)
    warmup_progress = min(1.0, progress * epoch_count / warmup_epochs) if warmup_epochs else 1.0
    for group in optimizer.param_groups:
        initial_learning_rate = settings.warmup_bias_rate if group["name"] == "biases" else 0.0
        group["lr"] = _interpolate(initial_learning_rate, learning_rate, warmup_progress)
        if group.get("pretrained"):
            group["lr"] *= settings.backbone_rate
        if group.get("momentum"):
            group["momentum"] = _interpolate(settings.warmup_momentum, settings.momentum, warmup_progress)


def clip_gradients(network: nn.Module, limit: float | None, algorithm: str | None = None) -> None:
    """Clip by norm or, if `algorithm` is "value", by value. Lightning's own clipping refuses fused optimizers."""
    if limit:
        clip = nn.utils.clip_grad_value_ if algorithm == "value" else nn.utils.clip_grad_norm_
        clip(network.parameters(), limit, foreach=True)


def align_state_strides(optimizer: torch.optim.Optimizer) -> None:
    """Give each state tensor its parameter's strides, as a fused step requires. Loaded ones have the saved strides."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _classify_parameter(name: str, parameter: Tensor) -> str:
    if name.endswith("bias"):
        return "biases"
    return "weights" if parameter.dim() > 1 else "scales"


def _interpolate(start: float, end: float, fraction: float) -> float:
    return start + fraction * (end - start)
