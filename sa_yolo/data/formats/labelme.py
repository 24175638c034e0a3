"""Read LabelMe JSON, which X-AnyLabeling also writes: one file of shapes per image."""

import math
from typing import Any

from sa_yolo.data.formats import masks
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name, parse_declared_size, parse_flag
from sa_yolo.data.formats.shapes import (
    IGNORE_ALL_CLASS,
    RawShape,
    make_ellipse,
    make_enclosing_box,
    make_polygon,
    merge_groups,
)
from sa_yolo.data.formats.sidecars import Sidecar, read_sidecars
from sa_yolo.data.formats.syntax import load_json

_POLYGON_SHAPES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")
_ZERO_AREA_SHAPES = ("point", "points", "line", "linestrip", "cuboid")


def read_labelme(context: ReaderContext) -> None:
    read_sidecars(context, context.directory.list_files(".json"), _parse_file)
    context.report_unlabelled_images("no label file")


def _parse_file(context: ReaderContext, path: str) -> Sidecar:
    content = load_json(context, path)
    with translate_parse_errors("not a LabelMe file"):
        entries = list(content["shapes"])
        size = parse_declared_size(content.get("imageWidth"), content.get("imageHeight"))
    shapes = []
    for index, entry in enumerate(entries, 1):
        location = f"shape {index}"
        with translate_parse_errors(location):
            shape_type = entry.get("shape_type") or "polygon"
            if shape_type in _ZERO_AREA_SHAPES:
                context.report_zero_area_shape(path, location, shape_type)
                continue
            shape = _parse_shape(entry, shape_type, location)
            if shape.name == IGNORE_ALL_CLASS or parse_flag(entry.get("difficult")):
                shape = shape._replace(ignored=True)
            # Polygons and masks with the same label and group are the visible parts of one instance.
            is_instance_part = shape_type in ("polygon", "mask") and entry.get("group_id") is not None
            shapes.append((str(entry["group_id"]) if is_instance_part else None, shape))
    return Sidecar(merge_groups(shapes), size, str(content.get("imagePath") or ""))


def _parse_shape(entry: dict[str, Any], shape_type: str, location: str) -> RawShape:
    name = normalize_class_name(entry["label"])
    points = entry["points"]
    if shape_type in _POLYGON_SHAPES:
        return make_polygon(name, points, location, oriented=shape_type != "polygon")
    if shape_type == "circle":  # its centre, and a point on its edge
        radius = math.dist(map(float, points[0]), map(float, points[1]))
        return make_ellipse(name, points[0], (radius, radius), 0, location)
    if shape_type not in ("rectangle", "mask"):
        raise LabelFileError(f"unknown shape_type {shape_type!r}", location)
    shape = make_enclosing_box(name, points, location)
    if shape_type == "mask" and entry.get("mask"):
        return masks.convert_mask_to_shape(
            name, masks.decode_base64_png(entry["mask"], location), location, origin=shape.box[:2]
        )
    return shape
