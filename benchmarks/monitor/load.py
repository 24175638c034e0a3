"""The CPU time per 1080p upload with 50 cameras. At one image a minute each, one core allows 1.2 s."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import psutil

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.monitor.arguments import add_model_arguments, build_model_config
from benchmarks.monitor.simulation import SimulatedCamera
from benchmarks.monitor.uploads import read_events, write_upload
from sa_yolo.core.instances import Instances
from sa_yolo.io.images import decode_image
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.runner import load_watch_model, run_watch
from sa_yolo.monitor.tracking.frames import encode_jpeg
from sa_yolo.system.threads import limit_threads

_SIZES = {"full": (50, 10), "quick": (50, 3), "tiny": (2, 2)}  # cameras, and images of each


def measure_load(config: WatchConfig, image_count: int) -> Row:
    """Run `config` once. Loading the model and its first call are excluded."""
    model = load_watch_model(config)
    model.detect(np.zeros((1080, 1920, 3), np.uint8))
    model_seconds = 0.0

    def detect_with_timing(pixels: np.ndarray) -> Instances:
        nonlocal model_seconds
        start_time = time.thread_time()
        detections = model.detect(pixels)
        model_seconds += time.thread_time() - start_time
        return detections

    start_time = time.process_time()
    run_watch(config, replace(model, detect=detect_with_timing))
    seconds = (time.process_time() - start_time) / image_count
    return {
        "cameras": len(config.cameras),
        "images": image_count,
        "cpu_s_per_image": seconds,
        "model_s_per_image": model_seconds / image_count,
        "cameras_per_core": int(60 / seconds),
        "rss_mb": psutil.Process().memory_info().rss / 1e6,
        "events": len(read_events(config.out)),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    add_model_arguments(parser)
    parser.add_argument("image", type=Path, help="what every camera shows, scaled to 1920x1080; best with a defect")
    options = parser.parse_args(arguments)
    camera_count, length = _SIZES[options.effort]
    camera = SimulatedCamera(cv2.resize(decode_image(options.image), (1920, 1080)), 0)
    contents = [encode_jpeg(camera.render_image().pixels) for _ in range(length)]
    with tempfile.TemporaryDirectory() as name, limit_threads(1):
        cameras = tuple(CameraConfig(f"camera-{index}", Path(name, str(index))) for index in range(camera_count))
        for source in (Path(item.source) for item in cameras):
            for index, content in enumerate(contents):
                write_upload(source, index, content)
        config = replace(build_model_config(options), out=Path(name, "out"), cameras=cameras, once=True)
        rows = [measure_load(config, camera_count * length)]
    BenchmarkReport("watch_load", options).finish(rows, {"CPU time": rows})


if __name__ == "__main__":
    main()
