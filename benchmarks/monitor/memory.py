"""The memory, time per image and disk use of one long `watch`, on 160x120 uploads and with a threshold as detector."""

import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.monitor.simulation import create_background
from benchmarks.monitor.uploads import THRESHOLD_MODEL, iterate_cycle, read_events, write_upload
from sa_yolo.core.instances import Instances
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.runner import run_watch
from sa_yolo.system.threads import limit_threads

_CHECKPOINTS = {"full": (1_000, 10_000, 30_000, 100_000), "quick": (300, 1_000, 3_000), "tiny": (5, 10)}
_STAGE_LENGTHS = (50, 50, 50, 46, 4)  # five events in 200 images
_BACKLOG_COUNT = 200  # uploads that wait


def measure_memory(directory: Path, checkpoints: tuple[int, ...]) -> list[Row]:
    """Upload an image for each one that is processed, and delete handled uploads as a camera's own retention would."""
    uploads = directory / "camera"
    contents = list(iterate_cycle(create_background(160, 120, 0), _STAGE_LENGTHS, 0))
    paths = [write_upload(uploads, index, contents[index % len(contents)]) for index in range(_BACKLOG_COUNT)]
    config = WatchConfig(Path(), directory / "out", (CameraConfig("camera", uploads, interval=0.01),))
    rows: list[Row] = []
    image_count, previous_count, previous_time = 0, 0, time.process_time()

    def detect_and_upload(pixels: np.ndarray) -> Instances:
        nonlocal image_count, previous_count, previous_time
        index = image_count + _BACKLOG_COUNT
        paths.pop(0).unlink()
        paths.append(write_upload(uploads, index, contents[index % len(contents)]))
        image_count += 1
        if image_count in checkpoints:
            rows.append(
                {
                    "images": image_count,
                    "rss_mb": psutil.Process().memory_info().rss / 1e6,
                    "cpu_ms_per_image": 1000 * (time.process_time() - previous_time) / (image_count - previous_count),
                    "disk_mb": sum(path.stat().st_size for path in config.out.rglob("*")) / 1e6,
                    "events": len(read_events(config.out)),
                }
            )
            previous_count, previous_time = image_count, time.process_time()
        if image_count == checkpoints[-1]:
            signal.raise_signal(signal.SIGTERM)
        return THRESHOLD_MODEL.detect(pixels)

    with limit_threads(1):
        run_watch(config, replace(THRESHOLD_MODEL, detect=detect_and_upload))
    return rows


def main(arguments: list[str] | None = None) -> None:
    options = build_argument_parser(__doc__).parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        rows = measure_memory(Path(name), _CHECKPOINTS[options.effort])
    BenchmarkReport("watch_memory", options).finish(rows, {"One long run": rows})


if __name__ == "__main__":
    main()
