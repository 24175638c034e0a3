"""Write labels in YOLO format: one text file per image, and a data.yaml per dataset."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from sa_yolo.core.boxes import get_corners
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygon_bridges import bridge_rings
from sa_yolo.io.files import open_atomic, write_json


def convert_to_yolo_boxes(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Convert (N, 4) xyxy boxes in pixels to (N, 4) centre x, centre y, width and height, normalized by image size.

    Example:
        >>> convert_to_yolo_boxes(np.array([[10, 20, 30, 60]]), width=100, height=200).tolist()
        [[0.2, 0.2, 0.2, 0.2]]
    """
    starts, ends = boxes[:, :2], boxes[:, 2:]
    return np.hstack([(starts + ends) / 2, ends - starts]) / np.tile([width, height], 2)


def write_yolo_labels(
    path: Path, labels: Iterable[int], yolo_boxes: Iterable[Iterable[float]], decimals: int = 6
) -> None:
    """Write one image's label file atomically, without fsync. An image with no boxes gets an empty file.

    Args:
        path: The label file, in an existing directory.
        labels: (N,) class indices.
        yolo_boxes: (N, 4) normalized boxes, as `convert_to_yolo_boxes` returns them.
        decimals: The number of decimal places of each coordinate.
    """
    lines = (
        f"{label} {x:.{decimals}f} {y:.{decimals}f} {width:.{decimals}f} {height:.{decimals}f}\n"
        for label, (x, y, width, height) in zip(labels, yolo_boxes, strict=True)
    )
    _write_lines(path, lines)


def write_yolo_polygons(path: Path, instances: Instances, width: int, height: int, decimals: int = 6) -> None:
    """Write one image's YOLO-seg label file, as `write_yolo_labels` does for boxes.

    A row is one ring, so holes and parts are bridged. Trainers reject a mixture of boxes and polygons, so an instance
    without a polygon is written as its box's corners, which `read_dataset` reads as a box.

    Args:
        path: The label file, in an existing directory.
        instances: The instances, in pixels.
        width: The image's width.
        height: The image's height.
        decimals: The number of decimal places of each coordinate.
    """
    lines = []
    for label, box, rings in zip(instances.labels.tolist(), instances.boxes, instances.polygons, strict=True):
        ring = bridge_rings(rings or [])
        points = ((ring if len(ring) else get_corners(box)) / (width, height)).clip(0, 1)
        lines.append(f"{label} " + " ".join(f"{value:.{decimals}f}" for value in points.ravel().tolist()) + "\n")
    _write_lines(path, lines)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with open_atomic(path, durable=False) as file:
        file.write("".join(lines).encode())


def write_data_yaml(
    directory: Path,
    image_directories: Mapping[str, str],
    class_names: Sequence[str],
    indent: int | None = None,
    task: str | None = None,
) -> None:
    """Write data.yaml as JSON, which is valid YAML and quotes any class name.

    Args:
        directory: The dataset's root directory.
        image_directories: Each split's image directory, relative to `directory`.
        class_names: The class names, in label order.
        indent: The JSON indentation, or None for a single line.
        task: Such as "segment", which declares that rows are polygons. None omits the key.
    """
    declarations = {} if task is None else {"task": task}
    write_json(directory / "data.yaml", {**image_directories, "names": class_names, **declarations}, indent)
