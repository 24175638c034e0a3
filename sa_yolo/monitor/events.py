"""The event that `watch` sends to its sinks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

EVENT_FORMAT_VERSION = 1

EventType = Literal["defect.new", "defect.grown", "defect.cleared", "camera.unusable", "camera.restored"]


@dataclass(frozen=True)
class AlarmEvent:
    """A confirmed change of a defect or a camera.

    Attributes:
        id: Unique, and the same in every delivery attempt. ASCII without a dot, because the signature includes it.
        time: The capture time of the image that confirmed the change, with a time zone.
        fields: Further JSON-serializable top-level fields.
    """

    id: str
    type: EventType
    time: datetime
    camera: str
    defect_id: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """Return the event as one line of ASCII JSON."""
        time = self.time.astimezone(UTC).isoformat(timespec="seconds")
        content = {"id": self.id, "type": self.type, "time": time, "camera": self.camera}
        if self.defect_id is not None:
            content["defect_id"] = self.defect_id
        return json.dumps({**content, **self.fields, "format_version": EVENT_FORMAT_VERSION}, allow_nan=False)
