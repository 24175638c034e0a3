"""Untrained sa_yolo and baseline models, for timing."""

from pathlib import Path
from typing import Any

import numpy as np

import sa_yolo
from benchmarks.harness import inputs
from benchmarks.harness.timer import Timer
from benchmarks.harness.worker import run_in_worker


def write_checkpoint(directory: Path, arch: str, size: int, masks: bool = False) -> Path:
    """Write an untrained sa_yolo checkpoint with an input size of `size` px."""
    from sa_yolo.core.metadata import ModelMetadata
    from sa_yolo.models.checkpoint import Checkpoint

    network = sa_yolo.build_model(arch, len(inputs.CLASSES), masks=masks)
    _calibrate_statistics(network, size)
    metadata = ModelMetadata(network.spec.as_dict(), inputs.CLASSES, size, padding=network.padding)
    path = directory / f"{arch}.ckpt"
    Checkpoint(path, metadata, network.state_dict()).save_weights(path)
    return path


def write_baseline_checkpoint(directory: Path, arch: str, size: int) -> Path:
    """Write an untrained Ultralytics checkpoint."""
    path = directory / "baseline.pt"
    run_in_worker(write_baseline_checkpoint_in_worker, {"path": path, "arch": arch, "size": size})
    return path


def write_baseline_checkpoint_in_worker(timer: Timer, path: str, arch: str, size: int) -> None:
    """The worker function of `write_baseline_checkpoint`."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    model = YOLO(f"{arch}.yaml")
    model.model = DetectionModel(f"{arch}.yaml", nc=len(inputs.CLASSES), verbose=False)
    model.model.names = dict(enumerate(inputs.CLASSES))
    model.ckpt = {}
    _calibrate_statistics(model.model, size)
    model.save(path)


def _calibrate_statistics(network: Any, size: int) -> None:
    """Without real statistics, activations decay to denormal numbers, which are slow on a CPU."""
    import torch

    from sa_yolo.models.detection_model import calibrate_batch_norm

    images = np.stack(list(inputs.generate_synthetic_images(size, size, 4)))
    calibrate_batch_norm(network, torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
