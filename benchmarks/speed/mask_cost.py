"""The latency that masks add to `predict`, against the same weights without the mask head."""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import sa_yolo
from benchmarks.harness import exports, inputs, timing, untrained
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.inference.detector import Detector
from sa_yolo.io.images import decode_image
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.factory import build_from_spec

ROUNDS = {"full": 60, "quick": 15, "tiny": 1}
_UNTRAINED_DETECTION_COUNT = 5


class Workload(NamedTuple):
    name: str
    long_side: float  # as a multiple of the model's image size
    is_tiled: bool = False


WORKLOADS = (Workload("small image", 1), Workload("large image", 6.25), Workload("tiles", 2.5, is_tiled=True))


def remove_mask_head(path: Path, output_path: Path) -> Path:
    """Write the checkpoint at `path` without its mask head. Both files detect the same boxes."""
    checkpoint = read_checkpoint(path)
    spec = replace(checkpoint.spec, masks=False)
    names = build_from_spec(spec, len(checkpoint.metadata.class_names)).state_dict()
    metadata = replace(checkpoint.metadata, spec=spec.as_dict(), box_only_classes=[])
    weights = {name: checkpoint.weights[name] for name in names}
    replace(checkpoint, metadata=metadata, weights=weights).save_weights(output_path)
    return output_path


def measure_workload(
    detectors: dict[str, Detector], images: list[np.ndarray], options: dict[str, Any], rounds: int
) -> Row:
    """Time one image per call, from its pixels to polygons and areas. Both models get the same image in each round."""
    polygon_counts: dict[str, list[int]] = {name: [] for name in detectors}

    def predict_next(name: str, remaining_images: Iterator[np.ndarray]) -> None:
        (prediction,) = detectors[name].predict(next(remaining_images), **options)
        polygon_counts[name].append(int(np.isfinite(prediction.area_px).sum()))

    times = timing.time_interleaved({name: partial(predict_next, name, cycle(images)) for name in detectors}, rounds)
    low, ratio, high = np.percentile(times["masks"] / times["boxes"], [25, 50, 75]).tolist()
    return {
        "polygons": float(np.mean(polygon_counts["masks"])),
        "boxes_ms": float(np.median(times["boxes"])),
        "masks_ms": float(np.median(times["masks"])),
        "ratio": ratio,
        "ratio_p25": low,
        "ratio_p75": high,
    }


def _resize_image(image: np.ndarray, long_side: float) -> np.ndarray:
    factor = long_side / max(image.shape[:2])
    return cv2.resize(image, None, fx=factor, fy=factor)


def _measure_runtime(runtime: str, paths: dict[str, Path], options: argparse.Namespace) -> Iterator[Row]:
    if runtime != exports.CHECKPOINT:
        paths = {name: exports.write_export(path, runtime) for name, path in paths.items()}
    detectors = {name: sa_yolo.load(path) for name, path in paths.items()}
    size = detectors["masks"].image_size
    sources = [decode_image(path, size) for path in options.images] or list(
        inputs.generate_synthetic_images(size, size * 3 // 4, 1)
    )
    for workload in WORKLOADS:
        images = [_resize_image(source, workload.long_side * size) for source in sources]
        settings: dict[str, Any] = {"tile_size": size} if workload.is_tiled else {"tile": False}
        if options.model is None:  # a low threshold would add NMS time to both models, and so lower the ratio
            (prediction,) = detectors["boxes"].predict(images[0], conf=0, **settings)
            settings["conf"] = float(prediction.scores[:_UNTRAINED_DETECTION_COUNT][-1])
        row = measure_workload(detectors, images, settings, ROUNDS[options.effort])
        yield {"runtime": runtime, "workload": workload.name, "width": images[0].shape[1], **row}


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--model", type=Path, help="a checkpoint with masks; by default an untrained --arch at 640 px")
    parser.add_argument("--arch", default="sa-yolo11n")
    parser.add_argument("--images", type=Path, nargs="+", default=[], help="image files; by default a synthetic scene")
    parser.add_argument("--exports", nargs="*", choices=exports.EXPORTS, default=["ONNX"])
    options = parser.parse_args(arguments)
    report = BenchmarkReport("mask_cost", options)
    with (
        tempfile.TemporaryDirectory() as directory_name,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        directory = Path(directory_name)
        size = 64 if options.effort == "tiny" else 640
        source = read_checkpoint(options.model or untrained.write_checkpoint(directory, options.arch, size, masks=True))
        if not source.metadata.has_masks:
            parser.error(f"--model requires a checkpoint with masks, got {options.model}")
        paths = {"masks": directory / "masks.ckpt", "boxes": remove_mask_head(source.path, directory / "boxes.ckpt")}
        source.save_weights(paths["masks"])  # a copy, because exports are written beside their checkpoint
        runtimes = [exports.CHECKPOINT, *options.exports]
        rows = [row for runtime in runtimes for row in _measure_runtime(runtime, paths, options)]
    report.finish(rows, {f"One image's latency with and without masks, {source.spec.name}": rows})


if __name__ == "__main__":
    main()
