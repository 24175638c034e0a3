"""Write COCO annotation files and COCO results files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sa_yolo.core.polygon_bridges import bridge_parts
from sa_yolo.core.polygons import Rings, compute_polygon_area
from sa_yolo.io.files import open_atomic, write_json

CocoId = int | str
CocoRle = dict[str, Any]  # `size` as [height, width], and compressed `counts`


class CocoBox(NamedTuple):
    """One ground-truth box or detection."""

    category_id: CocoId
    xyxy: Sequence[float]  # in pixels
    is_crowd: bool = False  # ground truth only
    attributes: Mapping[str, Any] | None = None  # ground truth only
    score: float | None = None  # detections only
    polygons: Rings | None = None  # ground truth only; written as one COCO polygon per part, with its holes bridged
    rle: CocoRle | None = None  # written as the segmentation, in place of `polygons`


class CocoImage(NamedTuple):
    """One image with its ground truth."""

    id: CocoId
    file_name: str
    width: int
    height: int
    boxes: Iterable[CocoBox]


def write_coco_annotations(
    path: Path,
    images: Iterable[CocoImage],
    categories: Iterable[tuple[CocoId, str]],
    info: Mapping[str, Any] | None = None,
    decimals: int | None = None,
) -> None:
    """Write a COCO annotation file atomically. Annotation ids start at 1.

    Args:
        path: The JSON file.
        images: The images with their boxes.
        categories: The id and the name of each class.
        info: The file's `info` object. None omits the key.
        decimals: The number of decimal places of coordinates and areas. None keeps full precision.
    """

    def round_value(value: float) -> float:
        return value if decimals is None else round(value, decimals)

    image_records = []
    annotations: list[dict[str, Any]] = []
    for image in images:
        image_records.append(
            {"id": image.id, "file_name": image.file_name, "width": image.width, "height": image.height}
        )
        for box in image.boxes:
            record = _build_box_record(image.id, box)
            _, _, width, height = record["bbox"]
            record["bbox"] = [round_value(value) for value in record["bbox"]]
            area = compute_polygon_area(box.polygons) if box.polygons else width * height
            record |= {"id": len(annotations) + 1, "area": round_value(area), "iscrowd": int(box.is_crowd)}
            if box.polygons and box.rle is None:
                parts = bridge_parts(box.polygons)
                record["segmentation"] = [list(map(round_value, part.ravel().tolist())) for part in parts]
            if box.attributes is not None:
                record["attributes"] = box.attributes
            annotations.append(record)
    header = {} if info is None else {"info": info}
    category_records = [{"id": category_id, "name": name} for category_id, name in categories]
    write_json(path, {**header, "images": image_records, "annotations": annotations, "categories": category_records})


def write_coco_results(path: Path, detections: Iterable[tuple[CocoId, Iterable[CocoBox]]]) -> None:
    """Write a COCO results file atomically. It serializes one image at a time, to bound memory use.

    Args:
        path: The JSON file.
        detections: Each image's id and its boxes, which need a `score`.
    """
    with open_atomic(path) as file:
        file.write(b"[")
        separator = b""
        for image_id, boxes in detections:
            records = [_build_box_record(image_id, box) | {"score": box.score} for box in boxes]
            if records:
                without_brackets = json.dumps(records, allow_nan=False)[1:-1]
                file.write(separator + without_brackets.encode())
                separator = b",\n"
        file.write(b"]\n")


def _build_box_record(image_id: CocoId, box: CocoBox) -> dict[str, Any]:
    left, top, right, bottom = box.xyxy
    record = {"image_id": image_id, "category_id": box.category_id, "bbox": [left, top, right - left, bottom - top]}
    return record if box.rle is None else record | {"segmentation": box.rle}
