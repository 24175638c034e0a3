"""Turn captures into events: one transaction per capture, in a locked output directory."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import serialize_polygons
from sa_yolo.inference import records
from sa_yolo.inspection.register.cameras import is_watch_directory
from sa_yolo.io import files
from sa_yolo.monitor.camera import CameraMonitor
from sa_yolo.monitor.config import WatchConfig
from sa_yolo.monitor.database import write_transaction
from sa_yolo.monitor.decisions import DecisionImporter
from sa_yolo.monitor.events import AlarmEvent
from sa_yolo.monitor.evidence import IMAGES_DIRECTORY
from sa_yolo.monitor.register import WatchRegister, open_watch_register
from sa_yolo.monitor.retention import apply_retention
from sa_yolo.monitor.sources.captures import Capture, CapturedImage, Unreachable
from sa_yolo.monitor.sources.cursors import save_cursor
from sa_yolo.monitor.tracking.tracks import Detection
from sa_yolo.reports import builder

_logger = logging.getLogger(__name__)

_LOCK_FILE_NAME = ".watch.lock"  # reports take the directory's usual lock
_RETENTION_INTERVAL_SECONDS = 3600


@dataclass(frozen=True)
class WatchModel:
    """A detector.

    Args:
        detect: Returns the detections in a uint8 RGB image.
        digest: The hash of the model's file.
        facts: Its description in a report.
    """

    detect: Callable[[np.ndarray], Instances]
    class_names: Sequence[str]
    equipment: Sequence[str] = ()
    digest: str | None = None
    facts: dict[str, str] = field(default_factory=dict)


class Watcher:
    """Create one with `open_watcher`."""

    def __init__(self, config: WatchConfig, model: WatchModel, register: WatchRegister) -> None:
        self._config = config
        self._model = model
        self._register = register
        self._cameras = {camera.name: CameraMonitor(camera, register, model.digest) for camera in config.cameras}
        self._decisions = DecisionImporter(register)
        with write_transaction(register.database):
            register.set_model(model.class_names, model.equipment, model.facts)
        self._apply_retention()

    def process_capture(self, capture: Capture) -> list[AlarmEvent]:
        """Store the capture's effects together with its cursor, and return the events that were enqueued."""
        self._decisions.import_decisions()
        try:
            detections = self._detect_objects(capture.pixels) if isinstance(capture, CapturedImage) else []
            events = self._commit_result(capture, capture, detections)
        except (OSError, sqlite3.Error):  # the image is not at fault, and must be processed again
            raise
        except Exception as error:  # otherwise one image would stop every camera, and again after each restart
            detail = f"cannot process the image ({error})"
            _logger.warning("Camera %s: %s.", capture.camera, detail, exc_info=not isinstance(error, UserError))
            events = self._commit_result(capture, Unreachable(capture.camera, detail, time=capture.time), [])
        if time.monotonic() >= self._next_retention_time:
            self._apply_retention()
        return events

    def _commit_result(self, capture: Capture, result: Capture, detections: list[Detection]) -> list[AlarmEvent]:
        with write_transaction(self._register.database):
            save_cursor(self._register.database, capture)
            return self._cameras[capture.camera].process_capture(result, detections)

    def _detect_objects(self, pixels: np.ndarray) -> list[Detection]:
        instances = self._model.detect(pixels)
        boxes = instances.boxes.astype(float).round(2).tolist()
        rows = zip(instances.labels.tolist(), instances.scores.tolist(), boxes, instances.polygons, strict=True)
        return [
            Detection(
                self._model.class_names[label], round(score, 5), box, serialize_polygons(rings) if rings else None
            )
            for label, score, box, rings in rows
        ]

    def _apply_retention(self) -> None:
        apply_retention(self._register, self._config.retention_days, datetime.now(UTC))
        self._next_retention_time = time.monotonic() + _RETENTION_INTERVAL_SECONDS


@contextmanager
def open_watcher(config: WatchConfig, load_model: Callable[[], WatchModel]) -> Iterator[Watcher]:
    """Lock `config.out` and open its register. The model is loaded only if the directory is available."""
    _check_directory(config)
    files.create_output_directory(config.out)
    with files.hold_lock(config.out, _LOCK_FILE_NAME):
        model = load_model()
        with open_watch_register(config.out) as register:
            yield Watcher(config, model, register)


def _check_directory(config: WatchConfig) -> None:
    sources = [camera.source for camera in config.cameras if isinstance(camera.source, Path)]
    protected_names = (*builder.FILE_NAMES, records.JSON_FILE, IMAGES_DIRECTORY)
    files.check_output_directory(config.out, () if is_watch_directory(config.out) else protected_names, sources)
    for source in sources:
        if source.resolve().is_relative_to((config.out / IMAGES_DIRECTORY).resolve()):
            raise UserError(
                f"The source {source} is where --out {config.out} keeps its evidence. Choose another --out."
            )
