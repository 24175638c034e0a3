"""The speedup and the lost recall of `--near` and `--skip-frames`, for a trained model on a dataset.

With --near, the images are predicted with tiled inference. Without it, a synthetic video that pans over them is.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sa_yolo
from benchmarks.accuracy import defects
from benchmarks.harness import footage
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.core.instances import Instances
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE

_MATCH_IOU = 0.5


def measure_tile_selection(
    detector: sa_yolo.Detector, dataset: DetectionDataset, split: str, near: Sequence[str]
) -> list[Row]:
    """Compare all tiles with `near`, interleaved image by image."""
    modes = {"every tile": (), "near": near}
    detections: dict[str, list[Instances]] = {mode: [] for mode in modes}
    seconds: dict[str, list[float]] = {mode: [] for mode in modes}
    for image in dataset.splits[split]:
        for mode, names in modes.items():
            started = time.perf_counter()
            detections[mode] += detector.predict(image.path, MIN_EVALUATION_SCORE, tile=True, near=names)
            seconds[mode].append(time.perf_counter() - started)
    return [
        {"way": mode, "ms": 1000 * np.mean(seconds[mode][1:])}
        | defects.compute_metrics(dataset, split, detections[mode])
        for mode in modes
    ]


def measure_frame_skipping(
    detector: sa_yolo.Detector, dataset: DetectionDataset, split: str, width: int, height: int
) -> list[Row]:
    """Compare all frames with frame skipping, at the model's thresholds. One detection in any frame finds a defect."""
    flight = footage.PanningCamera(dataset.splits[split], width, height)
    equipment = find_equipment_classes(dataset.images)
    ground_truth = flight.get_ground_truth()
    ground_truth = ground_truth.select(~np.isin(ground_truth.labels, equipment))
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        clip = Path(temporary_directory, "flight.mp4")
        footage.write_clip(clip, flight.iterate_frames(), width, height)
        for mode, skip_frames in {"every frame": False, "skipping": True}.items():
            started = time.perf_counter()
            frames = list(detector.predict(clip, skip_frames=skip_frames))
            row = {"way": mode, "ms": 1000 * (time.perf_counter() - started) / len(frames)}
            defects_only = [detections.select(~np.isin(detections.labels, equipment)) for detections in frames]
            rows.append(row | _count_matches(flight, ground_truth, defects_only))
    return rows


def _count_matches(flight: footage.PanningCamera, ground_truth: Instances, frames: Sequence[Instances]) -> Row:
    match_counts = np.zeros(len(ground_truth), int)
    false_positive_count = 0
    for index, detections in enumerate(frames):
        boxes = detections.boxes + np.tile(flight.get_origin(index), 2)
        is_match = (compute_pairwise_iou(ground_truth.boxes, boxes) >= _MATCH_IOU) & (
            ground_truth.labels[:, None] == detections.labels
        )
        match_counts += is_match.any(1)
        false_positive_count += int((~is_match.any(0)).sum())
    return {
        "defects": len(ground_truth),
        "found": int((match_counts > 0).sum()),
        "right boxes": int(match_counts.sum()),
        "false boxes": false_positive_count,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__, has_efforts=False)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--near", action="append", metavar="CLASS", help="a class of equipment")
    parser.add_argument("--video-size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    options = parser.parse_args(arguments)
    report = BenchmarkReport("shortcuts", options)
    detector = sa_yolo.load(options.model)
    dataset = read_dataset(options.data).remap_classes(detector.class_names)
    if options.near:
        rows = measure_tile_selection(detector, dataset, options.split, options.near)
    else:
        rows = measure_frame_skipping(detector, dataset, options.split, *options.video_size)
    rows = [row | {"speed": rows[0]["ms"] / row["ms"]} for row in rows]
    report.finish(rows, {"Milliseconds for each image, and what is found": rows})


if __name__ == "__main__":
    main()
