"""Synthetic uploads, and a detector without a network, for the benchmarks that run `watch` on directories."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.monitor.simulation import START_TIME, Conditions, SimulatedCamera, Stain
from sa_yolo.core.instances import Instances
from sa_yolo.monitor.sinks.jsonl import FILE_NAME
from sa_yolo.monitor.tracking.frames import encode_jpeg
from sa_yolo.monitor.watcher import WatchModel

_STAIN_TRANSMITTANCE = (0.8, 0.25, 0.25)
_MIN_REDNESS = 50
_MIN_AREA = 30


def detect_red_stains(pixels: np.ndarray) -> Instances:
    mask = cv2.subtract(pixels[..., 0], pixels[..., 1]) > _MIN_REDNESS
    components = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:].tolist()
    return Instances.from_table([(x, y, x + w, y + h, 0.9, 0) for x, y, w, h, area in components if area >= _MIN_AREA])


THRESHOLD_MODEL = WatchModel(detect_red_stains, ["stain"])


def iterate_cycle(background: np.ndarray, stage_lengths: Sequence[int], seed: int) -> Iterator[bytes]:
    """Yield JPEGs without a stain, with one, with it grown, without it again, and then black ones."""
    size = np.array(background.shape[1::-1])
    ring = Stain.from_ellipse(size / 2, size[0] / 10, np.random.default_rng(seed)).ring
    stain = Stain(ring, _STAIN_TRANSMITTANCE)
    camera = SimulatedCamera(background, seed, Conditions(light_step=0.02, passer_rate=0))
    stages = (([], 1), ([stain], 1), ([stain.scale_area(1.6)], 1), ([], 1), ([], 50))
    for (stains, attenuation), length in zip(stages, stage_lengths, strict=True):
        for _ in range(length):
            yield encode_jpeg(camera.render_image(stains).pixels // attenuation)


def write_upload(directory: Path, index: int, content: bytes) -> Path:
    """Write the image of minute `index`."""
    directory.mkdir(parents=True, exist_ok=True)
    partial_path = directory.with_name(f"{directory.name}.partial")
    partial_path.write_bytes(content)
    os.utime(partial_path, (START_TIME.timestamp() + 60 * index,) * 2)
    return partial_path.replace(directory / f"{index:07}.jpg")


def read_events(directory: Path) -> list[dict]:
    return [json.loads(line) for line in (directory / FILE_NAME).read_text().splitlines()]
