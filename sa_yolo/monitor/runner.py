"""`sa-yolo watch`: connect the sources, the model and the sinks."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.inference.detector import load
from sa_yolo.inference.pipeline import InferencePipeline
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inference.runtimes import compute_model_hash
from sa_yolo.inspection.notes import format_thresholds
from sa_yolo.monitor.config import WatchConfig
from sa_yolo.monitor.delivery import deliver_events
from sa_yolo.monitor.sources.scheduler import iterate_captures
from sa_yolo.monitor.watcher import WatchModel, open_watcher

_logger = logging.getLogger(__name__)


def run_watch(config: WatchConfig, model: WatchModel | None = None) -> None:
    """Process the cameras' images until SIGTERM or SIGINT or, with `config.once`, until none is new.

    Args:
        config: The cameras, the output directory and the sinks.
        model: Replaces the model at `config.model`.
    """
    with (
        open_watcher(config, partial(load_watch_model, config) if model is None else lambda: model) as watcher,
        _stop_on_signal() as stop_event,
        deliver_events(config),
        closing(iterate_captures(config, stop_event)) as captures,
    ):
        for capture in captures:
            watcher.process_capture(capture)


def load_watch_model(config: WatchConfig) -> WatchModel:
    """Load `config.model` with the predictor that `predict` uses."""
    detector = load(config.model, config.device)
    conf = {} if config.conf is None else dict.fromkeys(detector.class_names, config.conf)
    conf |= config.class_conf
    predictor = detector.create_predictor(conf, None, config.tile, config.tile_size, MAX_DETECTIONS)
    for warning in detector.list_warnings(conf, predictor.tile_size):
        _logger.warning("%s", warning)
    pipeline = InferencePipeline(detector.runtime, predictor)

    def detect_objects(pixels: np.ndarray) -> Prediction:
        (prediction,) = pipeline.iterate_results(pixels)
        assert isinstance(prediction, Prediction)
        return prediction

    digest = compute_model_hash(config.model)
    facts = {"Thresholds": format_thresholds(detector.thresholds | conf), "Model": config.model.name}
    equipment = detector.runtime.metadata.equipment
    return WatchModel(detect_objects, detector.class_names, equipment, digest, facts | {"Model SHA-256": digest})


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM or SIGINT sets. A second signal has its usual effect."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if is_main_thread}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        restore_handlers()
        threading.Thread(target=stop_event.set).start()  # the interrupted thread may hold the event's lock

    for number in handlers:
        signal.signal(number, request_stop)
    try:
        yield stop_event
    finally:
        restore_handlers()
