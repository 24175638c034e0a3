"""`sa-yolo export`."""

from sa_yolo.cli.arguments import CommandParser, parse_positive_int
from sa_yolo.cli.startup import print_first_line, require_datasets, require_model
from sa_yolo.inference.runtimes import EXPORT_FORMATS


def run_command(command: str, arguments: list[str]) -> None:
    # Omitted options are not forwarded, so the defaults of `export_model` apply.
    parser = CommandParser(command, omit_defaults=True)
    parser.add_argument("checkpoint")
    parser.add_argument("--format", choices=list(EXPORT_FORMATS), help="onnx by default")
    parser.add_argument("--out", help="a .onnx or .xml file, or a directory; by default a new one under runs/")
    parser.add_argument("--batch", type=parse_batch_size, help="the batch size, or `dynamic`; 1 by default")
    parser.add_argument("--int8", action="store_true", help="quantise, calibrating on the train split of --data")
    parser.add_argument(
        "--end-to-end", action="store_true", help="put resizing, TTA, thresholds and NMS in the ONNX graph"
    )
    parser.add_argument("--data", "--data.path", action="append", help="the dataset on whose val split mAP is compared")
    parser.add_format_option("--data.format")
    parser.add_argument(
        "--max-loss", type=float, metavar="POINTS", help="the maximum drop in mAP50; 0.5 by default, or 1.5 with --int8"
    )
    options = parser.parse_args(arguments)
    require_model(options.checkpoint)
    require_datasets(getattr(options, "data", None))
    print_first_line("Starting export: loading PyTorch and the exporter.")

    from sa_yolo.api.export import export_model

    print(export_model(**vars(options)))


def parse_batch_size(text: str) -> int | None:
    return None if text == "dynamic" else parse_positive_int(text)
