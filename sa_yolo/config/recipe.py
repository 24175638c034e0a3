"""A run's recipe: the settings that affect the result, which a checkpoint stores for later commands."""

import json
from collections.abc import Mapping
from typing import Any

from sa_yolo.config.settings import MACHINE, DataSettings, ModelSettings, list_marked_fields
from sa_yolo.core.errors import UserError

# The Trainer arguments that affect the result. All others are machine-specific, or can name code to import.
TRAINER_RECIPE = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "check_val_every_n_epoch",
    "val_check_interval",
    "sync_batchnorm",
    "deterministic",
)
# The values that continue a run or a study from before these settings existed, with unchanged images and augmentation.
LEGACY_DATA_DEFAULTS = {
    "data.via_negatives": True,
    "data.keep_overlaps": True,
    "data.augmentation.keep_colours": False,
}
# The values that apply to a checkpoint from before each of these settings existed.
LEGACY_DEFAULTS = LEGACY_DATA_DEFAULTS | {
    "model.pretrained": "none",
    "model.small_boxes": False,
    "model.optimization.fresh_norm_steps": 0,
    "model.optimization.freeze_general": False,
    "data.repeats": 1,
    "data.balance_sets": False,
    "data.augmentation.focus": False,
    "data.augmentation.square": True,
}


def extract_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `settings` that affects the result, without machine-specific or W&B settings."""
    recipe = {key: settings[key] for key in ("seed_everything",) if key in settings}
    recipe["trainer"] = {key: value for key, value in settings.get("trainer", {}).items() if key in TRAINER_RECIPE}
    for section, settings_class in (("model", ModelSettings), ("data", DataSettings)):
        machine_names = list_marked_fields(settings_class, MACHINE)
        recipe[section] = {key: value for key, value in settings.get(section, {}).items() if key not in machine_names}
    return recipe


def load_stored_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe in a checkpoint's `settings`. They are filtered again, because the file is untrusted."""
    text = json.dumps(extract_recipe(settings))
    if "class_path" in text:
        raise UserError("The checkpoint's settings name code to import, which sa_yolo never writes. Do not use it.")
    recipe = json.loads(text)
    for key in ("image_size", "padding", "tile", "tile_size"):  # the model metadata has these
        recipe["data"].pop(key, None)
    if settings:  # imported weights have none
        for key, value in LEGACY_DEFAULTS.items():
            *groups, name = key.split(".")
            level = recipe
            for group in groups:
                level = level.setdefault(group, {})
            level.setdefault(name, value)
    return recipe
