"""Tiled prediction from JPEG files: SA-YOLOv11s, against SAHI with Ultralytics' YOLO11s if that is installed.

Both take 640 px tiles at 640 px with a fifth of overlap, and the whole image once. A CPU gets one 3840x2160 image. A
GPU gets 32 images of 18 megapixels, with and without CUDA graphs. By default the image is synthetic and the weights are
untrained, so there are no boxes to merge.
"""

import argparse
import importlib.util
import math
import shutil
import tempfile
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

import sa_yolo
from benchmarks.harness import baseline, inputs, runner, threads, untrained
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.exports import CHECKPOINT, write_export
from benchmarks.harness.report import BenchmarkReport, build_argument_parser
from benchmarks.harness.timer import Timer
from benchmarks.speed.prediction import CUDA_GRAPHS
from sa_yolo.inference.sources import expand_input_name
from sa_yolo.inference.tiling import TILE_OVERLAP, compute_tile_windows
from sa_yolo.io.images import decode_image

ROUNDS = {"full": 3, "quick": 1, "tiny": 1}
_CONFIDENCE = 0.25
_WARM_UP_IMAGE_COUNT = 4


def list_iterations(paths: list[str], rounds: int) -> list[list[str]]:
    """Return the files of each iteration. The first is the warm-up."""
    return [paths[:_WARM_UP_IMAGE_COUNT], *[paths] * rounds]


def predict_with_sa_yolo(
    timer: Timer,
    model: str,
    paths: list[str],
    shape: list[int],
    size: int,
    rounds: int,
    cuda_graphs: bool = False,
) -> dict:
    """A worker function. `shape` is an image's width and height, and `size` a tile's side."""
    if model.endswith(".ckpt"):
        threads.apply_target_count()
    detector = sa_yolo.load(model, cuda_graphs=cuda_graphs)
    for iteration_paths in list_iterations(paths, rounds):
        with timer.time_iteration():
            box_count = sum(map(len, detector.predict(iteration_paths, _CONFIDENCE, tile_size=size)))
    return {"tiles": len(compute_tile_windows(*shape, size)), "boxes": box_count // len(paths)}


def predict_with_sahi(timer: Timer, model: str, paths: list[str], shape: list[int], size: int, rounds: int) -> dict:
    """A worker function, with the arguments of `predict_with_sa_yolo`."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.slicing import get_slice_bboxes

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=model, confidence_threshold=_CONFIDENCE, image_size=size, device=baseline.get_device()
    )
    baseline.pin_thread_count(detector.model, timer)
    slicing = {"slice_height": size, "slice_width": size}
    slicing |= {"overlap_height_ratio": TILE_OVERLAP, "overlap_width_ratio": TILE_OVERLAP}
    for iteration_paths in list_iterations(paths, rounds):
        with timer.time_iteration():
            for path in iteration_paths:
                get_sliced_prediction(path, detector, verbose=0, **slicing)
    width, height = shape
    return {"tiles": len(get_slice_bboxes(height, width, **slicing))}


def create_mosaic(directory: Path, width: int, height: int) -> np.ndarray:
    """Return the images in `directory` side by side, repeated to fill `width` x `height`."""
    cell_width, cell_height = inputs.IMAGE_SIZE
    cells = (
        cv2.resize(decode_image(file.path), inputs.IMAGE_SIZE) for file in cycle(expand_input_name(str(directory)))
    )
    column_count, row_count = math.ceil(width / cell_width), math.ceil(height / cell_height)
    rows = [np.hstack([next(cells) for _ in range(column_count)]) for _ in range(row_count)]
    return np.vstack(rows)[:height, :width]


def write_images(directory: Path, shape: tuple[int, int], count: int, source: Path | None) -> list[Path]:
    """Write `count` copies of one JPEG, which is a mosaic of the images in `source`, or synthetic."""
    inputs.write_images(
        directory, [create_mosaic(source, *shape)] if source else inputs.generate_synthetic_images(*shape, 1)
    )
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return paths


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = build_argument_parser(__doc__)
    runner.add_options(parser)
    parser.add_argument("--model", type=Path, metavar="CKPT", help="a trained model, so that boxes are merged too")
    parser.add_argument("--images", type=Path, metavar="DIRECTORY", help="images from which to build a mosaic")
    parser.add_argument("--count", type=int, help="the number of files per iteration; by default 32 on a GPU, else 1")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    from benchmarks.harness import roofline, timing  # they import torch, which a worker that times an export must not

    options = parse_options(arguments)
    report = BenchmarkReport("tiling", options)
    scale, size = "s", 640
    shape, count = ((5120, 3600), 32) if timing.ON_GPU else ((3840, 2160), 1)
    if options.effort == "tiny":
        scale, size, shape, count = "n", 64, (160, 96), 1
    count = options.count or count

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        paths = write_images(directory / "images", shape, count, options.images)
        if options.model:
            checkpoint = Path(shutil.copy(options.model, directory / "model.ckpt"))  # an export is written beside it
        else:
            checkpoint = untrained.write_checkpoint(directory, f"sa-yolo11{scale}", size)
        variants: dict[str, dict] = {CHECKPOINT: {"model": checkpoint}}
        if timing.ON_GPU:
            variants[CUDA_GRAPHS] = {"model": checkpoint, "cuda_graphs": True}
        elif options.effort == "full":
            variants["OpenVINO"] = {"model": write_export(checkpoint, "OpenVINO")}
        shared_arguments = {"paths": paths, "shape": shape, "size": size, "rounds": ROUNDS[options.effort]}
        cases = [
            runner.BenchmarkCase(SA_YOLO, name, predict_with_sa_yolo, shared_arguments | variant)
            for name, variant in variants.items()
        ]
        if importlib.util.find_spec("sahi") is None:
            print("SAHI is not installed, so only sa_yolo runs. docs/benchmarks.md says how to add it.")
        elif runner.is_baseline_enabled(options):
            model = untrained.write_baseline_checkpoint(directory, f"yolo11{scale}", size)
            cases.append(
                runner.BenchmarkCase(ULTRALYTICS, "SAHI", predict_with_sahi, shared_arguments | {"model": model})
            )
        results = runner.run_cases(cases, options)
    runner.require_all_finished(cases, results)

    rows = [
        result.build_row(
            tiles=result.measurements["tiles"],
            boxes=result.measurements.get("boxes"),
            seconds=result.compute_median_seconds() / count,
            over_host_path=results[0].compute_median_seconds() / result.compute_median_seconds(),
        )
        for result in results
    ]
    if not options.model:
        rows[0]["limit_s"] = roofline.estimate_min_seconds(f"sa-yolo11{scale}", rows[0]["tiles"] * size * size)
    report.finish(rows, {"One image in tiles": rows, "Speedup over SAHI": runner.compute_speedups(rows, "seconds")})


if __name__ == "__main__":
    main()
