"""`sa-yolo doctor`."""

from pathlib import Path

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.diagnostics.doctor import DiagnosticRow, examine_machine, examine_model


def run_command(command: str, arguments: list[str]) -> int:
    parser = CommandParser(command, epilog="It exits with 1 if a check fails. Paste its output into a bug report.")
    parser.add_argument("model", nargs="?", type=Path, help="a checkpoint or an export, to run once and check")
    parser.add_device_option()
    options = parser.parse_args(arguments)

    rows = examine_machine()
    _print_rows(rows)  # first, in case the model cannot be loaded
    if options.model is not None:
        model_rows = examine_model(options.model, options.device)
        _print_rows(model_rows)
        rows += model_rows
    return 1 if any(row.failed for row in rows) else 0


def _print_rows(rows: list[DiagnosticRow]) -> None:
    for row in rows:
        mark = "FAILED: " if row.failed else ""
        print(f"{row.title:<24}{mark}{row.text}", flush=True)
