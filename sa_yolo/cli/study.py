"""`sa-yolo study`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from sa_yolo.cli.arguments import CommandParser, parse_positive_int
from sa_yolo.cli.run_options import RunOptions, parse_run_options
from sa_yolo.cli.run_validation import validate_configs, validate_flags
from sa_yolo.cli.startup import print_first_line, require_datasets
from sa_yolo.config.settings import flatten_settings
from sa_yolo.config.shipped import STUDY_DIRECTORY, find_config, list_shipped_configs
from sa_yolo.core.errors import UserError
from sa_yolo.data.curation.tags import FROM_DIRECTORIES
from sa_yolo.studies.definition import read_study


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(
        command, "Other options are those of `fit`, such as --epochs, and apply to all runs.", allow_abbrev=False
    )
    parser.add_argument("study", help=f"a study's file, or one of {', '.join(list_shipped_configs(STUDY_DIRECTORY))}")
    parser.add_argument("--data", "--data.path", action="append", help="the dataset")
    parser.add_argument(
        "--out", type=Path, help="the output directory, or one to resume; by default a new one in runs/"
    )
    parser.add_argument(
        "--seeds", type=parse_positive_int, metavar="COUNT", help="runs of each variant; by default the study's"
    )
    parser.add_argument("--config", "-c", action="append", default=[], help="a recipe, instead of the study's")
    parser.add_argument("--scale", choices=list("nsmlx"), help="of every YOLO that has one; n is the fastest")
    parser.add_argument(
        "--scenarios", default=FROM_DIRECTORIES, help="image tags: folders, FILE.csv or FILE.csv:COLUMN"
    )
    parser.add_argument("--jobs", type=parse_positive_int, help="concurrent runs; by default one for each GPU")
    parser.add_argument("--print", action="store_true", help="print the study's file, to copy and edit")
    options, flags = parser.parse_known_args(arguments)
    path = find_config(options.study, STUDY_DIRECTORY, "The study")
    study = read_study(path)
    if options.print:
        sys.stdout.buffer.write(path.read_bytes())
        return
    validate_flags(command, _parse_fit_options(flags).flags)
    validate_configs(options.config)
    require_datasets(options.data)
    print_first_line("Starting study: loading PyTorch and Lightning.")

    from sa_yolo.studies.running import run_study

    run_study(
        replace(study, seeds=options.seeds or study.seeds),
        options.data,
        options.out,
        configs=options.config,
        options=parse_setting_overrides(flags),
        scale=options.scale,
        scenarios=options.scenarios,
        jobs=options.jobs,
    )


def parse_setting_overrides(arguments: list[str]) -> dict[str, Any]:
    """Return the values that `fit`'s flags in `arguments` set, by dotted key."""
    from sa_yolo.api.config_parser import resolve_settings

    options = _parse_fit_options(arguments)
    values = flatten_settings(resolve_settings([], options.flags, "study").as_dict())
    names = [flag[2:].partition("=")[0].removesuffix("+") for flag in options.flags if flag.startswith("--")]
    provided: dict[str, Any] = {}
    for name in names:
        # A flag may abbreviate a key, name a group, or address part of a value, such as a callback's argument.
        related = [key for key in values if key.startswith(name) or name.startswith(f"{key}.")]
        provided |= {key: values[key] for key in ([name] if name in values else related)}
    return provided


def _parse_fit_options(arguments: list[str]) -> RunOptions:
    options = parse_run_options("study", arguments)
    if options.checkpoint:
        raise UserError("--ckpt_path resumes a single run. To resume a study, give its directory as --out.")
    if options.positionals:
        raise UserError(f"Unexpected argument {options.positionals[0]!r}. Give the dataset as --data.")
    return options
