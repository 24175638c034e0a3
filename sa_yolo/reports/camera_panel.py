"""The data of the camera panel, which the report and `review` show for an output directory of `watch`."""

import base64
from pathlib import Path
from typing import Any

from sa_yolo.inspection.register.cameras import read_camera_statuses


def serialize_camera_statuses(directory: Path | None) -> list[dict[str, Any]]:
    """Return the cameras of `directory`, unusable ones first, each with its latest image as a data URL."""
    statuses = read_camera_statuses(directory) if directory else []
    return [
        status._asdict()
        | {"image": status.image and f"data:image/jpeg;base64,{base64.b64encode(status.image).decode()}"}
        for status in sorted(statuses, key=lambda status: status.reason is None)
    ]
