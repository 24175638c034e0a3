"""Merge configs, a checkpoint's recipe and the caller's arguments into one `Settings`, with LightningCLI's parser.

In increasing precedence: the defaults, the checkpoint's recipe, each config, and then the flags or arguments.
"""

import copy
import inspect
import json
import os
import pkgutil
import random
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from sa_yolo.config.recipe import load_stored_recipe
from sa_yolo.config.settings import (
    TRAINER_DEFAULTS,
    DataSettings,
    ModelSettings,
    Paths,
    Settings,
    WandbSettings,
    ensure_list,
    flatten_settings,
)
from sa_yolo.config.shipped import find_config
from sa_yolo.config.yaml_file import read_yaml_mapping
from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.models.checkpoint import Checkpoint

ConfigLayer = (
    str | os.PathLike[str] | Mapping[str, Any]
)  # a shipped config's name, a YAML file, or what such a file holds
Config = ConfigLayer | Sequence[ConfigLayer] | Settings
DEFAULT_RECIPE = "best"


def resolve_settings(layers: Sequence[ConfigLayer], flags: Sequence[str] = (), command: str = "fit") -> Settings:
    """Merge the defaults, `layers` and the command-line `flags` into one `Settings`. No data is read."""
    arguments = [*(f"--config={_format_config_argument(layer)}" for layer in layers), *flags]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        warnings.filterwarnings("ignore", module="lightning.pytorch.cli", category=DeprecationWarning)
        return _Parser(command, arguments).settings


def resolve_fit_settings(
    layers: Sequence[ConfigLayer], flags: Sequence[str] = (), overrides: Mapping[str, Any] = {}
) -> Settings:
    """Resolve the settings of `fit`, on top of `DEFAULT_RECIPE` if they select neither a recipe nor a network.

    Args:
        layers: The checkpoint's recipe, if any, and the configs.
        flags: The command line's other flags.
        overrides: The other arguments of a Python call, as a config.
    """
    all_layers = [*layers, overrides]
    if not any(map(is_recipe, layers)):
        setting_flags = [flag for flag in flags if not flag.startswith("--print_config")]
        requested = resolve_settings(all_layers, setting_flags)
        if not requested.model.selects_network:
            tta_override = {"model.second_look": False} if requested.data.padding == "square" else {}
            all_layers = [DEFAULT_RECIPE, tta_override, *all_layers]
        elif len(setting_flags) == len(flags):  # a second parse would only repeat the first
            return requested
    return resolve_settings(all_layers, flags)


def is_recipe(layer: ConfigLayer) -> bool:
    """Return False only for a config that sets nothing but W&B options."""
    if not isinstance(layer, Mapping):
        if os.fspath(layer).startswith("{"):
            return True
        layer = read_yaml_mapping(find_config(os.fspath(layer)))
    keys = flatten_settings(dict(layer))
    return not keys or any(not key.startswith("wandb") for key in keys)


def build_checkpoint_layers(
    checkpoint: Checkpoint | None, resumes: bool, path: Paths | None = None
) -> list[ConfigLayer]:
    """Return the checkpoint's recipe as the lowest layer. `path` is the dataset that the caller requested."""
    if checkpoint is None:
        return []
    recipe = load_stored_recipe(checkpoint.settings)
    if not resumes:  # training limits and tolerated data leakage must not affect an evaluation
        recipe["trainer"] = {}
        recipe["data"] |= {"keep_leaks": False, "keep_overlaps": False}
    if path and DataSettings(path=path).path != recipe["data"].get("path"):  # type: ignore[arg-type]
        recipe["data"] |= {
            "format": None,
            "negatives": None,
            "via_negatives": False,
        }  # those applied to the stored dataset
    return [recipe]


