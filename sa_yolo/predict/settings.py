"""The options of a `predict` job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.inference.runtimes import CudaGraphs
from sa_yolo.io.streams import RECONNECT_SECONDS
from sa_yolo.predict import label_files


@dataclass(frozen=True)
class PredictionSettings:
    """The options of `sa-yolo predict`, named after its flags."""

    out: Path | None = None
    conf: float | None = None
    class_conf: dict[str, float] = field(default_factory=dict)  # overrides `conf`
    tile: bool | None = None
    tile_size: int | None = None
    max_detections: int = MAX_DETECTIONS
    near: Sequence[str] = ()
    skip_frames: bool = False
    ignore: Sequence[str] = ()
    findings: bool = True
    since: Sequence[Path] = ()
    labels: label_files.LabelFormat | None = None
    pictures: bool = True
    reconnect: float = RECONNECT_SECONDS
    batch_size: int | None = None
    device: str = "auto"
    cuda_graphs: CudaGraphs = "auto"
    shard: tuple[int, int] | None = None  # the shard index, from 1, and the shard count
