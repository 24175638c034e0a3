"""Write the label files of each export format. Each records whether a model or a person made each box."""

import zipfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from sa_yolo.core.polygon_bridges import bridge_rings
from sa_yolo.data.formats.reviewed import convert_to_instances
from sa_yolo.drawing.boxes import get_class_color
from sa_yolo.io import files
from sa_yolo.io.coco_writer import CocoBox, CocoImage, write_coco_annotations
from sa_yolo.io.incremental_file import BYTE_ORDER_MARK, encode_csv_rows
from sa_yolo.io.yolo_writer import write_data_yaml, write_yolo_labels, write_yolo_polygons
from sa_yolo.storage.review_records import BoxDecision

IMAGES_DIRECTORY = "images"
# CVAT's importer overwrites a box's `source`, and keeps the attributes that its label declares.
_CVAT_ATTRIBUTE: dict[str, Any] = {
    "name": "made_by",
    "input_type": "select",
    "mutable": False,
    "values": ["person", "model"],
    "default_value": "person",
}


class ExportedImage(NamedTuple):
    name: str  # the file name in IMAGES_DIRECTORY
    width: int
    height: int
    boxes: list[BoxDecision]
    unlabelled_classes: list[str]  # those that the image's check does not cover


def write_yolo_dataset(directory: Path, images: list[ExportedImage], class_names: list[str]) -> None:
    """Write labels/ and data.yaml. A YOLO line has no field for provenance, so made_by.csv has a row per line.

    If any box has polygons, every line is a polygon, and made_by.csv has a column for their provenance.
    """
    (directory / "labels").mkdir()
    has_polygons = _has_polygons(images)
    provenance_rows: list[tuple[object, ...]] = [("photo", "line", "made_by", "checked_by", "time", "polygon_made_by")]
    for image in images:
        path = (directory / "labels" / image.name).with_suffix(".txt")
        instances = convert_to_instances(image.boxes, class_names)
        if has_polygons:
            write_yolo_polygons(path, instances, image.width, image.height)
        else:
            # `convert_to_yolo_boxes` divides last, which rounds some sixth decimals differently from earlier exports.
            boxes = (_normalize_box(box, image) for box in image.boxes)
            yolo_boxes = [(left + width / 2, top + height / 2, width, height) for left, top, width, height in boxes]
            write_yolo_labels(path, instances.labels.tolist(), yolo_boxes)
        provenance_rows += [
            (image.name, line, box.made_by, box.who, box.time, box.polygons_made_by)
            for line, box in enumerate(image.boxes, 1)
        ]
    rows = (row if has_polygons else row[:-1] for row in provenance_rows)
    (directory / "made_by.csv").write_bytes(BYTE_ORDER_MARK + encode_csv_rows(rows))
    task = "segment" if has_polygons else None
    write_data_yaml(directory, {"train": IMAGES_DIRECTORY}, class_names, indent=2, task=task)


def write_coco_dataset(directory: Path, images: list[ExportedImage], class_names: list[str]) -> None:
    """Write annotations.json, with each box's provenance in its `attributes`.

    A class that an image was not checked for gets a crowd region over the whole image, which readers ignore.
    """
    coco_images = []
    for image_id, image in enumerate(images, 1):
        boxes = [
            CocoBox(
                class_names.index(box.class_name) + 1,
                box.xyxy,
                attributes={"made_by": box.made_by, "checked_by": box.who, "time": box.time}
                | ({"polygon_made_by": box.polygons_made_by} if box.polygons else {}),
                polygons=box.parse_polygons(),
            )
            for box in image.boxes
        ]
        boxes += [
            CocoBox(class_names.index(name) + 1, (0, 0, image.width, image.height), is_crowd=True)
            for name in image.unlabelled_classes
        ]
        coco_images.append(CocoImage(image_id, f"{IMAGES_DIRECTORY}/{image.name}", image.width, image.height, boxes))
    write_coco_annotations(directory / "annotations.json", coco_images, enumerate(class_names, 1), decimals=3)


