"""Time commands and Python entry points from process start to exit, on a small and a ten times larger input."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import exports, inputs, untrained
from benchmarks.harness.environment import build_child_environment
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.data.synthetic import write_scenes

LARGE_FACTOR = {"full": 10, "quick": 2, "tiny": 2}

Commands = dict[str, list[object]]  # the arguments of `python`, by a title


def list_image_commands(data: Path, images: Path, checkpoint: Path, export: Path) -> Commands:
    """Return the commands whose time grows with their input."""
    return {
        "check": _build_command("check", data),
        "split": _build_command("split", data),
        "predict, checkpoint": _build_command("predict", checkpoint, images),
        "predict, export": _build_command("predict", export, images),
        "predict, export, no pictures": _build_command("predict", export, images, "--no-pictures"),
        "explain": _build_command("explain", checkpoint, images),
    }


def list_run_commands(data: Path, images: Path, checkpoint: Path, directory: Path) -> Commands:
    """Return the commands that train or read a run. `test`, `calibrate` and `report` depend on earlier ones."""
    model = directory / "fit/best.ckpt"
    brief = ["--config=demo", "--model.pretrained=none", "--data.image_size=128", "--epochs=1"]
    return {
        "fit, one epoch": _build_command("fit", data, *brief, "--out", model.parent),
        "test": _build_command("test", model),
        "calibrate": _build_command("calibrate", model),
        "predict, half as a shard": _build_command(
            "predict", checkpoint, images, "--shard=1/2", "--out", directory / "shard"
        ),
        "report": _build_command("report", directory / "shard", "--out", directory / "report"),
    }


def list_other_commands(checkpoint: Path, export: Path) -> Commands:
    """Return the commands that take no images."""
    return {
        "--help": _build_command("--help"),
        "predict --help": _build_command("predict", "--help"),
        "study --help": _build_command("study", "--help"),
        "fit --help": _build_command("fit", "--help"),
        "info": _build_command("info", checkpoint),
        "export": _build_command("export", checkpoint, "--format=onnx"),
        "build_model": ["-c", "import sa_yolo; sa_yolo.build_model('sa-yolo11s', 1)"],
        "load, export": ["-c", f"import sa_yolo; sa_yolo.load({str(export)!r})"],
    }


def time_command(arguments: list[object], directory: Path) -> float:
    """Time one Python process in `directory`, which also holds the caches."""
    command = [sys.executable, *map(str, arguments)]
    variables = build_child_environment() | {"SA_YOLO_CACHE": str(directory)}
    started = time.perf_counter()
    subprocess.run(command, cwd=directory, env=variables, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _build_command(*arguments: object) -> list[object]:
    return ["-m", "sa_yolo", *arguments]


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", action="append", metavar="TITLE", help="only this row of the table; may be repeated")
    options = parser.parse_args(arguments)
    report = BenchmarkReport("commands", options)
    is_tiny = options.effort == "tiny"
    scene_count = 10 if is_tiny else 200
    image_count = 1 if is_tiny else 4
    image_shape = (128, 96) if is_tiny else (4000, 3000)

    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        arch = "sa-yolo11n" if is_tiny else "sa-yolo11s"
        checkpoint = untrained.write_checkpoint(directory, arch, size=64 if is_tiny else 416)
        export = exports.write_export(checkpoint, "OpenVINO")
        for size, factor in {"small": 1, "large": LARGE_FACTOR[options.effort]}.items():
            data = directory / size / "set"
            images = directory / size / "images"
            write_scenes(data, factor * scene_count)
            inputs.write_images(images, inputs.generate_synthetic_images(*image_shape, factor * image_count))
            commands = list_image_commands(data, images, checkpoint, export)
            commands |= list_run_commands(data, images, checkpoint, directory / size)
            if size == "small":
                commands |= list_other_commands(checkpoint, export)
            for title, command in commands.items():
                if options.only is None or title in options.only:
                    row = rows.setdefault(title, {"command": title})
                    row[f"{size}_s"] = time_command(command, directory)
    report.finish(list(rows.values()), {"Seconds from start to exit": list(rows.values())})


if __name__ == "__main__":
    main()
