"""`sa-yolo check`."""

import json
from pathlib import Path

from sa_yolo.cli.arguments import CommandParser, parse_positive_int
from sa_yolo.core.errors import UserError
from sa_yolo.data.concatenation import parse_renames
from sa_yolo.data.curation import audit
from sa_yolo.data.curation.check import DEFAULT_IMAGE_SIZE, CheckResult, check
from sa_yolo.data.curation.equipment_selection import select_equipment
from sa_yolo.data.detection_dataset import summarize_problems
from sa_yolo.data.formats.errors import InvalidDatasetError


def run_command(command: str, arguments: list[str]) -> None:
    options = _build_parser(command).parse_intermixed_args(arguments)
    try:
        result = check(
            options.paths + options.more_paths,
            format=options.data_format,
            rename=parse_renames(options.rename),
            image_size=options.image_size,
            quick=options.quick,
            out=options.out,
        )
    except InvalidDatasetError as error:
        if options.all:
            raise UserError("\n  ".join([error.heading, *map(str, error.errors)])) from None
        raise
    print(json.dumps(result.as_json()) if options.json else _format_report(result, options.all))


def _build_parser(command: str) -> CommandParser:
    parser = CommandParser(command)
    parser.add_dataset_options()
    add = parser.add_argument
    add("--all", action="store_true", help="list every problem, not three of each kind")
    add("--json", action="store_true", help="print every image, box and problem as JSON")
    add("--out", type=Path, help="draw box sizes, a correlogram and samples into this directory")
    add(
        "--image-size",
        "--data.image_size",
        type=parse_positive_int,
        default=DEFAULT_IMAGE_SIZE,
        help="the input size in training",
    )
    add("--quick", action="store_true", help="skip image decoding, and with it near-duplicate detection")
    return parser


def _format_report(result: CheckResult, show_all: bool) -> str:
    dataset = result.labelled
    sections = [
        "\n".join(f"{part.display_path}: {part.format} labels" for part in dataset.parts or (dataset,)),
        audit.format_count_table(dataset),
        audit.format_size_table(result.box_sizes, result.image_size),
        _format_problems(result, show_all),
    ]
    sections += [f"Warning: {warning}" for warning in result.warnings]
    sections += audit.list_joining_notes(dataset)
    sections += select_equipment(dataset.images, dataset.class_names).messages
    if not dataset.splits["val"]:
        sections.append("There is no val split. `fit` or `sa-yolo split` creates one.")
    if result.out:
        sections.append(f"Plots are in {result.out}")
    return "\n\n".join(sections)


def _format_problems(result: CheckResult, show_all: bool) -> str:
    problems = [problem for problem in result.problems if problem.message not in result.warnings]
    if not problems:
        return "No problems."
    lines = list(map(str, problems)) if show_all else summarize_problems(problems)
    return "\n  ".join([f"{len(problems)} problem(s):", *lines])
