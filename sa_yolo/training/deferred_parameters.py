"""Support an optimizer that is built before the network, as LightningCLI builds the one of `--optimizer`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def create_placeholder() -> nn.Parameter:
    """Return an empty parameter, because an optimizer rejects an empty parameter list."""
    return nn.Parameter(torch.empty(0))


def find_deferred_optimizers(configuration: Any) -> Iterator[Optimizer]:
    """Yield each optimizer that has only a placeholder, from a return value of `configure_optimizers`."""
    if isinstance(configuration, Optimizer):
        if not any(parameter.numel() for group in configuration.param_groups for parameter in group["params"]):
            yield configuration
    elif isinstance(configuration, Mapping):
        yield from find_deferred_optimizers(configuration.get("optimizer"))
    elif isinstance(configuration, list | tuple):
        for item in configuration:
            yield from find_deferred_optimizers(item)


def bind_parameters(optimizer: Optimizer, module: nn.Module) -> None:
    """Make `optimizer` update the parameters of `module`. Its hyperparameters and its scheduler are unaffected."""
    group = optimizer.param_groups[0]
    parameters = list(module.parameters())
    if list(map(id, group["params"])) != list(map(id, parameters)):
        group["params"] = parameters
        optimizer.state.clear()
