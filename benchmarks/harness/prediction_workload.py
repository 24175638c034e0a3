"""The workload of every case in `benchmarks.speed.prediction`: the inputs, and the timed iterations over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import sa_yolo
from benchmarks.harness import baseline, footage, inputs, threads
from benchmarks.harness.baseline import ULTRALYTICS
from benchmarks.harness.timer import Timer
from sa_yolo.core.instances import LabelledImage
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE
from sa_yolo.io.images import decode_image


class WorkloadInput(NamedTuple):
    """`count` images of one size."""

    width: int
    height: int
    count: int


ONE_ARRAY = "one frame"
ONE_FILE = "one photo"
SMALL_FILES = "small photos"
VIDEO = "1080p video"
# The first two make one call per image. The others make a single call, which may batch.
INPUTS = {
    ONE_ARRAY: WorkloadInput(640, 360, 16),
    ONE_FILE: WorkloadInput(640, 360, 16),
    SMALL_FILES: WorkloadInput(640, 360, 72),
    "12 MP photos": WorkloadInput(4000, 3000, 8),
    VIDEO: WorkloadInput(1920, 1080, 75),
}
_DEFAULT_CONFIDENCE = 0.25
_UNREACHABLE_CONFIDENCE = 0.9  # a confidence that untrained weights never reach

Predict = Callable[..., Iterable[Any]]


class Workload(NamedTuple):
    """Each input runs once as warm-up and then `rounds` times. Trained models then predict `evaluation_paths`."""

    directory: str
    inputs: dict[str, WorkloadInput]
    rounds: int
    evaluation_paths: list[str]


def write_inputs(workload: Workload, images: Sequence[LabelledImage]) -> None:
    """Write a directory for each input, from `images` or, if there are none, from synthetic scenes."""
    for name, shape in workload.inputs.items():
        directory = Path(workload.directory, name)
        frames = islice(_iterate_images(name, shape, images), shape.count)
        if name == VIDEO:
            footage.write_clip(directory / "clip.mp4", frames, shape.width, shape.height)
        else:
            inputs.write_images(directory, frames)


def run_iterations(
    timer: Timer, side: str, models: dict[str, str], settings: dict[str, Any], workload: list
) -> dict[str, Any]:
    """Time one case. `models` maps each input that it supports to a model file."""
    directory, shapes, rounds, evaluation_paths = workload
    confidence = _DEFAULT_CONFIDENCE if evaluation_paths else _UNREACHABLE_CONFIDENCE
    load = lru_cache(maxsize=1)(partial(_load_predictor, timer, side, settings))
    for name, (_, _, count) in shapes.items():
        sources = _list_sources(name, Path(directory, name), side)
        for round_index in range(1 + rounds):
            if name not in models:
                timer.skip_iteration()
                continue
            predict = load(models[name])
            if round_index == 0 and settings.get("cuda_graphs"):
                list(predict(sources[0], conf=confidence))  # a graph is captured at its second call, during warm-up
            with timer.time_iteration(input=name):
                predicted_count = sum(1 for source in sources for _ in predict(source, conf=confidence))
            assert predicted_count == count, f"{name}: {predicted_count} of {count} images were predicted"

    timer.skip_iteration()  # so that untimed work does not separate the cases' last iterations
    if ONE_FILE not in models:
        return {}
    predict = load(models[ONE_FILE])
    results = [result for path in evaluation_paths for result in predict(path, conf=MIN_EVALUATION_SCORE)]
    return {
        "detections": [(result.boxes.data if side == ULTRALYTICS else result.to_table()).tolist() for result in results]
    }


def _load_predictor(timer: Timer, side: str, settings: dict[str, Any], model: str) -> Predict:
    if side == ULTRALYTICS:
        return partial(baseline.load_model(model, timer).predict, stream=True, verbose=False, **settings)
    if model.endswith(".ckpt"):
        threads.apply_target_count()
    detector = sa_yolo.load(model, cuda_graphs=settings.get("cuda_graphs", False))
    return partial(detector.predict, skip_frames=settings.get("skip_frames", False))


def _list_sources(name: str, directory: Path, side: str) -> list[Any]:
    """Return the source of each call. Ultralytics takes arrays as BGR."""
    paths = sorted(map(str, directory.iterdir()))
    if name == ONE_ARRAY:
        return [cv2.imread(path) if side == ULTRALYTICS else decode_image(path) for path in paths]
    return paths if name == ONE_FILE else [str(directory)]


def _iterate_images(name: str, shape: WorkloadInput, images: Sequence[LabelledImage]) -> Iterator[np.ndarray]:
    if not images:
        return inputs.generate_synthetic_images(*shape)
    if name == VIDEO:
        return footage.PanningCamera(images, shape.width, shape.height).iterate_frames()
    return (cv2.resize(decode_image(image.path), (shape.width, shape.height)) for image in cycle(images))