def write_cvat_tasks(directory: Path, images: list[ExportedImage], class_names: list[str]) -> None:
    """Write "CVAT for images 1.1", zipped so that `fit` cannot read these unchecked boxes as labels."""
    root = ElementTree.Element("annotations")
    ElementTree.SubElement(root, "version").text = "1.1"
    for index, image in enumerate(sorted(images, key=lambda image: image.name)):
        size = {"width": str(image.width), "height": str(image.height)}
        image_element = ElementTree.SubElement(root, "image", {"id": str(index), "name": image.name, **size})
        for box in image.boxes:
            tag, geometry = _build_cvat_geometry(box)
            element = ElementTree.SubElement(image_element, tag, {"label": box.class_name, "occluded": "0", **geometry})
            ElementTree.SubElement(element, "attribute", name=_CVAT_ATTRIBUTE["name"]).text = _get_shape_author(box)
    with zipfile.ZipFile(directory / "annotations.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("annotations.xml", ElementTree.tostring(root, "utf-8", xml_declaration=True))
    shape_type = "any" if _has_polygons(images) else "rectangle"
    labels = [
        {"name": name, "color": get_class_color(label), "type": shape_type, "attributes": [_CVAT_ATTRIBUTE]}
        for label, name in enumerate(class_names)
    ]
    files.write_json(directory / "classes.json", labels, indent=2)


def write_label_studio_tasks(directory: Path, images: list[ExportedImage], class_names: list[str]) -> None:
    """Write tasks whose boxes are predictions, which become annotations only when a task is submitted."""
    tasks = []
    for image in images:
        results = [_build_label_studio_result(box, image, f"box{index}") for index, box in enumerate(image.boxes)]
        url = f"/data/local-files/?d={quote(f'{IMAGES_DIRECTORY}/{image.name}')}"
        tasks.append({"data": {"image": url}, "predictions": [{"model_version": "sa_yolo", "result": results}]})
    files.write_json(directory / "tasks.json", tasks)

    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    controls = [ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")]
    if _has_polygons(images):
        controls.append(ElementTree.SubElement(view, "PolygonLabels", name="polygon", toName="image"))
    for control, (label, name) in product(controls, enumerate(class_names)):
        ElementTree.SubElement(control, "Label", value=name, background=get_class_color(label))
    ElementTree.indent(view)
    files.write_text(directory / "interface.xml", ElementTree.tostring(view, "unicode") + "\n")


def _has_polygons(images: list[ExportedImage]) -> bool:
    return any(box.polygons for image in images for box in image.boxes)


def _get_shape_author(box: BoxDecision) -> str:
    return box.polygons_made_by or box.made_by


def _build_cvat_geometry(box: BoxDecision) -> tuple[str, dict[str, str]]:
    """Return the tag and the attributes of a shape. A polygon is one ring, so its holes and parts are bridged."""
    if rings := box.parse_polygons():
        return "polygon", {"points": ";".join(f"{x:.2f},{y:.2f}" for x, y in bridge_rings(rings).tolist())}
    return "box", {name: f"{value:.2f}" for name, value in zip(("xtl", "ytl", "xbr", "ybr"), box.xyxy, strict=True)}


def _build_label_studio_result(box: BoxDecision, image: ExportedImage, result_id: str) -> dict[str, Any]:
    geometry: dict[str, Any]
    if rings := box.parse_polygons():
        result_type, control_name = "polygonlabels", "polygon"
        geometry = {"points": (bridge_rings(rings) / (image.width, image.height) * 100).tolist(), "closed": True}
    else:
        result_type, control_name = "rectanglelabels", "label"
        percentages = [100 * fraction for fraction in _normalize_box(box, image)]
        geometry = dict(zip(("x", "y", "width", "height"), percentages, strict=True)) | {"rotation": 0}
    return {
        "id": result_id,
        "type": result_type,
        "from_name": control_name,
        "to_name": "image",
        "original_width": image.width,
        "original_height": image.height,
        "image_rotation": 0,
        "value": geometry | {result_type: [box.class_name]},
        "meta": {"text": [f"made by a {_get_shape_author(box)}"]},
    }


def _normalize_box(box: BoxDecision, image: ExportedImage) -> tuple[float, float, float, float]:
    """Return the box's left, top, width and height, normalized by the image size."""
    x1, y1, x2, y2 = box.xyxy
    return x1 / image.width, y1 / image.height, (x2 - x1) / image.width, (y2 - y1) / image.height
