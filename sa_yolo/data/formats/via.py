"""Read VGG Image Annotator (VIA): JSON and CSV exports and projects of versions 1 and 2, and projects of version 3.

VIA has no classes, only user-defined attributes. One attribute is selected as the class.
"""

import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from sa_yolo.data.formats.errors import FileLocation, LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext, normalize_class_name
from sa_yolo.data.formats.shapes import RawShape, make_ellipse, make_enclosing_box, make_polygon
from sa_yolo.data.formats.syntax import iterate_csv_rows, load_json
from sa_yolo.io.directory import get_parent_directory, infer_split

_CLASS_ATTRIBUTES = ("class", "classes", "label", "labels", "category", "defect", "type", "object", "name")
_ZERO_AREA_SHAPES = ("point", "line", "polyline")
_V3_SHAPE_TYPES = {
    1: "point",
    2: "rect",
    3: "circle",
    4: "ellipse",
    5: "line",
    6: "polyline",
    7: "polygon",
    8: "extreme points",
}
_V3_SHAPE_FIELDS = {
    "rect": ("x", "y", "width", "height"),
    "circle": ("cx", "cy", "r"),
    "ellipse": ("cx", "cy", "rx", "ry"),
}
_V3_CHECKBOX_TYPE = 2
_SHAPE_COLUMN = "region_shape_attributes"
_NO_REGION_MESSAGE = (
    "left out: it has no region, and VIA does not record whether it was inspected; "
    "if all such images show no defect, train with --data.via_negatives true"
)
JsonObject = dict[str, Any]


class _ViaRegion(NamedTuple):
    shape: JsonObject
    attributes: JsonObject
    location: FileLocation


class _ViaProject(NamedTuple):
    regions: dict[str, list[_ViaRegion]]  # by image file name
    options: dict[str, JsonObject]  # for each attribute with an option list, the description of each option id


