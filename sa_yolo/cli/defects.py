"""`sa-yolo defects`."""

import argparse
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.cli.report import print_worklist
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.storage.review_records import SEVERITIES

if TYPE_CHECKING:
    from sa_yolo.inspection.survey import Finding

_STATUS_FLAGS = {
    "--repaired": ("repaired", "close them; a later detection reopens them"),
    "--reject": ("rejected", "close them as false positives"),
    "--accept": ("accepted", "confirm them"),
    "--reopen": ("unchecked", "clear their status"),
}


def run_command(command: str, arguments: list[str]) -> None:
    options = _parse_options(command, arguments)

    from sa_yolo.inspection.register.actions import find_defects
    from sa_yolo.reports import builder

    changes = {name: getattr(options, name) for name in ("status", "severity", "note", "merge", "split", "repair_date")}
    directory = builder.require_report(options.directory)
    if any(changes.values()):
        worklist = builder.update_defects(directory, options.ids, reviewer=options.reviewer, **changes)
    register, listed_findings = builder.read_defects(directory)
    if options.ids:
        ranked = {finding.defect_id: finding for finding in listed_findings}
        for state in find_defects(register, options.ids):
            _print_history(ranked.get(state.defect.id, state.finding))
    else:
        _print_open_defects([finding for finding in listed_findings if finding.priority])
    if any(changes.values()):
        print_worklist(directory, worklist)


def _parse_options(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = CommandParser(command, "Example: sa-yolo defects report/ K73M-9QXA --repaired --note 'Order 4711'")
    add = parser.add_argument
    add("directory", type=Path, metavar="REPORT", help="an output directory of `report`, `predict` or `watch`")
    add("ids", nargs="*", metavar="DEFECT_ID", help="the defects to show or change; without any, list the open ones")
    statuses = parser.add_mutually_exclusive_group()
    for flag, (status, description) in _STATUS_FLAGS.items():
        statuses.add_argument(flag, dest="status", action="store_const", const=status, help=description)
    add(
        "--date",
        dest="repair_date",
        type=date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="the day of the repair; an image from before it does not reopen them",
    )
    add("--severity", choices=SEVERITIES, help="replace their severity")
    add("--note", default="", metavar="TEXT", help="add a note to them")
    add("--merge", action="store_true", help="merge them into the oldest one")
    add("--split", action="append", default=[], metavar="SOURCE", help="an image, or a former id, of another defect")
    add("--reviewer", metavar="NAME", help="the name that is stored with the decision; by default your login")
    return parser.parse_intermixed_args(arguments)


def _print_open_defects(findings: list["Finding"]) -> None:
    for finding in findings:
        print(escape_control_characters(f"{finding.priority}. {_summarize_finding(finding)}"))
    print(f"{len(findings):,} open defect(s).")


def _print_history(finding: "Finding") -> None:
    print(escape_control_characters(_summarize_finding(finding)))
    lines = [f"{entry.time[:19].replace('T', ' ')}  {entry.text}" for entry in finding.history]
    for line in (*lines, *([f"Conflict: {finding.review.conflict}"] if finding.review.conflict else ())):
        print(escape_control_characters(f"  {line}"))


def _describe_area(finding: "Finding") -> str:
    from sa_yolo.inspection.finding_rows import format_square_metres

    area = f"{finding.area_px:,.0f} px" if finding.area_m2 is None else format_square_metres(finding.area_m2)
    text = f"{finding.area_kind} of {area}"
    if finding.area_ratio and finding.area_ratio_interval:
        low, high = finding.area_ratio_interval
        interval = f"at least {low:.2f}" if high is None else f"{low:.2f} to {high:.2f}"
        text += f", {finding.area_ratio:.2f} times its previous area ({interval})"
    return text


def _summarize_finding(finding: "Finding") -> str:
    details = filter(None, (finding.asset, finding.review.status, finding.change))
    reason = f" ({finding.priority_reason})" if finding.priority_reason else ""
    return f"{finding.defect_id} {finding.class_name}: {', '.join(details)}{reason}; {_describe_area(finding)}"
