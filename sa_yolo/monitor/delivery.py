"""Run the configured sinks on the outbox."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from sa_yolo.core.errors import UserError
from sa_yolo.monitor.config import WatchConfig
from sa_yolo.monitor.database import connect_register
from sa_yolo.monitor.outbox import count_pending_messages, subscribe_sinks
from sa_yolo.monitor.sinks.base import EventSink
from sa_yolo.monitor.sinks.jsonl import JsonLinesSink
from sa_yolo.monitor.sinks.webhook import WebhookSink, load_signing_key
from sa_yolo.monitor.sinks.worker import DeliveryWorker

_SHUTDOWN_SECONDS = 5.0  # for the last attempt of a service. What remains is sent at the next start

logger = logging.getLogger(__name__)


@contextmanager
def deliver_events(config: WatchConfig) -> Iterator[None]:
    """Deliver the outbox of `config.out` in the background within the block, and flush it afterwards.

    Raises:
        UserError: With `config.once`, if a receiver is unavailable when the block ends.
    """
    workers = [DeliveryWorker(sink, config.out) for sink in _create_sinks(config)]
    sink_names = [worker.sink.name for worker in workers]
    with closing(connect_register(config.out)) as connection:
        subscribe_sinks(connection, sink_names)
        for name, count in count_pending_messages(connection).items():
            if name not in sink_names:
                logger.warning("%d event(s) stay in the outbox until --%s is set again.", count, name)
        for worker in workers:
            worker.start()
        should_drain = False
        try:
            yield
            should_drain = config.once
        finally:
            for worker in workers:
                worker.request_stop(should_drain)
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            for worker in workers:
                worker.join(None if should_drain else max(deadline - time.monotonic(), 0))
        counts = count_pending_messages(connection)
    failures = [
        f"{counts[worker.sink.name]} event(s) could not be delivered to {worker.sink.label} ({worker.error})."
        for worker in workers
        if worker.error and worker.sink.name in counts
    ]
    if failures and config.once:
        raise UserError(f"{' '.join(failures)} They stay in the outbox: check the receiver, and run the command again.")


def _create_sinks(config: WatchConfig) -> list[EventSink]:
    sinks: list[EventSink] = [JsonLinesSink(config.out)]
    if config.webhook:
        sinks.append(WebhookSink(config.webhook, load_signing_key(config.out)))
    if config.mqtt:
        from sa_yolo.monitor.sinks.mqtt import MqttSink

        sinks.append(MqttSink(config.mqtt))
    return sinks