def read_via(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            with translate_parse_errors("not a VIA file"):
                project = _load_project(context, path)
                attribute = _select_class_attribute(context, path, project)
            annotations = []
            for declared_name, regions in project.regions.items():
                image = context.find_image(path, declared_name)
                if image is not None:
                    shapes = _parse_regions(context, path, regions, attribute, project.options.get(attribute, {}))
                    split = infer_split(get_parent_directory(image)) or infer_split(path)
                    annotations.append(RawAnnotation(image, path, shapes, split, declared_name=declared_name))
            context.add_annotations(annotations)
    skip_empty_images(context, files)
    context.report_unlabelled_images("no VIA file lists it")


def skip_empty_images(context: ReaderContext, files: Collection[str]) -> None:
    """Skip the images for which `files` have no region. VIA also lists images that were never opened."""
    if context.via_negatives:
        return
    labelled_images = {annotation.image for annotation in context.annotations if annotation.shapes}
    kept = []
    for annotation in context.annotations:
        if annotation.image in labelled_images or annotation.source not in files:
            kept.append(annotation)
        else:
            context.add_problem(annotation.image, _NO_REGION_MESSAGE)
    context.annotations = kept


def _load_project(context: ReaderContext, path: str) -> _ViaProject:
    if path.lower().endswith(".csv"):
        return _parse_csv(context, path)
    content = load_json(context, path)
    return _parse_v3_project(content) if "metadata" in content and "view" in content else _parse_json(content)


def _parse_json(content: Any) -> _ViaProject:
    images = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    regions: dict[str, list[_ViaRegion]] = {}
    for entry_index, image in enumerate(_list_values(images), 1):
        declared_name = str(image["filename"])
        if regions.get(declared_name) and image["regions"]:
            raise LabelFileError(f"two images are named {declared_name}; VIA distinguishes them only by file size")
        image_regions = regions.setdefault(declared_name, [])
        for index, region in enumerate(_list_values(image["regions"] or []), 1):
            if region:
                location = f"image {entry_index}, region {index}"
                image_regions.append(
                    _ViaRegion(region["shape_attributes"], dict(region.get("region_attributes") or {}), location)
                )
    definitions = content.get("_via_attributes", {}).get("region", {}) if isinstance(content, dict) else {}
    return _ViaProject(regions, {name: entry["options"] for name, entry in definitions.items() if entry.get("options")})


def _list_values(collection: Any) -> list[Any]:
    """Version 1 stores as a dictionary what version 2 stores as a list."""
    return list(collection.values() if isinstance(collection, dict) else collection)


def _parse_csv(context: ReaderContext, path: str) -> _ViaProject:
    regions: dict[str, list[_ViaRegion]] = {}
    for line_number, fields in iterate_csv_rows(context, path, _SHAPE_COLUMN, _normalize_column_name):
        with translate_parse_errors(line_number):
            image_regions = regions.setdefault(fields["filename"], [])
            shape = json.loads(fields[_SHAPE_COLUMN])
            attributes = dict(json.loads(fields["region_attributes"] or "{}"))
        if shape:
            image_regions.append(_ViaRegion(shape, attributes, line_number))
    return _ViaProject(regions, {})


def _normalize_column_name(cell: str) -> str:
    return cell.lstrip("#").lower().replace(" ", "_")


def _parse_v3_project(content: JsonObject) -> _ViaProject:
    definitions = content["attribute"]
    regions: dict[str, list[_ViaRegion]] = {file["fname"]: [] for file in content["file"].values()}
    for entry_index, entry in enumerate(content["metadata"].values(), 1):
        if not entry["xy"]:  # a file-level attribute
            continue
        attributes = {}
        for key, value in entry["av"].items():
            is_checkbox = definitions[key].get("type") == _V3_CHECKBOX_TYPE
            attributes[definitions[key]["aname"]] = dict.fromkeys(str(value).split(","), True) if is_checkbox else value
        file = content["file"][str(content["view"][str(entry["vid"])]["fid_list"][0])]
        regions[file["fname"]].append(_ViaRegion(_convert_v3_shape(entry["xy"]), attributes, f"region {entry_index}"))
    return _ViaProject(
        regions,
        {
            definition["aname"]: definition["options"]
            for definition in definitions.values()
            if definition.get("options")
        },
    )


def _convert_v3_shape(numbers: list[float]) -> JsonObject:
    """Convert a shape to version 2's form. The first number is the shape type."""
    code, *values = numbers
    shape_type = _V3_SHAPE_TYPES.get(int(code), code)
    if shape_type in _V3_SHAPE_FIELDS:
        return {"name": shape_type, **dict(zip(_V3_SHAPE_FIELDS[str(shape_type)], values, strict=False))}
    return {"name": shape_type, "all_points_x": values[::2], "all_points_y": values[1::2]}


def _select_class_attribute(context: ReaderContext, path: str, project: _ViaProject) -> str:
    """Select the only attribute in use, else one with a class-like name, else the only one with options."""
    regions = [region for image_regions in project.regions.values() for region in image_regions]
    used_names = sorted(
        {name for region in regions for name, value in region.attributes.items() if _get_selected_values(value)}
    )
    if len(used_names) < 2:
        return "".join(used_names)
    candidates = [name for word in _CLASS_ATTRIBUTES for name in used_names if name.strip().lower() == word]
    option_names = [name for name in used_names if name in project.options]
    # VIA's sample project has a free-text `name` per region, so an attribute with options takes precedence.
    if len(option_names) == 1 and all(name.strip().lower() == "name" for name in candidates):
        candidates = option_names
    if not candidates:
        raise LabelFileError(
            f"any of the region attributes {', '.join(map(repr, used_names))} could be the class; "
            "in VIA, rename the right one to `class`"
        )
    context.add_problem(
        path, f"of its attributes {', '.join(map(repr, used_names))}, the class is taken from {candidates[0]!r}"
    )
    return candidates[0]


def _get_selected_values(value: Any) -> list[str]:
    """Return the entered or selected values. Checkboxes are stored as a dictionary."""
    selected = [key for key, is_checked in value.items() if is_checked] if isinstance(value, dict) else [value]
    return [name for name in map(normalize_class_name, selected) if name]


def _parse_regions(
    context: ReaderContext, path: str, regions: list[_ViaRegion], attribute: str, options: JsonObject
) -> list[RawShape]:
    shapes = []
    for region in regions:
        with translate_parse_errors(region.location):
            if region.shape["name"] in _ZERO_AREA_SHAPES:
                context.report_zero_area_shape(path, region.location, region.shape["name"])
                continue
            for name in _get_selected_values(region.attributes.get(attribute)) or [""]:
                # An option's id is the class name, as in exports without descriptions, unless it is numeric.
                description = normalize_class_name(options.get(name)) if name.isdecimal() else ""
                shapes.append(_parse_shape(description or name, region.shape, region.location))
    return shapes


def _parse_shape(name: str, fields: JsonObject, location: FileLocation) -> RawShape:
    def parse_floats(*keys: str) -> list[float]:
        return [float(fields[key]) for key in keys]

    shape_type = fields["name"]
    if shape_type == "rect":
        left, top, width, height = parse_floats("x", "y", "width", "height")
        return RawShape(name, (left, top, left + width, top + height), location)
    if shape_type == "circle":
        return make_ellipse(name, parse_floats("cx", "cy"), parse_floats("r", "r"), 0, location)
    if shape_type == "ellipse":
        degrees = math.degrees(float(fields.get("theta") or 0))
        return make_ellipse(name, parse_floats("cx", "cy"), parse_floats("rx", "ry"), degrees, location)
    if shape_type not in ("polygon", "extreme points"):
        raise LabelFileError(f"unknown shape type {shape_type!r}", location)
    points = list(zip(fields["all_points_x"], fields["all_points_y"], strict=True))
    return (
        make_polygon(name, points, location) if shape_type == "polygon" else make_enclosing_box(name, points, location)
    )
