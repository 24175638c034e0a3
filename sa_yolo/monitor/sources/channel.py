"""The connection between the sources' threads and their consumer."""

import hashlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from typing import NamedTuple

import numpy as np

from sa_yolo.io.images import decode_image
from sa_yolo.monitor.sources.captures import Capture, CapturedImage, DirectoryCursor

MAX_IMAGE_BYTES = 64 * 2**20
OVERSIZED_MESSAGE = f"the image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB"


class Submission(NamedTuple):
    """A capture that waits for the consumer, which calls `build_capture` and then resolves `result`."""

    build_capture: Callable[[], Capture]
    result: Future[None]


class SourceChannel:
    """Allows one submission per source at a time, which bounds memory and makes the consumer round-robin.

    Attributes:
        stop_event: Set when the sources must return.
        io_start_times: By camera, when the file system operation in progress began, from `time.monotonic`. Such an
            operation has no timeout, and blocks for as long as a network share is down.
    """

    def __init__(self, submissions: queue.SimpleQueue[Submission | Exception | str]) -> None:
        self._submissions = submissions
        self.stop_event = threading.Event()
        self.io_start_times: dict[str, float] = {}

    def submit_capture(self, build_capture: Callable[[], Capture]) -> None:
        """Block until the consumer has committed the capture, or has stopped.

        Args:
            build_capture: Runs on the consumer's thread, so that only one decoded image is in memory.

        Raises:
            UserError: If `build_capture` raised it, because the image cannot be decoded.
        """
        submission = Submission(build_capture, Future())
        self._submissions.put(submission)
        while not self.stop_event.is_set():
            try:
                return submission.result.result(timeout=1)
            except TimeoutError:
                continue
        return None


def build_image(
    camera: str,
    time: datetime,
    content: bytes | np.ndarray,
    source: str,
    is_late: bool = False,
    cursor: DirectoryCursor | None = None,
) -> CapturedImage:
    """Build a capture from an encoded file, or from a frame's pixels."""
    digest = compute_digest(content)
    if isinstance(content, bytes):
        return CapturedImage(camera, time, decode_image(content), content, digest, source, is_late, cursor)
    return CapturedImage(camera, time, content, None, digest, source)


def compute_digest(content: bytes | np.ndarray) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else content.data).hexdigest()
