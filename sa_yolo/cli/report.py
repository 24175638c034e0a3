"""`sa-yolo report`."""

import re
from argparse import ArgumentTypeError
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.cli.startup import print_first_line, require_path
from sa_yolo.io.tables import escape_control_characters

if TYPE_CHECKING:
    from sa_yolo.inspection.worklist import Worklist


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command)
    add = parser.add_argument
    add(
        "results",
        nargs="+",
        metavar="RESULTS",
        help="output directories of `predict` or `watch`, or detections.json files",
    )
    add("--out", type=Path, help="the output directory; by default a new one under runs/")
    add("--assets", type=Path, metavar="FILE", help="the towers or bays, as a table or a GIS file")
    add(
        "--asset-columns",
        type=_parse_asset_columns,
        metavar="FIELD=COLUMN,...",
        help="the columns of --assets, such as name=ID,latitude=Y,longitude=X,criticality=Rank; by default detected",
    )
    add("--asset-crs", metavar="EPSG:N", help="the coordinate system of --assets; by default its own, or WGS 84")
    add_since_option(parser)
    add("--equipment", action="append", default=[], metavar="CLASS", help="a class that is not a defect; repeatable")
    add("--images", action="append", default=[], metavar="DIR", help="where images are that were moved; repeatable")
    add("--priority", type=Path, metavar="FILE", help="a YAML file that changes the order of the work list")
    add("--scale", type=Path, metavar="FILE", help="a YAML file with four points of known spacing per fixed view")
    options = parser.parse_intermixed_args(arguments)
    for path in options.results:
        require_path(path, "Give an output directory of `sa-yolo predict`.")
    require_path(options.assets, "Give a table or a GIS file.", "--assets")
    for path in options.since:
        require_path(path, "Give an output directory of `sa-yolo report` or `predict`.", "--since")
    print_first_line("Starting report: reading the detections.")

    from sa_yolo.reports.builder import report

    output_directory, worklist = report(
        options.results,
        options.out,
        assets=options.assets,
        asset_columns=options.asset_columns,
        asset_crs=options.asset_crs,
        since=options.since,
        equipment=options.equipment,
        images=options.images,
        priority=options.priority,
        scale=options.scale,
    )
    for warning in worklist.survey.warnings:
        print(escape_control_characters(warning))
    print_worklist(output_directory, worklist)


def add_since_option(parser: CommandParser) -> None:
    description = "an earlier survey's report or results, to carry forward; repeatable"
    parser.add_argument("--since", type=Path, action="append", default=[], metavar="EARLIER", help=description)


def _parse_asset_columns(text: str) -> dict[str, str]:
    """Parse `name=A,latitude=B`. A column's header may contain a comma."""
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    if not all(column.strip() for _, _, column in pairs):
        raise ArgumentTypeError(f"expected FIELD=COLUMN pairs, such as name=ID,latitude=Y,longitude=X, got {text!r}")
    return {field.strip(): column.strip() for field, _, column in pairs}


def print_worklist(output_directory: Path, worklist: "Worklist") -> None:
    """Print the report's path, and the counts of findings, equipment, assets and changes."""
    from sa_yolo.reports import page, tables

    rows = tables.build_finding_rows(worklist, output_directory)
    defect_count = sum(map(tables.is_open_defect, rows))
    text = f"{defect_count} finding(s)"
    if earlier_count := sum(map(tables.is_open_earlier_defect, rows)):
        text += f" and {earlier_count} open defect(s) of earlier surveys"
    print(escape_control_characters(f"{text} are listed in {output_directory / page.FILE_NAME}"))
    counts = {"Equipment": Counter(equipment.class_name for equipment in worklist.pieces if not equipment.is_rejected)}
    if worklist.assets.is_user_provided:
        summary = tables.build_asset_rows(worklist, rows)
        states = [row["state"] for row in summary if worklist.assets.is_listed(row["asset"])]
        counts["Assets"] = Counter(f"with {state}" if state.endswith("defects") else state for state in states)
    change_title = "Since first detected" if worklist.survey.is_watch else "Since the earlier survey"
    counts[change_title] = Counter(row["change"] for row in rows if row["change"] and row["priority"])
    counts["Closed"] = Counter(row["status"] for row in rows if not row["priority"])
    counts["To check"] = Counter("with conflicting decisions" for row in rows if row["conflict"])
    for title, counter in counts.items():
        if counter:
            print(
                escape_control_characters(
                    f"{title}: {', '.join(f'{count} {name}' for name, count in counter.items())}."
                )
            )
