"""`sa-yolo split`."""

import argparse
import re
from collections import Counter
from pathlib import Path

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.data.concatenation import parse_renames
from sa_yolo.data.curation import audit
from sa_yolo.data.curation.split_command import DatasetSplitResult, split
from sa_yolo.data.curation.tags import FROM_DIRECTORIES
from sa_yolo.data.detection_dataset import SPLITS
from sa_yolo.io.tables import format_text_table

_MAX_LISTED_SCENARIOS = 20


def run_command(command: str, arguments: list[str]) -> None:
    options = _build_parser(command).parse_intermixed_args(arguments)
    result = split(
        options.paths + options.more_paths,
        out=options.out,
        ratios=options.ratios,
        seed=options.seed,
        scenarios=options.scenarios,
        groups=options.groups,
        sequences=options.sequences,
        format=options.data_format,
        rename=parse_renames(options.rename),
    )
    print(audit.format_count_table(result.labelled))
    if 1 < len(set(result.scenarios.values())) <= _MAX_LISTED_SCENARIOS:
        print(f"\n{_format_scenario_table(result)}")
    print("", *result.messages, sep="\n")
    if result.labelled.problems:
        print(f"The dataset has {len(result.labelled.problems)} problem(s); `sa-yolo check` lists them.")
    renames = " (with the same --data.rename)" if options.rename else ""
    print(f"Next: sa-yolo fit --data.path {result.folder}{renames}")


def parse_ratios(text: str) -> list[float]:
    return [float(part) for part in re.split("[:,/]", text)]


def _build_parser(command: str) -> CommandParser:
    parser = CommandParser(
        command, epilog="A SOURCE is `folders` (each image's subdirectory), FILE.csv, or FILE.csv:COLUMN."
    )
    parser.add_dataset_options()
    add = parser.add_argument
    add("--out", type=Path, help="the output directory; by default a new one under runs/")
    add("--ratios", type=parse_ratios, default="8:1:1", help="train:val:test, or train:val (default 8:1:1)")
    add("--seed", type=int, default=0, help="the random seed")
    add("--scenarios", default=FROM_DIRECTORIES, metavar="SOURCE", help="tags to stratify by (default folders)")
    add("--groups", metavar="SOURCE", help="tags, such as site or flight, whose images must stay in one split")
    add(
        "--sequences",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep bursts, video sequences and images from one location in one split (the default)",
    )
    return parser


def _format_scenario_table(result: DatasetSplitResult) -> str:
    counts = [Counter(result.scenarios[image.path] for image in result.labelled.splits[split]) for split in SPLITS]
    tags = sorted(set(result.scenarios.values()))
    rows = [(f"  {tag or '(none)'}", *(count[tag] for count in counts)) for tag in tags]
    return format_text_table([("images by scenario", *SPLITS), *rows])
