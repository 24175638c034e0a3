"""Run each camera's source on its own thread, so that a slow or dead camera delays no other."""

import logging
import queue
import threading
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.database import connect_register
from sa_yolo.monitor.sources.captures import Capture, CapturedImage, Unreachable
from sa_yolo.monitor.sources.channel import SourceChannel, Submission
from sa_yolo.monitor.sources.directory import DirectorySource
from sa_yolo.monitor.sources.network import run_network_source

_POLL_SECONDS = 0.2
_IO_TIMEOUT_SECONDS = 180.0
_STAGGER_SECONDS = 0.5  # between the first requests to successive URLs

logger = logging.getLogger(__name__)


def iterate_captures(config: WatchConfig, stop_event: threading.Event) -> Generator[Capture, None, None]:
    """Yield the captures of all cameras, round-robin, until `stop_event` is set or `config.once` is complete.

    The caller commits `save_cursor` for each capture before it requests the next.
    """
    image_count = 0
    failing_names: set[str] = set()
    with closing(_run_sources(config, stop_event)) as captures:
        for capture in captures:
            if isinstance(capture, CapturedImage):
                image_count += 1
                failing_names.discard(capture.camera)
            elif capture.camera not in failing_names:  # an event follows only if the failure persists
                failing_names.add(capture.camera)
                logger.warning("No image from camera %s: %s.", capture.camera, capture.detail)
            yield capture
    logger.info("Processed %d new image(s) from %d camera(s).", image_count, len(config.cameras))


def _run_sources(config: WatchConfig, stop_event: threading.Event) -> Generator[Capture, None, None]:
    submissions: queue.SimpleQueue[Submission | Exception | str] = queue.SimpleQueue()  # a name ends its source
    channel = SourceChannel(submissions)

    def run_source(camera: CameraConfig, index: int) -> None:
        try:
            if isinstance(camera.source, Path):
                with closing(connect_register(config.out)) as connection:
                    DirectorySource(camera, channel, connection).run_polling(config.once)
            else:
                run_network_source(camera, channel, config.once, 0 if config.once else index * _STAGGER_SECONDS)
            submissions.put(camera.name)
        except Exception as error:  # re-raised on the consumer's thread, so that no camera stops unnoticed
            submissions.put(error)

    for index, camera in enumerate(config.cameras):
        threading.Thread(target=run_source, args=(camera, index), name=f"source-{camera.name}", daemon=True).start()
    active_names = {camera.name for camera in config.cameras}
    try:
        while active_names and not stop_event.is_set():
            for name, start_time in channel.io_start_times.copy().items():
                if time.monotonic() - start_time > _IO_TIMEOUT_SECONDS:
                    channel.io_start_times.pop(name, None)
                    yield Unreachable(name, "the directory's file system does not respond", is_final=True)
                    if config.once:
                        active_names.discard(name)
            try:
                submission = submissions.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(submission, str):
                active_names.discard(submission)
            elif isinstance(submission, Exception):
                raise submission
            else:
                yield from _resolve_submission(submission)
    finally:
        channel.stop_event.set()


def _resolve_submission(submission: Submission) -> Generator[Capture, None, None]:
    try:
        capture = submission.build_capture()
    except UserError as error:
        submission.result.set_exception(error)
        return
    yield capture
    submission.result.set_result(None)
