"""A synthetic site, with a detector that reports the ground truth unless a test says otherwise."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from benchmarks.monitor.simulation import (
    Conditions,
    DetectorErrors,
    SimulatedCamera,
    Stain,
    create_background,
    create_capture,
    simulate_detections,
)
from sa_yolo.core.instances import Instances
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.watcher import WatchModel, open_watcher

WIDTH, HEIGHT = 320, 240
STAIN = Stain.from_ellipse((110, 130), 26, np.random.default_rng(0))
OTHER_STAIN = Stain.from_ellipse((240, 110), 20, np.random.default_rng(1))
CALM = Conditions(light_step=0.02, noise=2, shake=0.002, passer_rate=0, shadow_rate=0)
PLAIN_FLOOR = np.full((HEIGHT, WIDTH, 3), (150, 140, 125), np.uint8)
_NO_ERRORS = DetectorErrors(0, 0, 0, 0)


@cache
def get_background(seed=0, width=WIDTH):
    return create_background(width, HEIGHT, seed)


def blur_image(pixels):
    return cv2.GaussianBlur(pixels, (0, 0), 3)


class Site(ExitStack):
    """One camera and its watcher. `events` has every event so far."""

    def __init__(self, directory, background=None, has_masks=False, **camera_options):
        super().__init__()
        self.directory = Path(directory)
        self.camera = SimulatedCamera(get_background() if background is None else background, 0, CALM)
        self.config = WatchConfig(Path(), self.directory, (CameraConfig("yard", "test", **camera_options),))
        self.has_masks = has_masks
        self.events = []
        self.image_count = 0
        self._detections = Instances.create_empty()
        self.restart()

    def restart(self):
        self.close()
        model = WatchModel(lambda _: self._detections, ["oil", "insulator"], ["insulator"])
        self.watcher = self.enter_context(open_watcher(self.config, lambda: model))

    def show(self, count, *stains, is_detected=True, obstacle=None, distort=None, label=0, **capture_fields):
        """Process `count` images of `stains`, and return the types of their events."""
        types = []
        for _ in range(count):
            rendering = self.camera.render_image(stains, obstacle)
            detections = simulate_detections(rendering, _NO_ERRORS, np.random.default_rng(0), self.has_masks)
            detections.labels[:] = label
            self._detections = detections if is_detected else Instances.create_empty()
            pixels = distort(rendering.pixels) if distort else rendering.pixels
            types += self.send(replace(create_capture("yard", pixels, self.image_count), **capture_fields))
        return types

    def send(self, capture):
        self.image_count += 1
        events = self.watcher.process_capture(capture)
        self.events += events
        return [event.type for event in events]
