"""Write predictions as label files, for correction and retraining. LabelImg opens those that hold boxes."""

import math
import os
import re
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from PIL import Image

from sa_yolo.inference.output_names import get_image_output_name, is_written
from sa_yolo.inference.prediction import Prediction
from sa_yolo.io.files import open_atomic
from sa_yolo.io.images import save_image
from sa_yolo.io.yolo_writer import convert_to_yolo_boxes, write_yolo_labels, write_yolo_polygons

DIRECTORY_NAME = "labels"
LabelFormat = Literal["yolo", "voc"]
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_labels(
    directory: Path,
    prediction: Prediction,
    name: Path,
    label_format: LabelFormat,
    has_masks: bool,
    is_replayed: bool = False,
) -> None:
    """Write one image's label file. A frame or a page with detections is also saved as an image beside it.

    Args:
        directory: The output directory.
        prediction: The image's detections.
        name: The input's name from `assign_output_names`.
        label_format: The format of the label file.
        has_masks: Whether the model has masks, in which case YOLO rows are polygons. VOC holds only boxes.
        is_replayed: Whether `prediction` is from the journal, in which case an existing file is kept.
    """
    has_source_file = prediction.frame is None and prediction.page is None
    if not (has_source_file or len(prediction)):
        return
    stem = directory / DIRECTORY_NAME / get_image_output_name(prediction, name)
    label_file = Path(f"{stem}.txt" if label_format == "yolo" else f"{stem}.xml")
    if is_replayed and is_written(label_file):
        return
    stem.parent.mkdir(parents=True, exist_ok=True)
    image_path = Path(str(prediction.path) if has_source_file else f"{stem}.jpg")
    if not has_source_file:
        save_image(Image.fromarray(prediction.image()), image_path, quality=95)
    if label_format == "voc":
        _write_text(label_file, _format_voc(prediction, image_path))
        return
    _write_class_list(stem.parent / "classes.txt", prediction.class_names)
    if has_masks:
        write_yolo_polygons(label_file, prediction, prediction.width, prediction.height)
    else:
        write_yolo_labels(
            label_file, prediction.labels, convert_to_yolo_boxes(prediction.boxes, prediction.width, prediction.height)
        )


def _write_text(path: Path, text: str) -> None:
    with open_atomic(path, durable=False) as file:
        file.write(text.encode(errors="replace"))


def _write_class_list(path: Path, class_names: list[str]) -> None:
    if not is_written(path):
        _write_text(path, "".join(" ".join(name.splitlines()) + "\n" for name in class_names))


def _format_voc(prediction: Prediction, image_path: Path) -> str:
    root = ElementTree.Element("annotation")
    _add_values(root, filename=image_path.name, path=os.path.abspath(image_path))
    _add_values(ElementTree.SubElement(root, "source"), database="model-labelled by sa_yolo")
    _add_values(ElementTree.SubElement(root, "size"), width=prediction.width, height=prediction.height, depth=3)
    for name, box in zip(prediction.names, prediction.boxes.tolist(), strict=True):
        item = ElementTree.SubElement(root, "object")
        _add_values(item, name=name, pose="Unspecified", truncated=0, difficult=0)
        left, top, right, bottom = _round_box(*box)
        _add_values(ElementTree.SubElement(item, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def _add_values(parent: ElementTree.Element, **values: object) -> None:
    for tag, value in values.items():
        ElementTree.SubElement(parent, tag).text = _INVALID_XML_CHARACTERS.sub(" ", str(value))


def _round_box(left: float, top: float, right: float, bottom: float) -> tuple[int, int, int, int]:
    """Round to integers, as LabelImg requires. A box under 1 pixel wide is rounded outwards, to keep its area."""
    if min(right - left, bottom - top) > 1:
        return round(left), round(top), round(right), round(bottom)
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
