"""Deliver one sink's queue, in order, with exponential backoff and a dead-letter queue."""

import json
import logging
import sqlite3
import threading
import time
from contextlib import closing, suppress
from itertools import islice, takewhile
from pathlib import Path

from sa_yolo.core.logs import TO_STDOUT
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.monitor import outbox
from sa_yolo.monitor.database import connect_register
from sa_yolo.monitor.sinks.base import DeliveryError, EventSink, RejectionError

_POLL_SECONDS = 0.2
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
_MAX_REJECTIONS = 6  # of the oldest message, before later messages are tried
_DEFERRED_RETRY_SECONDS = 3600.0
_DRAIN_SECONDS = 10.0  # for how long a draining worker retries a receiver that keeps failing

logger = logging.getLogger(__name__)


class DeliveryWorker(threading.Thread):
    """The thread of one sink, so that a receiver's outage delays no other sink.

    Attributes:
        error: The cause of the last failure, or None if the last attempt emptied the queue.
    """

    def __init__(self, sink: EventSink, directory: Path) -> None:
        super().__init__(name=f"sink-{sink.name}", daemon=True)
        self.sink = sink
        self.error: str | None = None
        self._directory = directory
        self._stop_event = threading.Event()
        self._retry_seconds = 0.0  # after a stop request
        self._deferred_retry_time = 0.0  # from time.monotonic
        self._connection: sqlite3.Connection

    def request_stop(self, should_drain: bool) -> None:
        """Stop after one more attempt or, with `should_drain`, once the queue is empty or the retries have failed."""
        self._retry_seconds = _DRAIN_SECONDS if should_drain else 0.0
        self._stop_event.set()

    def run(self) -> None:
        with closing(connect_register(self._directory)) as self._connection:
            backoff_seconds = _INITIAL_BACKOFF_SECONDS
            while not self._stop_event.is_set():
                last_sequence = outbox.read_last_sequence(self._connection)
                error = self._attempt_delivery()
                if error is None:
                    backoff_seconds = _INITIAL_BACKOFF_SECONDS
                    self._stop_event.wait(_POLL_SECONDS)
                    continue
                retry_time = time.monotonic() + backoff_seconds
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                while time.monotonic() < retry_time and not self._stop_event.wait(_POLL_SECONDS):
                    is_permanent = isinstance(error, RejectionError) and error.is_permanent
                    if is_permanent and outbox.read_last_sequence(self._connection) > last_sequence:
                        break  # the receiver is up, and may accept the new event
            self._drain_queue()

    def _drain_queue(self) -> None:
        deadline = time.monotonic() + self._retry_seconds
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while self._attempt_delivery() and time.monotonic() + backoff_seconds < deadline:
            time.sleep(backoff_seconds)
            backoff_seconds *= 2

    def _attempt_delivery(self) -> Exception | None:
        """Send what is due, and return the error that ended the attempt, if any."""
        try:
            with closing(self.sink):
                self._retry_deferred_messages()
                self._send_queue()
        except Exception as error:  # the thread must survive, or later alarms would stop unnoticed
            # A library's message may contain the URL.
            cause = str(error) if isinstance(error, DeliveryError | sqlite3.Error) else type(error).__name__
            if cause != self.error:
                logger.warning("Cannot deliver to %s (%s). Its events stay in the outbox.", self.sink.label, cause)
            self.error = cause
            return error
        if self.error:
            logger.info("Delivery to %s has resumed.", self.sink.label)
        self.error = None
        return None

    def _send_queue(self) -> None:
        while message := next(outbox.iterate_messages(self._connection, self.sink.name), None):
            try:
                self._send_message(message)
            except RejectionError as error:
                is_suspect = error.is_permanent or message.rejection_count + 1 >= _MAX_REJECTIONS
                if not (is_suspect and self._isolate_rejected_messages()):
                    raise

    def _isolate_rejected_messages(self) -> bool:
        """Defer the leading messages if the receiver rejects them but accepts a later one. Return whether it did.

        A receiver that rejects every message has an outage, and the queue keeps its order.
        """
        for later_message in islice(outbox.iterate_messages(self._connection, self.sink.name), 1, None):
            with suppress(RejectionError):
                self._send_message(later_message)
                break
        else:
            return False
        messages = outbox.iterate_messages(self._connection, self.sink.name)
        for message in takewhile(lambda message: message.sequence < later_message.sequence, messages):
            self._send_or_defer(message)
        return True

    def _retry_deferred_messages(self) -> None:
        if time.monotonic() >= self._deferred_retry_time:
            # Set first, so that a deferred message on which the receiver hangs cannot block the queue.
            self._deferred_retry_time = time.monotonic() + _DEFERRED_RETRY_SECONDS
            for message in outbox.iterate_messages(self._connection, self.sink.name, is_deferred=True):
                self._send_or_defer(message)

    def _send_or_defer(self, message: outbox.OutboxMessage) -> None:
        try:
            self._send_message(message)
        except RejectionError as error:
            outbox.defer_message(self._connection, self.sink.name, message.sequence)
            logger.warning(
                "Event %s was rejected by %s (%s). It stays in the outbox, and is retried hourly and at each start.",
                *(message.id, self.sink.label, error),
            )

    def _send_message(self, message: outbox.OutboxMessage) -> None:
        try:
            self.sink.send_message(message)
        except RejectionError:
            outbox.record_rejection(self._connection, self.sink.name, message.sequence)
            raise
        outbox.record_delivery(self._connection, self.sink.name, message.sequence)
        if self.sink.name == outbox.FILE_SINK_NAME:  # the one sink that every run has
            logger.info("%s", _format_event(json.loads(message.body)), extra=TO_STDOUT)


def _format_event(event: dict[str, object]) -> str:
    keys = ("time", "camera", "type", "defect_id", "class", "reason", "detail")
    return escape_control_characters("  ".join(str(event[key]) for key in keys if event.get(key)))
