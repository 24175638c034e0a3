"""`sa-yolo demo`."""

import os
import sys
import webbrowser

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.cli.evaluate import run_evaluation
from sa_yolo.cli.fit import run_training
from sa_yolo.cli.run_options import parse_run_options


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command, epilog="Options are passed to `sa-yolo fit --config demo`.")
    _, fit_arguments = parser.parse_known_args(arguments)
    run = run_training(command, ["--config", "demo", *fit_arguments])
    run_evaluation("test", parse_run_options("test", [str(run.best), f"--out={run.folder}"]))

    print("\nPlots:", *sorted(run.folder.glob("*.png")), sep="\n  ")
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if has_display and sys.stdout.isatty():
        webbrowser.open((run.folder / "test_samples.png").resolve().as_uri())
