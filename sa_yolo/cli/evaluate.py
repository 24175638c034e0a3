"""`sa-yolo validate`, `calibrate` and `test`."""

from pathlib import Path

from sa_yolo.cli.run_options import RunOptions, format_short_help, is_help_requested, parse_run_options
from sa_yolo.cli.run_validation import is_run, validate_run_options
from sa_yolo.cli.startup import print_first_line, require_model
from sa_yolo.core.errors import UserError
from sa_yolo.system.process import keep_freed_memory


def run_command(command: str, arguments: list[str]) -> None:
    if is_help_requested(arguments):
        print(format_short_help(command))
        return
    options = parse_run_options(command, arguments)
    model_path, data_paths = _split_inputs(options)
    validate_run_options(command, options, data_paths)
    if not model_path and "--help" not in options.flags:
        raise UserError(f"`sa-yolo {command}` requires a model, such as runs/fit-1/best.ckpt, as MODEL or --ckpt_path.")
    if is_run(options):
        require_model(model_path)
        print_first_line(f"Starting {command}: loading PyTorch and Lightning.")
    run_evaluation(command, options)


def run_evaluation(command: str, options: RunOptions) -> None:
    """Run `validate`, `calibrate` or `test`, and print the result."""
    from lightning.pytorch.utilities import rank_zero_only

    from sa_yolo.api.config_parser import build_checkpoint_layers, resolve_settings
    from sa_yolo.api.evaluation import calibrate, evaluate
    from sa_yolo.inference.runtimes import is_export
    from sa_yolo.models.checkpoint import read_checkpoint

    keep_freed_memory()
    model_path, data_paths = _split_inputs(options)
    checkpoint = read_checkpoint(model_path) if model_path and not is_export(Path(model_path)) else None
    layers = [*build_checkpoint_layers(checkpoint, resumes=False, path=data_paths), *options.configs]
    settings = resolve_settings(layers, options.build_flags(data_paths), command)
    model = checkpoint or model_path
    if command == "calibrate":
        text = str(calibrate(model, config=settings))
    else:
        text = str(evaluate(model, split="test" if command == "test" else "val", conf=options.conf, config=settings))
    rank_zero_only(print)(text)


def _split_inputs(options: RunOptions) -> tuple[str, list[str]]:
    """Return the model's path, which is empty if none is provided, and the datasets' paths."""
    model_path, *data_paths = (
        [options.checkpoint, *options.positionals] if options.checkpoint else options.positionals or [""]
    )
    return model_path, [*data_paths, *options.paths]
