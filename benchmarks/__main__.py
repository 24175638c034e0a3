"""Run every timed benchmark in sequence, into one output directory."""

import importlib

from benchmarks.harness.report import build_argument_parser, create_output_directory

BENCHMARKS = (
    "kernel.op",
    "kernel.batch_norm",
    "kernel.model_cost",
    "speed.small_defect_cost",
    "speed.mask_cost",
    "speed.training",
    "speed.reading",
    "speed.prediction",
    "speed.scoring",
    "speed.tiling",
    "speed.commands",
)


def main(arguments: list[str] | None = None) -> None:
    options = build_argument_parser(__doc__).parse_args(arguments)
    shared_arguments = [f"--out={create_output_directory(options)}"]
    if options.effort != "full":
        shared_arguments.append(f"--{options.effort}")
    if options.wandb:
        shared_arguments.append(f"--wandb={options.wandb}")
    for name in BENCHMARKS:
        print(f"\nbenchmarks.{name}")
        importlib.import_module(f"benchmarks.{name}").main(shared_arguments)


if __name__ == "__main__":
    main()
