"""Read Pascal VOC XML, as written by LabelImg, CVAT, Label Studio and X-AnyLabeling, or in the devkit layout."""

import math
import re
from xml.etree.ElementTree import Element

from sa_yolo.data.formats import image_sets, mask_images
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name, parse_declared_size, parse_flag
from sa_yolo.data.formats.shapes import RawShape, make_polygon, make_rotated_box
from sa_yolo.data.formats.sidecars import Sidecar, read_sidecars
from sa_yolo.data.formats.syntax import load_xml


def read_voc(context: ReaderContext) -> None:
    read_sidecars(context, context.directory.list_files(".xml"), _parse_file)
    mask_images.add_mask_instances(context)
    context.report_unlabelled_images("no label file")
    image_sets.assign_splits(context)


def _parse_file(context: ReaderContext, path: str) -> Sidecar:
    root = load_xml(context, path)
    if root.tag != "annotation":
        raise LabelFileError(f"not a Pascal VOC file: it starts with <{root.tag}>, not <annotation>")
    size = root.find("size")
    sides = [0, 0] if size is None else [_parse_number(size, side, "size", default="0") for side in ("width", "height")]
    shapes = []
    for index, element in enumerate(root.findall("object"), 1):  # excludes nested <part> elements
        location = f"object {index}"
        shape = _parse_shape(element, location)
        if shape is not None:
            shapes.append(shape._replace(ignored=True) if parse_flag(element.findtext("difficult")) else shape)
        elif "X-AnyLabeling" in root.findtext("source/database", ""):
            # It writes only the name of a shape whose type is not the exported one.
            context.add_problem(
                path, f"{location}: left out, because the export has no box for it; use the tool's JSON files"
            )
        else:
            raise LabelFileError("it has no <bndbox>", location)
    return Sidecar(shapes, parse_declared_size(*sides), root.findtext("filename", "").strip())


def _parse_shape(element: Element, location: str) -> RawShape | None:
    name = normalize_class_name(element.findtext("name"))
    points = _parse_polygon_points(element, location)
    if len(points) >= 3:
        return make_polygon(name, points, location, oriented=None)

    corners = element.find("bndbox")
    if corners is not None:
        left, top, right, bottom = (_parse_number(corners, key, location) for key in ("xmin", "ymin", "xmax", "ymax"))
        return _make_box(name, (left, top, right, bottom), _parse_cvat_rotation(element, location), location)

    rotated_box = element.find("robndbox")  # roLabelImg's
    if rotated_box is not None:
        x, y, width, height, radians = (
            _parse_number(rotated_box, key, location) for key in ("cx", "cy", "w", "h", "angle")
        )
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return _make_box(name, box, math.degrees(radians), location)
    return None


def _make_box(name: str, box: tuple[float, float, float, float], degrees: float, location: str) -> RawShape:
    if not degrees:
        return RawShape(name, box, location)
    with translate_parse_errors(location):
        return make_rotated_box(name, box, degrees, location)


def _parse_cvat_rotation(element: Element, location: str) -> float:
    for attributes in element.findall("attributes"):
        for attribute in attributes:
            if attribute.findtext("name") == "rotation":
                return _parse_number(attribute, "value", location)
    return 0


def _parse_polygon_points(element: Element, location: str) -> list[tuple[float, float]]:
    """Parse <x1> <y1> <x2> and so on, or an <x> and a <y> in each <pt>."""
    polygon_element = element.find("polygon")
    if polygon_element is None:
        return []
    values: dict[str, list[float]] = {"x": [], "y": []}
    for child in polygon_element.iter():
        if re.fullmatch(r"[xy]\d*", child.tag):
            values[child.tag[0]].append(_parse_number(child, ".", location))
    if len(values["x"]) != len(values["y"]):
        raise LabelFileError(
            f"its polygon has unequal coordinate counts: {len(values['x'])} x, {len(values['y'])} y", location
        )
    return list(zip(values["x"], values["y"], strict=True))


def _parse_number(parent: Element, tag: str, location: str, default: str = "") -> float:
    text = parent.findtext(tag, "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise LabelFileError(f"not a number: {tag} is {text[:30]!r}", location) from None
