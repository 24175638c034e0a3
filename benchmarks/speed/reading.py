"""Dataset reading against Ultralytics' first scan, and near-duplicate search, on synthetic images.

The baseline's thread count cannot be set, so everything is pinned to one core. Imports are not timed.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.harness import inputs, runner
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.harness.timer import Timer, get_peak_process_megabytes
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.formats import read_dataset

IMAGE_COUNTS = {"full": (2000, 20_000), "quick": (200, 2000), "tiny": (20,)}
DUPLICATE_INTERVAL = 20
READING = "reading"
_ROUNDS = 3


def write_dataset(directory: Path, count: int) -> None:
    """Write 640x360 JPEGs with four boxes each. Every twentieth is a horizontal flip of its predecessor."""
    random = np.random.default_rng(count)
    inputs.write_images(directory / "images/train", _generate_noise_images(count, random), quality=85)
    inputs.write_random_labels(directory / "labels/train", count, random)
    inputs.write_data_yaml(directory, ["train"], inputs.CLASSES)


def time_reading(timer: Timer, directory: str) -> dict[str, Any]:
    """A worker function: read the dataset, and count its images."""
    return _time_iterations(timer, lambda: len(read_dataset(directory).images))


def time_duplicate_search(timer: Timer, directory: str) -> dict[str, Any]:
    """A worker function: count the near-duplicate groups. It runs once, because a second search would hit the cache."""
    dataset = read_dataset(directory)
    return _time_iterations(timer, lambda: len(set(scan_images(dataset).duplicate_groups.values())), rounds=1)


def time_baseline_scan(timer: Timer, directory: str) -> dict[str, Any]:
    """A worker function: count the images with Ultralytics' scan, removing its cache each time."""
    from ultralytics.data import YOLODataset

    def scan() -> int:
        Path(directory, "labels/train.cache").unlink(missing_ok=True)
        data = {"names": dict(enumerate(inputs.CLASSES)), "nc": len(inputs.CLASSES), "channels": 3}
        return len(YOLODataset(img_path=f"{directory}/images/train", data=data, augment=False))

    return _time_iterations(timer, scan)


def _time_iterations(timer: Timer, work: Callable[[], int], rounds: int = _ROUNDS) -> dict[str, Any]:
    initial_peak = get_peak_process_megabytes()
    for _ in range(rounds):
        with timer.time_iteration():
            count = work()
    return {"found": count, "added_mb": get_peak_process_megabytes() - initial_peak}


def _generate_noise_images(count: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    pixels = np.zeros(0)
    for index in range(1, count + 1):
        if index % DUPLICATE_INTERVAL == 0:
            pixels = cv2.flip(pixels, 1)
        else:
            layers = [random.integers(0, 85, (side, side, 3), np.uint8) for side in (4, 12, 40)]
            pixels = cv2.resize(sum(cv2.resize(layer, (160, 90)) for layer in layers), inputs.IMAGE_SIZE)
        yield pixels


def _summarize_result(result: runner.BenchmarkResult, count: int) -> Row:
    expected = count
    if result.case.function is time_duplicate_search:
        expected -= count // DUPLICATE_INTERVAL
    return result.build_row(
        photos=count,
        seconds=result.compute_median_seconds(warm_up_count=0),
        added_mb=result.measurements["added_mb"],
        found=result.measurements["found"],
        expected=expected,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    runner.add_options(parser)
    options = parser.parse_args(arguments)
    report = BenchmarkReport("reading", options)
    tasks = [(SA_YOLO, READING, time_reading), (SA_YOLO, "duplicate search", time_duplicate_search)]
    if runner.is_baseline_enabled(options):
        tasks.append((ULTRALYTICS, READING, time_baseline_scan))

    rows = []
    ratios = []
    for count in IMAGE_COUNTS[options.effort]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_dataset(Path(temporary_directory), count)
            cases = [
                runner.BenchmarkCase(side, name, function, {"directory": temporary_directory})
                for side, name, function in tasks
            ]
            results = runner.run_cases(cases, options, one_core=True)
        runner.require_all_finished(cases, results)
        size_rows = [_summarize_result(result, count) for result in results]
        readers = [row for row in size_rows if row["variant"] == READING]
        ratios += [{"photos": count} | ratio for ratio in runner.compute_speedups(readers, "seconds")]
        rows += size_rows
    report.finish(rows, {"Reading a dataset, on one core": rows, "Speedup over the baseline": ratios})


if __name__ == "__main__":
    main()
