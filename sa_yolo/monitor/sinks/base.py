"""The interface of a sink."""

from abc import ABC, abstractmethod

from sa_yolo.monitor.outbox import OutboxMessage

TIMEOUT_SECONDS = 15.0  # for a receiver's acknowledgement


class DeliveryError(Exception):
    """The receiver is unavailable. The message contains no secret."""


class RejectionError(DeliveryError):
    """The receiver answered with an error, which may be specific to this event.

    Attributes:
        is_permanent: Whether the answer blames the event's content.
    """

    def __init__(self, message: str, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.is_permanent = is_permanent


class EventSink(ABC):
    """A destination of events. One thread uses it.

    Attributes:
        name: The key of its queue in the outbox. It omits the URL, so that a corrected URL receives the backlog.
        label: Identifies it in messages, without secrets.
    """

    name: str
    label: str

    @abstractmethod
    def send_message(self, message: OutboxMessage) -> None:
        """Return once the receiver has acknowledged `message`, or raise DeliveryError."""

    def close(self) -> None:  # noqa: B027
        """Release the connection, if there is one. The next `send_message` reconnects."""
