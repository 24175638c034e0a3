"""The size, settings and speed of an architecture, a checkpoint or an export."""

import time
from typing import Any

import numpy as np

from sa_yolo.config.model_spec import ARCHITECTURE_HELP, PRESETS, ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import check_image_size
from sa_yolo.core.metadata import ModelMetadata, to_threshold_array
from sa_yolo.inference.runtimes import Runtime, probe

_MIN_CALL_COUNT = 3
_MAX_CALL_COUNT = 30
_TIMING_SECONDS = 2


def build_untrained_runtime(arch: str, class_count: int, image_size: int, device: str) -> Runtime:
    """Return a runtime for `arch` with random weights, which suffice to count its parameters and to time it."""
    if arch not in PRESETS:
        raise UserError(f"{arch} is neither a file nor an architecture. {ARCHITECTURE_HELP}")
    check_image_size(image_size, "--image-size")

    from sa_yolo.models.factory import build_model
    from sa_yolo.torch_inference.runtime import TorchRuntime

    metadata = ModelMetadata(PRESETS[arch].as_dict(), [str(index) for index in range(class_count)], image_size)
    return TorchRuntime(build_model(arch, class_count), metadata, device)


def describe_model(runtime: Runtime, is_trained: bool) -> dict[str, Any]:
    """Return the properties that `sa-yolo info` prints, in order. For an export this needs no torch."""
    metadata = runtime.metadata
    statistics = _get_model_statistics(metadata)
    properties = {
        "architecture": statistics["architecture"],
        "image_size": metadata.image_size,
        "classes": len(metadata.class_names),
    }
    if is_trained:
        properties["class_names"] = metadata.class_names
        properties["confidence"] = round(metadata.confidence, 4)
        properties["thresholds"] = [
            round(class_threshold.threshold, 4) for class_threshold in metadata.class_thresholds
        ]
    if metadata.tile_size:
        properties["tile_size"] = metadata.tile_size
    if metadata.second_look:
        properties["second_look"] = True
    if metadata.single_pass_thresholds:
        properties["single_pass_thresholds"] = to_threshold_array(metadata.single_pass_thresholds).round(4).tolist()
    return properties | statistics | {"runtime": runtime.description, "latency_ms": _measure_latency(runtime)}


def _get_model_statistics(metadata: ModelMetadata) -> dict[str, Any]:
    if metadata.export:
        return {name: value for name, value in metadata.export.items() if name != probe.PROBE_KEY}

    from sa_yolo.models.inference_wrapper import compute_model_statistics

    return compute_model_statistics(ModelSpec(**metadata.spec), len(metadata.class_names), metadata.image_size)


def _measure_latency(runtime: Runtime) -> float:
    """Return the median latency for one image in milliseconds, after a warm-up call."""
    size = runtime.metadata.image_size
    images = np.random.default_rng(0).integers(256, size=(1, size, size, 3), dtype=np.uint8)
    runtime(images)
    seconds: list[float] = []
    for _ in range(_MAX_CALL_COUNT):
        started = time.perf_counter()
        runtime(images)
        seconds.append(time.perf_counter() - started)
        if len(seconds) >= _MIN_CALL_COUNT and sum(seconds) >= _TIMING_SECONDS:
            break
    return round(float(np.median(seconds)) * 1000, 2)
