"""Send SIGKILL to `watch --once` at random moments, and compare its events with those of an uninterrupted run."""

import multiprocessing
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.monitor.simulation import create_background
from benchmarks.monitor.uploads import THRESHOLD_MODEL, iterate_cycle, read_events, write_upload
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.runner import run_watch

_KILL_COUNTS = {"full": 100, "quick": 20, "tiny": 3}
_MAX_DELAY_FRACTION = 0.25  # of an uninterrupted run


def run_process(config: WatchConfig, timeout: float | None) -> bool:
    """Run `watch` in a forked process, which skips the imports. Return whether it was killed after `timeout`."""
    process = multiprocessing.get_context("fork").Process(target=run_watch, args=(config, THRESHOLD_MODEL))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    if process.exitcode and process.exitcode > 0:
        raise RuntimeError(f"watch failed with exit code {process.exitcode}.")
    return bool(process.exitcode)


def measure_kills(directory: Path, kill_count: int) -> Row:
    """Repeat the same uploads in new output directories, until `kill_count` processes have been killed."""
    cameras = tuple(CameraConfig(name, directory / name) for name in ("north", "south"))
    for seed, camera in enumerate(cameras):
        for index, content in enumerate(iterate_cycle(create_background(160, 120, seed), (3, 4, 4, 4, 3), seed)):
            write_upload(Path(camera.source), index, content)
    config = WatchConfig(Path(), directory / "reference", cameras, once=True)
    start_time = time.perf_counter()
    run_process(config, None)
    max_delay = _MAX_DELAY_FRACTION * (time.perf_counter() - start_time)
    expected = {event["id"]: event for event in read_events(config.out)}

    config = replace(config, out=directory / "killed")
    generator = np.random.default_rng(0)
    row = dict.fromkeys(("kills", "expected_events", "lost", "changed", "repeated", "missing_evidence"), 0)
    while row["kills"] < kill_count:
        while run_process(config, generator.uniform(0, max_delay) if row["kills"] < kill_count else None):
            row["kills"] += 1
        events = read_events(config.out)
        ids = {event["id"] for event in events}
        row["expected_events"] += len(expected)
        row["lost"] += len(expected.keys() - ids)
        row["changed"] += sum(event != expected.get(event["id"]) for event in events)
        row["repeated"] += len(events) - len(ids)
        row["missing_evidence"] += sum(not (config.out / item["image"]).is_file() for item in events if "image" in item)
        shutil.rmtree(config.out)
    return row


def main(arguments: list[str] | None = None) -> None:
    options = build_argument_parser(__doc__).parse_args(arguments)
    cv2.setNumThreads(1)  # a thread pool does not survive a fork
    with tempfile.TemporaryDirectory() as name:
        rows = [measure_kills(Path(name), _KILL_COUNTS[options.effort])]
    BenchmarkReport("kills", options).finish(rows, {"Events after kills": rows})


if __name__ == "__main__":
    main()