def resolve_arguments(
    config: Config, arguments: dict[str, Any], checkpoint: Checkpoint | None = None, is_fit: bool = False
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings of a Python call, and the Trainer's arguments. Arguments that are None are ignored.

    `arguments` are fields of `Settings`, `ModelSettings` and `DataSettings`, in one flat mapping.
    """
    provided = {name: value for name, value in arguments.items() if value is not None}
    # Objects, such as a logger, are passed directly to the Trainer, because no config can represent them.
    trainer = provided.pop("trainer", {})
    objects = {name: value for name, value in trainer.items() if not _is_plain(value)}
    argument_layer = _group_by_section(provided) | {
        "trainer": {name: trainer[name] for name in trainer if name not in objects}
    }

    if isinstance(config, Settings) and not provided and not trainer:
        settings = config  # the command line has resolved it already
    else:
        layers = [config] if isinstance(config, str | os.PathLike | Mapping | Settings) else list(config)
        plain = [layer.as_dict() if isinstance(layer, Settings) else layer for layer in layers]
        plain = [*build_checkpoint_layers(checkpoint, is_fit, provided.get("path")), *plain]
        settings = (
            resolve_fit_settings(plain, overrides=argument_layer)
            if is_fit
            else resolve_settings([*plain, argument_layer])
        )
    return settings, _instantiate_trainer_arguments(settings.trainer) | objects


def _group_by_section(provided: dict[str, Any]) -> dict[str, Any]:
    sections = {field.name: "model" for field in fields(ModelSettings)}
    sections |= {field.name: "data" for field in fields(DataSettings)}
    layer: dict[str, Any] = {"model": {}, "data": {}}
    for name, value in provided.items():
        if name in ("seed_everything", "wandb"):
            layer[name] = value
        elif name in sections:
            layer[sections[name]][name] = value
        else:
            raise UserError(f"There is no setting {name!r}.{format_suggestion(name, [*sections, 'epochs', 'seed'])}")
    return layer


def _instantiate_trainer_arguments(trainer: dict[str, Any]) -> dict[str, Any]:
    """Instantiate the callbacks, loggers and plugins that `trainer` names by `class_path`."""
    if "class_path" not in json.dumps(trainer):
        return dict(trainer)
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    try:
        parsed = parser.parse_object({"trainer": copy.deepcopy(trainer)})  # parsing modifies nested values in place
        return {**parser.instantiate_classes(parsed).trainer}
    except (ArgumentError, ValueError, TypeError, ImportError, MisconfigurationException) as error:
        # jsonargparse lists an error for each member of a union type. The first is that of the list of objects.
        first_error = re.search(r"^Errors:\n\s*- (.+)", str(error), re.MULTILINE)
        reason = first_error[1] if first_error else " ".join(str(error).split())
        raise UserError(
            f"The trainer's settings cannot be used: {reason.rstrip('.')}. "
            "Correct the init_args in trainer.callbacks, trainer.logger or trainer.plugins."
        ) from None


def _describe_union_error(message: str) -> str | None:
    """Condense jsonargparse's report of a value that matches no member of a union type. None for other errors."""
    pattern = (
        r'Parser key "(.+)":\n.*\n\s*Subtypes: .*\n\s*Errors:\n((?:\s*- Expected a .+\n)+).*\n\s*Given value: (.*)'
    )
    if not (match := re.match(pattern, message)):
        return None
    key, errors, value = match.groups()
    types = re.findall(r"Expected a (?:<class '|typing\.Literal\[)?(.+?)(?:'>|\])?$", errors, re.MULTILINE)
    return f"--{key} expects {' or '.join(types).replace('NoneType', 'null')}, got {value!r}."


def _format_config_argument(layer: ConfigLayer) -> str:
    if isinstance(layer, Mapping):
        return json.dumps(layer, default=_convert_to_plain)
    name = os.fspath(layer)
    if name.startswith("{"):
        return name
    path = find_config(name)
    read_yaml_mapping(path)  # jsonargparse's error for invalid YAML names neither the file nor the line
    return str(path)


def _convert_to_plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item"):  # a NumPy scalar
        return value.item()
    raise UserError(f"A setting is a number, a string, a path, or a list or dictionary of those, got {value!r}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | Path | Mapping | None)


class _Parser(LightningCLI):
    """LightningCLI, restricted to parsing: it seeds nothing and instantiates nothing."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        super().__init__(
            seed_everything_default=Settings.seed_everything,
            parser_kwargs={"prog": f"sa-yolo {command}", "usage": "%(prog)s [options]", "exit_on_error": False},
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(ModelSettings, "model")
        parser.add_class_arguments(DataSettings, "data")
        parser.add_class_arguments(WandbSettings, "wandb")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        parser.add_argument("--out", type=str | None, help="The output directory; by default a new one under runs/.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            known = [f"--{key}" for key in parser.get_defaults(skip_validation=True).keys()]  # noqa: SIM118 (no dict)
            cause = _describe_unknown_flag(args, known) or _describe_union_error(str(error)) or str(error)
            raise UserError(f"{cause}\n`sa-yolo {self.command} --help` lists the options.") from None

    def _set_seed(self) -> None:
        if isinstance(self.config.seed_everything, bool):  # other DDP ranks read the seed of rank 0 here
            self.config.seed_everything = int(os.environ.get("PL_GLOBAL_SEED", random.SystemRandom().randrange(2**31)))

    def instantiate_classes(self) -> None:
        for callback in ensure_list(self.config.trainer.callbacks):
            _remove_default_objects(callback)
        try:
            plain = yaml.safe_load(self.parser.dump(self.config))
        except yaml.YAMLError as error:
            raise UserError(
                f"A setting cannot be stored in config.yaml: {error}. "
                "Give that callback as an object, in sa_yolo.fit(callbacks=[...])."
            ) from None
        # The dump omits None values, and a Trainer's argument that the user set to null must stay so.
        plain["trainer"] = dict.fromkeys(TRAINER_DEFAULTS) | {"max_epochs": None} | plain["trainer"]
        self.settings = Settings(**plain)


def _remove_default_objects(callback: Namespace) -> None:
    """Remove the `init_args` that hold a default which YAML cannot represent, such as the `interval` of `Timer`."""
    arguments = callback.get("init_args") or Namespace()
    for name, parameter in inspect.signature(pkgutil.resolve_name(callback.class_path)).parameters.items():
        default = parameter.default
        if (
            type(default) not in (bool, int, float, str, type(None))
            and name in arguments
            and arguments[name] == default
        ):
            del arguments[name]


def _describe_unknown_flag(arguments: list[str], known: list[str]) -> str | None:
    known = [*known, "--print_config"]
    for argument in arguments:
        flag = argument.partition("=")[0].removesuffix("+")
        is_known = any(name.startswith(flag) or flag.startswith(f"{name}.") for name in known)
        if flag.startswith("--") and not is_known:
            return (
                f"There is no option {flag}.{format_suggestion(flag, [*known, '--epochs', '--threads', '--ckpt_path'])}"
            )
    return None
