"""Expose the settings as Lightning's `hparams`, for loggers, and keep them out of checkpoints."""

import copy
from dataclasses import fields
from typing import Any

from lightning import LightningDataModule, LightningModule

from sa_yolo.config.settings import DataSettings, ModelSettings


def set_hyperparameters(owner: LightningModule | LightningDataModule, values: dict[str, Any]) -> None:
    """Update `owner.hparams`. Under LightningCLI, `save_hyperparameters` would store the unresolved flags instead."""
    owner.hparams.update(values)
    owner._hparams_initial = copy.deepcopy(owner.hparams)  # type: ignore[union-attr]
    owner._log_hyperparams = True


def remove_hyperparameters(checkpoint: dict[str, Any]) -> None:
    """Remove the settings from Lightning's entries in `checkpoint`. Those that a subclass added remain.

    LightningCLI would let them override the flags. The checkpoint's own record has the recipe.
    """
    for owner_class, settings_class in ((LightningModule, ModelSettings), (LightningDataModule, DataSettings)):
        names = {"config", *(field.name for field in fields(settings_class))}
        stored = checkpoint.pop(owner_class.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if remaining := {name: value for name, value in stored.items() if name not in names}:
            checkpoint[owner_class.CHECKPOINT_HYPER_PARAMS_KEY] = remaining
