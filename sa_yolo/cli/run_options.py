"""Shorthand flags and the short help of `fit`, `validate`, `calibrate`, `test` and `study`."""

import argparse
import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import docstring_parser

from sa_yolo.cli.arguments import CommandParser, add_conf_option, add_tiling_options, parse_thresholds
from sa_yolo.cli.commands import COMMANDS, THREADS_HELP
from sa_yolo.config import settings
from sa_yolo.config.shipped import list_shipped_configs
from sa_yolo.core.errors import UserError
from sa_yolo.data.concatenation import parse_renames

_FLAGS_WITHOUT_VALUE = ("--tile", "--no-tile", "--print_config", "--help", "-h", "--help-all")
_CONF_COMMANDS = ("test", "validate")
_SECTIONS = {
    "model": settings.ModelSettings,
    "model.optimization": settings.Optimization,
    "data": settings.DataSettings,
}
# The settings that `--help` lists. `--help-all` lists all of them.
_FIT_HELP_KEYS = (
    "model.arch",
    "model.pretrained",
    "model.init",
    "model.teacher",
    "model.alarm_recall",
    "model.optimization.learning_rate",
    "data.image_size",
    "data.batch_size",
    "data.equipment",
    "data.negatives",
    "data.unlabelled",
)
_EVALUATION_HELP_KEYS = (
    "model.alarm_recall",
    "model.max_detections",
    "data.negatives",
    "data.format",
    "data.keep_leaks",
    "data.batch_size",
)
_HELP_COLUMN = 26
_HELP_WIDTH = 110


@dataclass(frozen=True)
class RunOptions:
    """A parsed command line, with its shorthand flags expanded."""

    positionals: list[str]  # the positional arguments, such as DATA and MODEL
    checkpoint: str | None
    configs: list[str]
    paths: list[str]
    flags: list[str]  # the remaining arguments, in LightningCLI's syntax
    conf: dict[str | None, float]  # the thresholds of `--conf` by class name, and under None that of the other classes

    def build_flags(self, paths: Sequence[str]) -> list[str]:
        """Return `flags`, with all of `paths` in the single `--data.path` that the full parser accepts."""
        return [*self.flags, f"--data.path={json.dumps(list(paths))}"] if paths else self.flags


