"""Read the TensorFlow Object Detection CSV: one row per box, with a file name, a class and two corners."""

import re

from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext, normalize_class_name, parse_declared_size
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.data.formats.syntax import get_aliased_field, iterate_csv_rows
from sa_yolo.io.directory import get_parent_directory, infer_split

_CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_IMAGE_COLUMNS = ("filename", "imagename", "imagepath", "image", "file", "path", "imageid")
_CLASS_COLUMNS = ("class", "classname", "label", "labelname", "category", "name")
_MAX_NORMALIZED_COORDINATE = 1.1


def read_tensorflow_csv(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            context.add_annotations(_parse_file(context, path))
    context.report_unlabelled_images("no CSV file lists it")


def _parse_file(context: ReaderContext, path: str) -> list[RawAnnotation]:
    entries: dict[str, RawAnnotation] = {}
    for line_number, fields in iterate_csv_rows(context, path, "xmin", _normalize_column_name):
        with translate_parse_errors(line_number):
            declared_name = get_aliased_field(fields, _IMAGE_COLUMNS)
            size = None
            if "width" in fields and "height" in fields:
                size = parse_declared_size(
                    _parse_number(fields["width"] or "0"), _parse_number(fields["height"] or "0")
                )
            entry = entries.setdefault(declared_name, RawAnnotation("", path, [], None, size))
            if size != entry.size:
                raise LabelFileError(f"`width` and `height` differ from an earlier row of {declared_name}", line_number)
            if any(fields[column] for column in _CORNER_COLUMNS):  # otherwise a background image
                left, top, right, bottom = (_parse_number(fields[column]) for column in _CORNER_COLUMNS)
                name = normalize_class_name(get_aliased_field(fields, _CLASS_COLUMNS))
                entry.shapes.append(RawShape(name, (left, top, right, bottom), line_number))

    is_normalized = all(
        max(shape.box) <= _MAX_NORMALIZED_COORDINATE for entry in entries.values() for shape in entry.shapes
    )
    annotations = []
    for declared_name, entry in entries.items():
        if image := context.find_image(path, declared_name, infer_split(path) or ""):
            split = infer_split(path) or infer_split(get_parent_directory(image))
            annotations.append(
                entry._replace(image=image, split=split, is_normalized=is_normalized, declared_name=declared_name)
            )
    return annotations


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _parse_number(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell} could separate thousands or decimals")
    return float(cell.replace(",", "."))
