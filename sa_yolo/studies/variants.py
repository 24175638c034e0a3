"""Merge a study file and the user's options into each variant's settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sa_yolo.api.config_parser import ConfigLayer, is_recipe, resolve_settings
from sa_yolo.config.recipe import extract_recipe
from sa_yolo.config.settings import Settings, flatten_settings
from sa_yolo.core.errors import UserError
from sa_yolo.studies.definition import Study

_SCALED_ARCH = re.compile(r"((?:sa-)?yolo(?:11|v5|v8))([nsmlx])(.*)")
_ALWAYS_DESCRIBED = ("trainer.max_epochs", "data.image_size", "data.batch_size")
# The recipe description or the table's notes already cover these.
_DESCRIBED_ELSEWHERE = ("data.path", "data.format", "data.tile", "data.tile_size", "model.arch")


def resolve_variant_settings(
    study: Study,
    configs: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    scale: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> tuple[str, dict[str, Settings]]:
    """Return a description of the recipe, and each variant's settings.

    In increasing precedence, the layers are: `defaults`, the study's recipe unless a config is one, the study's
    settings, `configs`, `options`, and the variant's own.

    Args:
        study: The study.
        configs: Config names or paths.
        options: The user's settings, by dotted key.
        scale: n, s, m, l or x, for every YOLO that has scales.
        defaults: The defaults of a study that an earlier release started, by dotted key.
    """
    options = dict(options or {})
    recipes = [name for name in configs if is_recipe(name)]
    layers: list[ConfigLayer] = [
        {"model.masks": False},  # a study compares boxes, and not every family has a mask head
        defaults or {},
        *([] if recipes else [study.recipe]),
        study.settings,
        *configs,
        options,
    ]
    shared = resolve_settings(layers)
    if shared.trainer["devices"] not in (1, "1"):
        raise UserError("A study gives each run one device, and uses all GPUs. Choose some with CUDA_VISIBLE_DEVICES.")
    scale = scale or _infer_scale(study, options)

    settings = {}
    for variant, overrides in study.variants.items():
        variant_config = resolve_settings([*layers, overrides])
        model = variant_config.model
        if scale and model.arch:
            model = replace(model, arch=_SCALED_ARCH.sub(rf"\1{scale}\3", model.arch))
        model.build_spec()  # rejects an invalid name before any variant trains
        # `seed_everything: true` would otherwise draw a new seed for each variant.
        settings[variant] = replace(variant_config, seed_everything=shared.seed_everything, model=model)
    return _describe_recipe(recipes or [study.recipe], shared, set(options)), settings


def _infer_scale(study: Study, options: dict[str, Any]) -> str | None:
    """Reject an option that every variant overrides, except `model.arch`, whose scale is returned."""
    scale = None
    for key in set(options).intersection(*study.variants.values()):
        match = _SCALED_ARCH.fullmatch(str(options[key])) if key == "model.arch" else None
        if match is None:
            raise UserError(
                f"--{key} is what the study {study.name} varies. To change it, copy the study with --print."
            )
        scale = match[2]
    return scale


def _describe_recipe(recipes: list[str], shared: Settings, provided_keys: set[str]) -> str:
    data = shared.data
    epochs = shared.trainer.get("max_epochs") or shared.model.optimization.usual_epochs
    size = f"{data.image_size} px" if data.image_size else "image size from the data"
    values = flatten_settings(extract_recipe(shared.as_dict()))
    other_keys = sorted(provided_keys.intersection(values).difference(_ALWAYS_DESCRIBED, _DESCRIBED_ELSEWHERE))
    overrides = [f"{key} {values[key]}" for key in other_keys]
    if data.tile_size or data.tile:
        tile_size = data.tile_size or data.image_size
        overrides.append(f"tiles of {tile_size} px" if tile_size else "tiles")

    name = " + ".join(Path(recipe).stem for recipe in recipes)
    if overrides or provided_keys.intersection(_ALWAYS_DESCRIBED):
        name += ", changed"
    return f"{name} ({', '.join([f'{epochs} epochs', size, f'batch {data.batch_size}', *overrides])})"