def parse_run_options(command: str, arguments: list[str]) -> RunOptions:
    """Separate the positional arguments, checkpoint, configs and dataset paths from the other flags."""
    positionals, flags = _split_positionals(arguments)
    parser = CommandParser(command, add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-c", action="append", default=[])
    parser.add_argument("--ckpt_path")
    parser.add_argument("--data.path", dest="paths", action="append", default=[])
    parser.add_argument("--data.rename", dest="renames", action="append", default=[])
    parser.add_argument("--data.equipment", dest="equipment", action="append", default=[])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--help-all", action="store_true")
    add_tiling_options(parser)
    add_conf_option(parser)
    options, flags = parser.parse_known_args(flags)
    if options.conf and command not in _CONF_COMMANDS:
        raise UserError(
            f"--conf is for `test`, `validate` and `predict`, and `{command}` fits the thresholds. Omit it."
        )
    default_conf, class_conf = parse_thresholds(options.conf)
    conf: dict[str | None, float] = {} if default_conf is None else {None: default_conf}
    conf.update(class_conf.items())
    flags += _expand_shorthands(options)
    return RunOptions(positionals, options.ckpt_path, options.config, options.paths, flags, conf)


def _split_positionals(arguments: list[str]) -> tuple[list[str], list[str]]:
    """argparse cannot distinguish a positional from an unknown flag's value, so assume that such flags take one."""
    positionals, flags = [], []
    expects_value = False
    for argument in arguments:
        is_flag = argument.startswith("-") and not expects_value
        if is_flag or expects_value:
            flags.append(argument)
        else:
            positionals.append(argument)
        expects_value = is_flag and "=" not in argument and argument not in _FLAGS_WITHOUT_VALUE
    return positionals, flags


def _expand_shorthands(options: argparse.Namespace) -> list[str]:
    if options.tile is False and options.tile_size is not None:
        raise UserError(f"--tile-size {options.tile_size} has no meaning without tiles. Remove it or --no-tile.")
    settings: dict[str, Any] = {}
    if options.epochs is not None:
        settings["trainer.max_epochs"] = options.epochs
    if options.renames:
        settings["data.rename"] = parse_renames(options.renames)
    if options.equipment:
        settings["data.equipment"] = options.equipment
    if options.tile is not None:
        settings["data.tile"] = options.tile
    if options.tile is False or options.tile_size is not None:
        settings["data.tile_size"] = options.tile_size
    flags = [f"--{key}={json.dumps(value)}" for key, value in settings.items()]
    return [*flags, "--help"] if options.help_all else flags


def is_help_requested(arguments: list[str]) -> bool:
    return "--help" in arguments or "-h" in arguments


def format_short_help(command: str) -> str:
    """Return the help text for the common options, without importing Lightning."""
    if command == "fit":
        usage = "[DATA ...] [options]"
        rows = {
            "DATA": "Dataset directories, merged by class name. Also --data.path.",
            "--epochs N": "The number of epochs. By default the recipe's, with a small dataset repeated within each.",
            "--config NAME": f"A YAML file, or one of {', '.join(list_shipped_configs())}. It can be repeated. "
            "Without it the recipe is best, unless --model.arch, --model.pretrained, --model.init or the like selects "
            "a network. To change that recipe, give --config best --config FILE.",
            "--ckpt_path FILE": "Resumes a run from its last.ckpt.",
        }
    else:
        usage = "MODEL [DATA ...] [options]"
        rows = {
            "MODEL": "A checkpoint or, except for `calibrate`, an export. Also --ckpt_path.",
            "DATA": "The dataset; by default the one that the checkpoint was trained on. Also --data.path.",
        }
    rows["--out DIR"] = "The output directory; by default a new one under runs/."
    if command in _CONF_COMMANDS:
        rows["--conf [CLASS=]SCORE"] = "Evaluates at this threshold, for all classes or for one. It can be repeated."
    rows |= {
        f"--{key}": _get_setting_help(key) for key in (_FIT_HELP_KEYS if command == "fit" else _EVALUATION_HELP_KEYS)
    }
    rows |= {
        "--data.rename OLD=NEW": "Renames a class, merges it into another, or drops it if NEW is empty.",
        "--tile, --no-tile": _get_setting_help("data.tile"),
        "--tile-size PX": _get_setting_help("data.tile_size"),
        "--trainer.devices N": "The number of GPUs to use; 1 by default.",
        "--threads N": THREADS_HELP,
        "--print_config": "Prints the merged settings. Null ones are chosen when the run starts.",
        "--help-all": "Lists every option, with those of Lightning's Trainer.",
    }
    lines = [_format_help_row(name, text) for name, text in rows.items()]
    return "\n".join([f"usage: sa-yolo {command} {usage}", "", COMMANDS[command].description, "", *lines])


def _get_setting_help(key: str) -> str:
    section, _, name = key.rpartition(".")
    parameters = docstring_parser.parse(_SECTIONS[section].__doc__ or "").params
    text = next(parameter.description for parameter in parameters if parameter.arg_name == name)
    default = next(field.default for field in fields(_SECTIONS[section]) if field.name == name)
    if key == "data.batch_size":
        return f"{text} By default the recipe's."
    return f"{text} The default is {str(default).lower()}." if default is not None else str(text)


def _format_help_row(name: str, text: str) -> str:
    indent = " " * _HELP_COLUMN
    body = textwrap.fill(" ".join(text.split()), _HELP_WIDTH, initial_indent=indent, subsequent_indent=indent)
    if len(name) + 3 > _HELP_COLUMN:
        return f"  {name}\n{body}"
    return f"  {name:<{_HELP_COLUMN - 2}}{body.lstrip()}"
