"""Confirm over several images that a camera has become unusable, or is restored."""

from dataclasses import dataclass, field

from sa_yolo.inspection.register.cameras import UnusableReason
from sa_yolo.monitor.events import EventType

CONFIRMATION_COUNT = 3  # consecutive unusable images
_RESTORATION_COUNT = 2  # consecutive usable ones
_FROZEN_REPEAT_COUNT = 2  # repeats of one image after which each further one is unusable


@dataclass
class CameraHealth:
    """A camera's confirmed state.

    Args:
        reason: Why it is unusable, or None.
        reported_reasons: Those that have raised an event since it was last usable.
        recent_reasons: The result for each of the last few images.
        checksum: Of the previous image.
        repeat_count: The number of consecutive images that equalled their predecessor.
    """

    reason: UnusableReason | None = None
    reported_reasons: list[UnusableReason] = field(default_factory=list)
    recent_reasons: list[UnusableReason | None] = field(default_factory=list)
    checksum: int | None = None
    repeat_count: int = 0

    @property
    def is_frozen(self) -> bool:
        return self.repeat_count >= _FROZEN_REPEAT_COUNT

    def record_checksum(self, checksum: int) -> None:
        self.repeat_count = self.repeat_count + 1 if checksum == self.checksum else 0
        self.checksum = checksum

    def record_result(self, reason: UnusableReason | None, is_confirmed: bool = False) -> EventType | None:
        """Add one image's result, and return the event that it raises. Each reason raises one per outage."""
        recent = [reason] * CONFIRMATION_COUNT if is_confirmed else [*self.recent_reasons, reason]
        self.recent_reasons = recent = recent[-CONFIRMATION_COUNT:]
        if self.reason and not any(recent[-_RESTORATION_COUNT:]):
            self.reason, self.reported_reasons = None, []
            return "camera.restored"
        is_persistent = recent.count(reason) == CONFIRMATION_COUNT if self.reason else all(recent)
        if reason and len(recent) == CONFIRMATION_COUNT and is_persistent:
            self.reason = reason
            if reason not in self.reported_reasons:
                self.reported_reasons.append(reason)
                return "camera.unusable"
        return None
