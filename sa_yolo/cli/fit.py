"""`sa-yolo fit`."""

from typing import TYPE_CHECKING

from sa_yolo.cli.run_options import format_short_help, is_help_requested, parse_run_options
from sa_yolo.cli.run_validation import is_run, validate_run_options
from sa_yolo.cli.startup import print_first_line
from sa_yolo.system.process import keep_freed_memory

if TYPE_CHECKING:
    from sa_yolo.api.training import Run


def run_command(command: str, arguments: list[str]) -> None:
    if is_help_requested(arguments):
        print(format_short_help(command))
    else:
        run_training(command, arguments)


def run_training(command: str, arguments: list[str]) -> "Run":
    """Train with the options of `fit`, and print the run's summary."""
    options = parse_run_options("fit", arguments)
    data_paths = [*options.positionals, *options.paths]
    validate_run_options("fit", options, data_paths)
    if is_run(options):
        print_first_line(f"Starting {command}: loading PyTorch and Lightning.")

    from lightning.pytorch.utilities import rank_zero_only

    from sa_yolo.api.config_parser import build_checkpoint_layers, resolve_fit_settings
    from sa_yolo.api.training import fit
    from sa_yolo.models.checkpoint import read_checkpoint

    keep_freed_memory()
    checkpoint = read_checkpoint(options.checkpoint) if options.checkpoint else None
    layers = [*build_checkpoint_layers(checkpoint, resumes=True, path=data_paths), *options.configs]
    run = fit(config=resolve_fit_settings(layers, options.build_flags(data_paths)), resume=checkpoint)
    rank_zero_only(print)(f"\n{run}")
    return run
