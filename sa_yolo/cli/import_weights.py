"""`sa-yolo import`: convert an Ultralytics weights file into a checkpoint."""

from pathlib import Path

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.io import files


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("weights", type=Path, help="a YOLO11 or YOLOv8 detection .pt file")
    parser.add_argument("--out", type=Path, help="the checkpoint to write; by default in a new directory under runs/")
    options = parser.parse_args(arguments)

    from sa_yolo.models.ultralytics_import import import_weights

    checkpoint = import_weights(options.weights)
    out = options.out or files.create_run_directory(command)
    output_path = out / f"{options.weights.stem}.ckpt" if out.is_dir() else out
    files.check_no_overwrite(output_path.parent, [output_path.name])
    files.create_output_directory(output_path.parent)
    checkpoint.save_weights(output_path)
    metadata = checkpoint.metadata
    print(
        f"Wrote {output_path}: {checkpoint.spec.name}, {len(metadata.class_names)} classes, {metadata.image_size} px."
    )
    print("These weights keep their own licence. Those that Ultralytics publishes are AGPL-3.0.")
