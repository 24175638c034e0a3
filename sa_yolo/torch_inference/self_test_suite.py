"""The inference self-test: the device engine against the host engine, on an architecture with random weights."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.settings import LossGains
from sa_yolo.core.boxes import compute_areas, compute_pairwise_iou
from sa_yolo.core.instances import Instances
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.core.polygons import convert_to_geometry
from sa_yolo.inference.predictor import Predictor
from sa_yolo.losses.terms import UNSCALED_PROGRESS, Targets
from sa_yolo.models.detection_model import DetectionModel, calibrate_batch_norm
from sa_yolo.models.factory import build_from_spec
from sa_yolo.system import hardware
from sa_yolo.system.self_test import SelfTestMeasurement
from sa_yolo.torch_inference.engine import DeviceEngine
from sa_yolo.torch_inference.graphs import SharedGraphRunner
from sa_yolo.torch_inference.runtime import TorchRuntime

_TOLERANCE = 0.05  # the fraction of detections without a counterpart
_LOSS_TOLERANCE = 0.001  # relative
_MIN_SCORE = 0.001  # below the initial class prior of every head, so that random weights give detections
_MAX_DETECTIONS = 20
_MIN_IOU = 0.9
_MAX_RELATIVE_SCORE_ERROR = 0.05
_MAX_MASK_ERROR = 0.1  # the area that only one of two masks covers, as a fraction of the box's


def measure_paths(device: torch.device, spec: dict[str, Any], image_size: int = 256) -> Iterator[SelfTestMeasurement]:
    """Yield one measurement over whole images, TTA and tiles, and one of validation if the loss can be captured.

    Every batch holds two square inputs or one, because each new shape costs cuDNN a search for its kernels.
    """
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    def create_image(side: int) -> np.ndarray:
        return cv2.resize(rng.integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8), (side, side))

    network = build_from_spec(ModelSpec(**spec), 2)
    calibration_images = np.stack([create_image(image_size) for _ in range(4)])
    calibrate_batch_norm(network, torch.from_numpy(calibration_images).permute(0, 3, 1, 2) / 255)
    unfused_network = copy.deepcopy(network)
    metadata = ModelMetadata(spec, ["a", "b"], image_size, padding=network.padding)
    runtime = TorchRuntime(network, metadata, str(device))
    engine = DeviceEngine(runtime.network, runtime.device)
    untiled = Predictor.from_metadata(runtime.engine, metadata, 2, _MIN_SCORE, max_detections=_MAX_DETECTIONS)
    cases = [(untiled, 1), (replace(untiled, uses_tta=True), 1), (replace(untiled, tile_size=image_size), 1.5)]

    errors = []
    seconds = np.zeros(2)
    for baseline, scale in cases:
        fast = replace(baseline, network=engine)
        side = round(scale * image_size)
        for _ in range(3):  # the eager warm-up, the capture, and a replay, each on a new image
            prepared_images = [baseline.prepare_array(metadata.create_letterbox(side, side), create_image(side))]
            errors.append(measure_mismatch(*baseline(prepared_images), *fast(prepared_images)))
        seconds += [
            hardware.measure_seconds(partial(predictor, prepared_images), device, 2) for predictor in (baseline, fast)
        ]
    yield SelfTestMeasurement(max(errors), _TOLERANCE, *seconds.tolist())
    if network.spec.has_fixed_shapes:
        yield _measure_validation(unfused_network, runtime.device, runtime.dtype, image_size)


def _measure_validation(
    network: DetectionModel, device: torch.device, dtype: torch.dtype, image_size: int
) -> SelfTestMeasurement:
    """Compare the loss of the unfused network under autocast, which validation during training adds to the graph."""
    layout = hardware.select_memory_format(device.type, dtype != torch.float32)
    network.eval().to(device).to(memory_format=layout)

    @torch.no_grad()
    def compute_losses(images: Tensor, boxes: Tensor, labels: Tensor) -> list[Tensor]:
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            terms = network.compute_losses(images, Targets(boxes, labels, UNSCALED_PROGRESS), LossGains())
        return [torch.stack(list(terms.values()))]

    graphs = SharedGraphRunner(compute_losses, device)

    def replay(*batch: Tensor) -> Tensor:
        with graphs.run(*batch) as (losses,):
            return losses.clone()

    errors = []
    for _ in range(3):
        images = torch.rand(1, 3, image_size, image_size).to(device, memory_format=layout)
        corners, sizes = torch.rand(2, 1, 8, 2, device=device) * image_size / 2
        batch = (images, torch.cat([corners, corners + sizes + 4], 2), torch.randint(2, (1, 8), device=device))
        (expected,) = compute_losses(*batch)
        errors.append((replay(*batch) - expected).norm() / expected.norm())
    seconds = [hardware.measure_seconds(partial(function, *batch), device, 2) for function in (compute_losses, replay)]
    return SelfTestMeasurement(torch.stack(errors).max().item(), _LOSS_TOLERANCE, *seconds)


def measure_mismatch(expected: Instances, actual: Instances) -> float:
    """Return the fraction of both sides' detections that have no counterpart, or 1 if there are none to compare."""
    is_match = (compute_pairwise_iou(expected.boxes, actual.boxes) > _MIN_IOU) & (
        expected.labels[:, None] == actual.labels
    )
    is_match &= np.isclose(actual.scores, expected.scores[:, None], _MAX_RELATIVE_SCORE_ERROR, 0)
    for row, column in np.argwhere(is_match):
        if expected.polygons[row] or actual.polygons[column]:
            first, second = (
                convert_to_geometry(rings or []) for rings in (expected.polygons[row], actual.polygons[column])
            )
            is_match[row, column] = (first ^ second).area <= _MAX_MASK_ERROR * compute_areas(expected.boxes[row])
    match_count = int(is_match.any(0).sum() + is_match.any(1).sum())
    return 1 - match_count / max(1, len(expected) + len(actual))
