"""The argument parser and the options that commands share."""

import argparse
from typing import Any, NoReturn, get_args

from sa_yolo.cli.commands import COMMANDS, THREADS_HELP
from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.data.detection_dataset import LabelFormat
from sa_yolo.segmentation.segmenter import DEFAULT_MODEL

Thresholds = tuple[float | None, dict[str, float]]  # for all classes, and by class name


class CommandParser(argparse.ArgumentParser):
    """Raises a UserError for a usage error. With `omit_defaults`, the result contains only the provided options."""

    def __init__(self, command: str, epilog: str | None = None, omit_defaults: bool = False, **options: Any) -> None:
        default = argparse.SUPPRESS if omit_defaults else None
        description = COMMANDS[command].description
        super().__init__(f"sa-yolo {command}", None, description, epilog, argument_default=default, **options)
        # Declared only for the help text: `main` consumes this flag before it dispatches.
        self.add_argument("--threads", metavar="N", help=THREADS_HELP, default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ")
        if unknown != message and unknown.startswith("-"):
            flag = unknown.split()[0].partition("=")[0]
            message = f"There is no option {flag}.{format_suggestion(flag, self._option_string_actions)}"
        else:
            message += "."
        raise UserError(f"{message} `{self.prog} --help` lists the options.")

    def add_format_option(self, *flags: str) -> None:
        self.add_argument(
            *flags,
            dest="data_format",
            choices=get_args(LabelFormat),
            help="the label format, if there is more than one",
        )

    def add_dataset_options(self) -> None:
        """Add the datasets' paths, their label format and the class renames."""
        add = self.add_argument
        add(
            "paths",
            nargs="*",
            metavar="DATA",
            help="a dataset's directory, zip file, data.yaml or label file; several are merged",
        )
        add("--data.path", dest="more_paths", action="append", default=[], metavar="DATA", help="the same, as in fit")
        self.add_format_option("--format", "--data.format")
        add("--rename", "--data.rename", action="append", default=[], metavar="OLD=NEW", help="OLD= drops the class")

    def add_sam_option(self) -> None:
        description = f"a SAM 2.1 model's name, or a directory of its weights; by default {DEFAULT_MODEL}"
        self.add_argument("--sam", default=DEFAULT_MODEL, metavar="MODEL", help=description)

    def add_device_option(self) -> None:
        self.add_argument("--device", default="auto", help="for a checkpoint: auto, cpu, or a GPU such as cuda:0")


def add_tiling_options(parser: argparse.ArgumentParser) -> None:
    default_help = "by default, as the model was trained"
    parser.add_argument(
        "--tile",
        action=argparse.BooleanOptionalAction,
        help=f"tiled inference: also run on overlapping tiles; {default_help}",
    )
    parser.add_argument("--tile-size", type=int, metavar="PX", help="in image pixels; by default the model's")


def add_conf_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--conf",
        action="append",
        default=[],
        metavar="[CLASS=]SCORE",
        help="the confidence threshold, for all classes or for one; repeatable; by default the model's",
    )


def parse_thresholds(values: list[str]) -> Thresholds:
    """Parse the values of `--conf`."""
    conf = None
    class_conf = {}
    for text in values:
        name, has_name, score = text.rpartition("=")
        try:
            threshold = float(score)
        except ValueError:
            raise UserError(f"--conf requires a score such as 0.3, or CLASS=SCORE, got {text!r}.") from None
        if has_name:
            class_conf[name] = threshold
        else:
            conf = threshold
    return conf, class_conf


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)
