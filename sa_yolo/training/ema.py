"""The exponential moving average (EMA) of a module's weights. It needs no Lightning."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sa_yolo.config.settings import Optimization


def compute_ema_decay(settings: Optimization, updates: int) -> float:
    """Return the EMA's decay after this many updates."""
    if not settings.ema_ramp_steps:
        return settings.ema_decay if updates else 0.0
    return settings.ema_decay * (1 - math.exp(-updates / settings.ema_ramp_steps))


class WeightAverage:
    """Tracks every floating-point entry of a module's `state_dict`, in place, because CUDA graphs hold addresses.

    Args:
        module: Its tensors must already be on their final device, in their final memory format.
        settings: The decay and its ramp.
        initial: Averages to resume from, by name. By default each starts at its current value.
        update_count: The number of updates that `initial` has had.
    """

    def __init__(
        self, module: nn.Module, settings: Optimization, initial: Mapping[str, Tensor] = {}, update_count: int = 0
    ) -> None:
        self.settings = settings
        self.update_count = update_count
        current = {name: tensor for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
        self.state = {name: torch.empty_like(value).copy_(initial.get(name, value)) for name, value in current.items()}
        self._current = list(current.values())
        self._averages = list(self.state.values())

    def get_next_weight(self) -> float:
        """Return the weight that the next update gives to the current values."""
        return 1 - compute_ema_decay(self.settings, self.update_count)

    def update(self, weight: float | Tensor) -> None:
        """Move the averages by `weight` toward the current values. The caller increments `update_count`."""
        if isinstance(weight, Tensor):  # `_foreach_lerp_` would read a scalar tensor on the host
            differences = torch._foreach_sub(self._current, self._averages)
            torch._foreach_mul_(differences, weight)
            torch._foreach_add_(self._averages, differences)
        else:
            torch._foreach_lerp_(self._averages, self._current, weight)

    def copy_to_module(self) -> None:
        """Overwrite the module's values with the averages."""
        torch._foreach_copy_(self._current, self._averages)

    def swap(self) -> None:
        """Exchange the module's values and the averages."""
        previous = torch._foreach_mul(self._current, 1)
        self.copy_to_module()
        torch._foreach_copy_(self._averages, previous)
