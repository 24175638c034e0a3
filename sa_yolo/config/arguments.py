"""The keyword arguments of `DetectionModule` and `DetectionData`: their types, and their merging with a config."""

import os
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypedDict

from sa_yolo.config.settings import MACHINE, DataSettings, ModelSettings, Settings, build_settings, list_marked_fields
from sa_yolo.config.shipped import find_config
from sa_yolo.config.yaml_file import read_yaml_mapping
from sa_yolo.core.errors import UserError, format_suggestion


def _build_arguments_type(settings_class: Any, excluded_name: str = "") -> Any:
    """Return a TypedDict with an optional key for each field, from which LightningCLI derives its flags.

    It has no defaults, because LightningCLI would pass those as arguments, and they would override a config.
    """
    types = {
        field.name: _build_arguments_type(field.type) if is_dataclass(field.type) else field.type
        for field in fields(settings_class)
        if field.name != excluded_name
    }
    arguments_type = TypedDict(f"{settings_class.__name__}Arguments", types, total=False)  # type: ignore[misc]
    arguments_type.__doc__ = settings_class.__doc__
    return arguments_type


ModelArguments = _build_arguments_type(ModelSettings)
DataArguments = _build_arguments_type(DataSettings, excluded_name="path")  # `path` is a positional parameter


def read_config_section(config: str | os.PathLike[str] | None, section: str) -> dict[str, Any]:
    """Return the `model` or `data` section of a shipped config or a YAML file, or {} if `config` is None."""
    if config is None:
        return {}
    path = find_config(os.fspath(config), option_name="config")
    content = merge_layers(read_yaml_mapping(path))
    section_names = [field.name for field in fields(Settings)]
    for name in content:
        if name not in section_names:
            raise UserError(f"{path} has the unknown key {name!r}.{format_suggestion(name, section_names)}")
    values = content.get(section) or {}
    if not isinstance(values, dict):
        raise UserError(f"{path}: {section} must be a mapping, got {values!r}.")
    return values


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings into a new one, with dotted keys expanded. Later layers take precedence."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            name, _, nested_key = str(key).partition(".")
            if nested_key:
                value = {nested_key: value}
            if isinstance(value, Mapping) and name != "rename":  # its keys are class names
                previous = merged.get(name)
                if is_dataclass(previous) and not isinstance(previous, type):
                    previous = asdict(previous)
                value = merge_layers(previous if isinstance(previous, Mapping) else {}, value)
            merged[name] = value
    return merged


def merge_settings[Group](settings_class: type[Group], *layers: Mapping[str, Any]) -> Group:
    """Build an instance of `settings_class` from its defaults and `layers`. Later layers take precedence."""
    return build_settings(settings_class, **merge_layers(*layers))


def get_hyperparameters(settings: ModelSettings | DataSettings) -> dict[str, Any]:
    """Return `settings` as plain values, without the machine-specific ones."""
    machine_names = list_marked_fields(type(settings), MACHINE)
    return {name: value for name, value in asdict(settings).items() if name not in machine_names}
