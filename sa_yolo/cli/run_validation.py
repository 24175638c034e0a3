"""Validate the options of `fit`, `validate`, `calibrate`, `test` and `study` without importing Lightning.

These checks reject only what the full parser or the run would reject later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from sa_yolo.cli.run_options import RunOptions
from sa_yolo.cli.startup import require_datasets, require_model, require_path
from sa_yolo.config.settings import Settings, flatten_settings
from sa_yolo.config.shipped import find_config
from sa_yolo.config.yaml_file import read_yaml_mapping
from sa_yolo.core.errors import UserError, format_suggestion

# The parameters of Lightning's Trainer. tests/cli/test_startup.py compares them with the installed version's.
TRAINER_ARGUMENTS = (
    "accelerator",
    "accumulate_grad_batches",
    "barebones",
    "benchmark",
    "callbacks",
    "check_val_every_n_epoch",
    "default_root_dir",
    "detect_anomaly",
    "deterministic",
    "devices",
    "enable_autolog_hparams",
    "enable_checkpointing",
    "enable_model_summary",
    "enable_progress_bar",
    "fast_dev_run",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "inference_mode",
    "limit_predict_batches",
    "limit_test_batches",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "logger",
    "max_epochs",
    "max_steps",
    "max_time",
    "min_epochs",
    "min_steps",
    "model_registry",
    "num_nodes",
    "num_sanity_val_steps",
    "overfit_batches",
    "plugins",
    "precision",
    "profiler",
    "reload_dataloaders_every_n_epochs",
    "strategy",
    "sync_batchnorm",
    "use_distributed_sampler",
    "val_check_interval",
)
_PARSER_FLAGS = ("--config", "--print_config", "--help")
# These are consumed before the full parser runs, and cannot be abbreviated.
_SHORT_FLAGS = ("--epochs", "--threads", "--ckpt_path", "--tile-size", "--no-tile")
_NULL_VALUES = ("", "~", "null", "Null", "NULL")


def validate_run_options(command: str, options: RunOptions, data_paths: Sequence[str]) -> None:
    """Raise a UserError for an unknown flag, an unreadable config or a missing input path."""
    validate_flags(command, options.flags)
    validate_configs(options.configs)
    if not is_run(options):
        return
    if options.checkpoint:
        require_model(options.checkpoint)
    require_datasets(data_paths)
    if command == "fit" and not options.checkpoint:  # a resumed run or an evaluation may never read these
        values = dict(_pair_flags(options.flags))
        for flag in ("--data.negatives", "--data.unlabelled"):
            if values.get(flag, "") not in _NULL_VALUES:
                require_path(values[flag], "Give a directory of images.", flag)
        if values.get("--model.init", "") not in _NULL_VALUES:
            require_model(values["--model.init"])


def is_run(options: RunOptions) -> bool:
    """Return False if the command only prints its help or its configuration, and so reads no data."""
    flags = [flag for flag, _ in _pair_flags(options.flags) if len(flag) > len("--")]
    return not any(name.startswith(flag) or flag.endswith(".help") for flag in flags for name in _PARSER_FLAGS[1:])


def validate_flags(command: str, arguments: Sequence[str]) -> None:
    """Raise a UserError, with the nearest valid name, for the first flag that the full parser lacks."""
    known_flags = list_known_flags()
    for flag, _ in _pair_flags(arguments):
        flag = flag.partition(":")[0].removesuffix("+")  # jsonargparse's modifiers: `+`, `:keep` and `:discard`
        # A flag may abbreviate a name, name a group, or address part of a value, such as a callback's argument.
        if flag.startswith("--") and not any(
            name.startswith(flag) or flag.startswith(f"{name}.") for name in known_flags
        ):
            hint = format_suggestion(flag, [*known_flags, *_SHORT_FLAGS])
            raise UserError(f"There is no option {flag}.{hint} `sa-yolo {command} --help` lists the options.")


def validate_configs(configs: Sequence[str]) -> None:
    """Raise a UserError for a config that does not exist, is not valid YAML, or has an unknown key."""
    known_keys = [flag.removeprefix("--") for flag in list_known_flags()]
    for path in (find_config(config) for config in configs if not config.startswith("{")):
        for key, value in flatten_settings(read_yaml_mapping(path)).items():
            prefix = f"{key.partition(':')[0].removesuffix('+')}."
            # A key may name a group, or address part of a value. Empty ones are left to the full parser.
            is_known = any(f"{name}.".startswith(prefix) or prefix.startswith(f"{name}.") for name in known_keys)
            if not is_known and value not in ({}, None):
                raise UserError(f"{path} has the unknown key {key}.{format_suggestion(key, known_keys)}")


def list_known_flags() -> list[str]:
    """Return a flag for each setting and each argument of the Trainer, and the full parser's own flags."""
    keys = [key for key in _iterate_keys(Settings) if key != "trainer"]
    keys += [f"trainer.{name}" for name in TRAINER_ARGUMENTS]
    return [*(f"--{key}" for key in keys), *_PARSER_FLAGS]


def _iterate_keys(settings_class: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(settings_class):
        if is_dataclass(field.type):
            yield from _iterate_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}"


def _pair_flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag with its value, from either `--flag=value` or `--flag value`."""
    for index, argument in enumerate(arguments):
        flag, separator, value = argument.partition("=")
        if flag.startswith("--") and " " not in flag:  # argparse takes an argument with a space for a value
            yield flag, value if separator else "".join(arguments[index + 1 : index + 2])
