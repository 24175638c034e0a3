"""Measure a run's inference speed, memory and model size. Runs are measured one at a time, after all training."""

import io
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from sa_yolo.core.letterbox import Letterbox, batch_by_input_size
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.inference.engine import Candidates
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.io import files
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.inference_wrapper import compute_model_statistics
from sa_yolo.studies.columns import COLUMNS
from sa_yolo.studies.definition import Study
from sa_yolo.studies.directory import StudyRun, read_run_dataset
from sa_yolo.system import hardware
from sa_yolo.torch_inference.runtime import TorchRuntime
from sa_yolo.training.recorder import BEST_CHECKPOINT

COST_FILE = "cost.json"
_BATCH_SIZE = 16
_MIN_SECONDS = 1.0
_WARM_UP_CALLS = 2
_MIN_CALLS = 3


def get_cost_columns(study: Study) -> set[str]:
    return {name for name in study.columns if name in COLUMNS and not COLUMNS[name].is_score}


def get_run_device(run: StudyRun) -> torch.device:
    return torch.device("cpu") if run.settings.trainer.get("accelerator") == "cpu" else hardware.get_default_device()


def is_measured(study: Study, run: StudyRun) -> bool:
    """Return whether the stored metrics are complete and from this device, so that no table mixes two machines."""
    stored = run.read_json(COST_FILE) or {}
    return get_cost_columns(study) <= set(stored) and stored.get("device") == hardware.get_device_name(
        get_run_device(run)
    )


def measure_cost(study: Study, run: StudyRun) -> None:
    """Measure the cost columns of `study` for the run's best checkpoint, and write them to `COST_FILE`."""
    checkpoint = read_checkpoint(run.folder / BEST_CHECKPOINT)
    metadata = checkpoint.metadata
    columns = get_cost_columns(study)
    device = get_run_device(run)
    runtime = TorchRuntime(checkpoint.load_model(), metadata, str(device))
    cache = ImageCache(metadata.image_size)
    images = read_run_dataset(run).splits[study.split]
    letterboxes = [metadata.create_letterbox(image.width, image.height) for image in images]
    indices = np.resize(max(batch_by_input_size(letterboxes, _BATCH_SIZE), key=len), _BATCH_SIZE).tolist()
    inputs = np.stack([letterboxes[index].create_input(cache.load_image(images[index])) for index in indices])
    measure_latency = partial(_measure_latency, runtime, [letterboxes[index] for index in indices], inputs)

    metrics: dict[str, Any] = compute_model_statistics(checkpoint.spec, len(metadata.class_names), metadata.image_size)
    metrics |= {"device": hardware.get_device_name(device), "frame": f"{inputs.shape[2]} x {inputs.shape[1]}"}
    metrics["runtime"] = runtime.description
    if columns & {"fps", "latency_ms"}:
        forward_ms, nms_ms = measure_latency(1)
        metrics |= {"latency_ms": forward_ms, "fps": 1000 / (forward_ms + nms_ms)}
    if columns & {"inference_ms", "nms_ms"}:
        metrics["inference_ms"], metrics["nms_ms"] = measure_latency(_BATCH_SIZE)
    if "memory_mb" in columns:
        weights_mb = metrics["parameters"] * runtime.network.dtype.itemsize / 2**20
        metrics["memory_mb"] = weights_mb + hardware.measure_peak_megabytes(partial(runtime, inputs[:1]), device)
    if "file_mb" in columns:
        content = io.BytesIO()
        torch.save(checkpoint.weights, content)
        metrics["file_mb"] = content.tell() / 2**20
    if columns & {"coco_parameters", "coco_gflops"}:
        metrics |= {f"coco_{key}": value for key, value in compute_model_statistics(checkpoint.spec, 80, 640).items()}
    files.write_json(run.folder / COST_FILE, metrics, indent=2)


def _measure_latency(
    runtime: TorchRuntime, letterboxes: Sequence[Letterbox], inputs: np.ndarray, batch_size: int
) -> tuple[float, float]:
    """Return the median milliseconds per image of the forward pass, and of NMS at the model's own thresholds."""
    timings: list[tuple[float, float]] = []
    forward_seconds: list[float] = []

    def run_timed_model(images: np.ndarray) -> Candidates:
        start_time = time.perf_counter()
        candidates = runtime(images)
        forward_seconds.append(time.perf_counter() - start_time)
        return candidates

    predictor = Predictor.from_metadata(run_timed_model, runtime.metadata, batch_size, tile=False)
    views = list(map(PreparedImage, letterboxes, inputs))
    while len(timings) < _WARM_UP_CALLS + _MIN_CALLS or np.sum(timings[_WARM_UP_CALLS:]) < _MIN_SECONDS:
        start = len(timings) * batch_size % len(inputs)
        forward_seconds.clear()
        start_time = time.perf_counter()
        predictor(views[start : start + batch_size])
        timings.append((sum(forward_seconds), time.perf_counter() - start_time - sum(forward_seconds)))
    forward_ms, nms_ms = np.median(timings[_WARM_UP_CALLS:], 0) * 1000 / batch_size
    return float(forward_ms), float(nms_ms)
