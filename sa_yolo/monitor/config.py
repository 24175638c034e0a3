"""The resolved settings of `sa-yolo watch`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sa_yolo.inspection.area.marks import ScaleMarks

Region = tuple[tuple[float, float], ...]  # a polygon's (x, y) vertices, in image pixels


@dataclass(frozen=True)
class CameraConfig:
    """One camera.

    Attributes:
        name: Identifies the camera in the register and in events. Valid as a file name and as an MQTT topic level.
        source: An upload directory, or a URL, which may contain secrets.
        interval: Seconds between a URL's captures, or between a directory's polls. None selects the source's default.
        timeout: Seconds to wait for a URL's image, or for a directory's next upload. None selects the source's default.
        ignore: Regions in which detections are discarded.
        scale: Converts pixel areas to square metres.
    """

    name: str
    source: Path | str = field(repr=False)
    interval: float | None = None
    timeout: float | None = None
    ignore: tuple[Region, ...] = ()
    scale: ScaleMarks | None = None


@dataclass(frozen=True)
class WatchConfig:
    """The model, the cameras and the sinks. `webhook` and `mqtt` are URLs, which may contain secrets."""

    model: Path
    out: Path
    cameras: tuple[CameraConfig, ...]
    once: bool = False
    conf: float | None = None
    class_conf: Mapping[str, float] = field(default_factory=dict)
    tile: bool | None = None
    tile_size: int | None = None
    device: str = "auto"
    retention_days: float = 30
    webhook: str | None = field(default=None, repr=False)
    mqtt: str | None = field(default=None, repr=False)
