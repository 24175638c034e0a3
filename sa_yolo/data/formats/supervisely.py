"""Read Supervisely JSON: `meta.json`, and an `img` and an `ann` directory per dataset."""

import posixpath
from typing import Any

from sa_yolo.data.formats import masks
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name, parse_declared_size
from sa_yolo.data.formats.shapes import RawShape, make_polygon, subtract_holes
from sa_yolo.data.formats.sidecars import Sidecar, read_sidecars
from sa_yolo.data.formats.syntax import load_json
from sa_yolo.io.directory import get_parent_directory

_ZERO_AREA_SHAPES = ("point", "line", "graph")


def is_in_label_directory(path: str) -> bool:
    return posixpath.basename(get_parent_directory(path)).lower() == "ann"


def read_supervisely(context: ReaderContext) -> None:
    files = context.directory.list_files(".json")
    for path in files:
        if posixpath.basename(path) == "meta.json":
            with context.collect_errors(path), translate_parse_errors("classes"):
                classes = load_json(context, path)["classes"]
                context.declare_classes(
                    normalize_class_name(entry["title"])
                    for entry in classes
                    if entry.get("shape") not in _ZERO_AREA_SHAPES
                )
    read_sidecars(context, filter(is_in_label_directory, files), _parse_file)
    context.report_unlabelled_images("no label file")


def _parse_file(context: ReaderContext, path: str) -> Sidecar:
    content = load_json(context, path)
    with translate_parse_errors("not a Supervisely file"):
        content = content.get("annotation", content)  # as its API wraps it
        entries = list(content["objects"])
        size_entry = content.get("size") or {}
        size = parse_declared_size(size_entry.get("width"), size_entry.get("height"))
    shapes = []
    for index, entry in enumerate(entries, 1):
        location = f"object {index}"
        with translate_parse_errors(location):
            shape_type = entry.get("geometryType")
            if shape_type in _ZERO_AREA_SHAPES:
                context.report_zero_area_shape(path, location, shape_type)
            else:
                shapes.append(_parse_shape(entry, shape_type, location))
    return Sidecar(shapes, size)


def _parse_shape(entry: dict[str, Any], shape_type: str | None, location: str) -> RawShape:
    name = normalize_class_name(entry["classTitle"])
    if entry.get("bitmap"):
        x, y = map(float, entry["bitmap"]["origin"])
        mask = masks.decode_base64_png(entry["bitmap"]["data"], location)
        return masks.convert_mask_to_shape(name, mask, location, (x, y))
    if shape_type not in ("rectangle", "polygon", None):
        raise LabelFileError(f"unknown geometryType {shape_type!r}", location)
    points = entry["points"]
    shape = make_polygon(name, points["exterior"], location)
    left, top, right, bottom = shape.box
    box = (left, top, right + 1, bottom + 1)  # its coordinates are inclusive pixel indices
    if shape.polygons is None or left == right or top == bottom:
        return RawShape(name, box, location)
    shape = subtract_holes(shape, [make_polygon(name, ring, location) for ring in points.get("interior") or [] if ring])
    factors = (1 + 1 / (right - left), 1 + 1 / (bottom - top))
    polygons = shape.polygons and [(ring - (left, top)) * factors + (left, top) for ring in shape.polygons]
    return RawShape(name, box, location, polygons)
