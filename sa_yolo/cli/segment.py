"""`sa-yolo segment`."""

import shlex
from pathlib import Path

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.segmentation.job import segment
from sa_yolo.system.process import keep_freed_memory


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command, "Example: sa-yolo segment boxes/ --out polygons/")
    add = parser.add_argument
    add("path", type=Path, metavar="DATA", help="a dataset's directory, zip file, data.yaml or label file")
    add("--out", type=Path, help="the output directory, which is resumed; by default a new one under runs/")
    parser.add_sam_option()
    parser.add_device_option()
    parser.add_format_option("--format", "--data.format")
    options = parser.parse_args(arguments)
    keep_freed_memory()
    result = segment(options.path, out=options.out, sam=options.sam, device=options.device, format=options.data_format)
    directory = shlex.quote(str(result.directory))
    print(f"{result.polygon_count:,} boxes have a model-labelled polygon in {result.directory}.")
    if result.box_only_count:
        print(f"{result.box_only_count:,} boxes got no polygon, and train as boxes.")
    print(f"To check the polygons: sa-yolo review {directory}\nTo train on them: sa-yolo fit {directory}")
