"""Export sa_yolo and baseline checkpoints for timing."""

import shutil
from pathlib import Path
from typing import Any

from benchmarks.harness import inputs
from benchmarks.harness.timer import Timer
from benchmarks.harness.worker import run_in_worker
from sa_yolo.data.formats import read_dataset

CHECKPOINT = "PyTorch"
EXPORTS = {"ONNX": "float.onnx", "OpenVINO": "float.xml", "ONNX INT8": "int8.onnx", "OpenVINO INT8": "int8.xml"}


def write_export(checkpoint: Path, kind: str, data: Path | None = None) -> Path:
    """Export `checkpoint` into its own directory. `kind` is a key of EXPORTS; INT8 calibrates on `data`, if provided.

    `sa_yolo.export_model` writes the same file, but rejects an untrained model in bfloat16 or INT8: its scores are
    nearly equal, so rounding changes which boxes survive NMS.
    """
    from sa_yolo.export.calibration import load_calibration_batches
    from sa_yolo.export.exporter import write_model
    from sa_yolo.models.checkpoint import read_checkpoint

    source = read_checkpoint(checkpoint)
    calibration = None
    if "INT8" in kind and data:
        calibration = load_calibration_batches(read_dataset(data), source.metadata, batch_size=1)
    elif "INT8" in kind:
        size = source.metadata.image_size
        calibration = [image[None] for image in inputs.generate_synthetic_images(size, size, 4)]
    path = checkpoint.with_name(f"{checkpoint.stem}-{EXPORTS[kind]}")
    write_model(source, path, batch_size=1, calibration=calibration)
    return path


def write_baseline_exports(checkpoint: Path, exports: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Export a baseline checkpoint once for each entry of `exports`, and return the paths by name."""
    return run_in_worker(write_baseline_exports_in_worker, {"checkpoint": checkpoint, "exports": exports})["paths"]


def write_baseline_exports_in_worker(timer: Timer, checkpoint: str, exports: dict[str, dict[str, Any]]) -> dict:
    """The worker function of `write_baseline_exports`."""
    from ultralytics import YOLO

    paths = {}
    for index, (name, settings) in enumerate(exports.items()):
        # Ultralytics names an export after its source file.
        copy = shutil.copy(checkpoint, Path(checkpoint).with_name(f"baseline{index}.pt"))
        paths[name] = str(YOLO(copy).export(**settings))
    return {"paths": paths}
