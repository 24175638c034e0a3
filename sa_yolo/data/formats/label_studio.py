"""Read Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the EXIF-transposed image."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from sa_yolo.data.formats import masks
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.names import extract_url_path
from sa_yolo.data.formats.reader import (
    DeclaredSize,
    RawAnnotation,
    ReaderContext,
    normalize_class_name,
    parse_declared_size,
)
from sa_yolo.data.formats.shapes import RawShape, make_ellipse, make_polygon, make_rotated_box, scale_shape
from sa_yolo.data.formats.syntax import load_json
from sa_yolo.io.directory import get_parent_directory, infer_split
from sa_yolo.io.file_types import IMAGE_SUFFIXES, get_suffix

_GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle", "imageDataURL")
_UNSUPPORTED_GEOMETRY_KEYS = ("vertices", "sequence")  # vector paths, and boxes in a video
_DEFAULT_IMAGE_FIELDS = ("image", "img", "$undefined$")  # their URLs need no suffix
_ASPECT_RATIO_TOLERANCE = 0.01
JsonObject = dict[str, Any]


class _LabelStudioTask(NamedTuple):
    location: str
    data: JsonObject
    annotations: list[list[JsonObject]]  # each annotator's results, the preferred ones first


def read_label_studio(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            content = load_json(context, path)
            with translate_parse_errors("not a Label Studio export"):
                tasks = list(_parse_tasks(content if isinstance(content, list) else [content]))
            raw_annotations = []
            for task in tasks:
                with translate_parse_errors(task.location):
                    raw_annotations += _parse_task(context, path, task)
            context.add_annotations(raw_annotations)
    context.report_unlabelled_images("no Label Studio task has it")


def _parse_tasks(entries: list[JsonObject]) -> Iterator[_LabelStudioTask]:
    json_min_tasks: dict[str, _LabelStudioTask] = {}
    for index, entry in enumerate(entries, 1):
        location = f"task {entry.get('id', index)}"
        if isinstance(entry.get("data"), dict):
            yield _LabelStudioTask(
                location,
                entry["data"],
                _rank_submitted_results(entry.get("annotations") or entry.get("completions") or []),
            )
            continue
        # JSON-MIN has a record for each annotation, the latest first, with the task's data and the results mixed.
        task = json_min_tasks.setdefault(location, _LabelStudioTask(location, entry, []))
        values = [value for field in entry.values() if isinstance(field, list) for value in field]
        results = [value | {"value": value} for value in values if isinstance(value, dict)]
        if results or entry.get("annotation_id"):
            task.annotations.append(results)
    yield from json_min_tasks.values()


def _rank_submitted_results(annotations: list[JsonObject]) -> list[list[JsonObject]]:
    """Return the results of each non-skipped annotation: the ground truth first, or else the latest."""

    def get_rank(annotation: JsonObject) -> tuple[bool, str]:
        return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or annotation.get("created_at"))

    submitted = [
        annotation for annotation in annotations if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    submitted.sort(key=get_rank)  # stable, so without dates the later entry in the file ranks higher
    return [list(annotation.get("result") or []) for annotation in reversed(submitted)]


def _parse_task(context: ReaderContext, path: str, task: _LabelStudioTask) -> list[RawAnnotation]:
    images_by_field = _find_image_fields(task.data)
    if not images_by_field:
        context.add_problem(path, f"{task.location}: left out, because it has no image")
        return []
    results: dict[str, list[JsonObject]] = {
        declared_name: [] for names in images_by_field.values() for declared_name in names
    }
    for result in task.annotations[0] if task.annotations else []:
        value = result.get("value") or {}  # a relation has none
        if any(key in value for key in (*_GEOMETRY_KEYS, *_UNSUPPORTED_GEOMETRY_KEYS)) or "id" in result:
            results[_get_result_image(result, images_by_field, task.location)].append(result | {"value": value})

    raw_annotations = []
    for declared_name, image_results in results.items():
        image = context.find_image(path, declared_name)
        if image is None:
            continue
        if not task.annotations:
            context.add_problem(image, "left out: its task was skipped, or is not labelled yet")
            continue
        if len(task.annotations) > 1:
            context.add_problem(
                image, "it was labelled more than once; the ground truth is used, or else the latest labels"
            )
        size = _get_reference_size(context, image, image_results)
        shapes = [
            shape
            for region in _group_regions(image_results)
            for shape in _parse_region(context, path, region, size, task.location)
        ]
        split = infer_split(get_parent_directory(image)) or infer_split(path)
        raw_annotations.append(RawAnnotation(image, path, shapes, split, size, declared_name=declared_name))
    return raw_annotations


def _find_image_fields(data: JsonObject) -> dict[str, list[str]]:
    """Return the image names in each data field that has any. Field names are user-defined."""
    images_by_field = {}
    for key, field in data.items():
        values = field if isinstance(field, list) else [field]
        names = [value for value in values if isinstance(value, str)]
        if key not in _DEFAULT_IMAGE_FIELDS:
            names = [name for name in names if get_suffix(extract_url_path(name)) in IMAGE_SUFFIXES]
        if names:
            images_by_field[key] = names
    # A field with a bare file name is only a caption if another field has a path or URL.
    return {key: names for key, names in images_by_field.items() if "/" in names[0]} or images_by_field


def _get_result_image(result: JsonObject, images_by_field: dict[str, list[str]], location: str) -> str:
    field = next(iter(images_by_field)) if len(images_by_field) == 1 else result.get("to_name")
    if field not in images_by_field:
        raise LabelFileError(
            f"it has several images ({', '.join(images_by_field)}), and a region's `to_name` is {field!r}", location
        )
    return images_by_field[field][result.get("item_index") or 0]


def _get_reference_size(context: ReaderContext, image: str, results: list[JsonObject]) -> DeclaredSize:
    """Return the size that percentages refer to. They remain valid if the image was resized, but not if cropped."""
    sizes = (parse_declared_size(result.get("original_width"), result.get("original_height")) for result in results)
    declared_size = next((size for size in sizes if all(size)), None)
    header = context.try_read_header(image)
    if header is None:
        return declared_size or (1, 1)
    if declared_size is None or math.isclose(
        declared_size[0] / declared_size[1], header.width / header.height, rel_tol=_ASPECT_RATIO_TOLERANCE
    ):
        return header.width, header.height
    return declared_size


def _group_regions(results: list[JsonObject]) -> list[JsonObject]:
    """Merge a region's shape, labels and choices, which share an id or, in JSON-MIN, a geometry."""
    regions: dict[str, JsonObject] = {}
    for result in results:
        key = result.get("id") or json.dumps([result["value"].get(name) for name in _GEOMETRY_KEYS])
        region = regions.setdefault(key, {"index": len(regions) + 1, "labels": [], "choices": []})
        for name in ("original_width", "original_height"):
            if name in result:
                region[name] = result[name]
        for name, value in result["value"].items():
            if name.endswith("labels"):
                region["labels"] += value
            elif name == "choices":
                region["choices"] += value
            elif name == "taxonomy":
                region["choices"] += [branch[-1] for branch in value]
            else:
                region[name] = value
    return list(regions.values())


def _parse_region(
    context: ReaderContext, path: str, region: JsonObject, size: DeclaredSize, task_location: str
) -> list[RawShape]:
    """Return one shape per label of the region."""
    location = f"{task_location}, region {region['index']}"
    with translate_parse_errors(location):
        shape = _parse_shape(region, size, location)
    if shape is None:
        if "x" in region:
            context.report_zero_area_shape(path, location, "point")
        elif any(key in region for key in _UNSUPPORTED_GEOMETRY_KEYS):
            context.report_zero_area_shape(path, location, "path or track")
        return []  # otherwise it is an image-level label
    names = region["labels"] or region["choices"] or [""]
    return [shape._replace(name=name) for name in dict.fromkeys(map(normalize_class_name, names))]


def _parse_shape(region: JsonObject, size: DeclaredSize, location: str) -> RawShape | None:
    width, height = size

    def convert_to_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return float(region[x_key]) * width / 100, float(region[y_key]) * height / 100

    degrees = float(region.get("rotation") or 0)
    if "rle" in region:
        mask_size = (int(region["original_width"]), int(region["original_height"]))
        shape = masks.decode_brush_rle("", region["rle"], mask_size, location)
        return scale_shape(shape, width / mask_size[0], height / mask_size[1])
    if "imageDataURL" in region:
        mask = masks.decode_base64_png(region["imageDataURL"], location)
        return scale_shape(
            masks.convert_mask_to_shape("", mask, location), width / mask.shape[1], height / mask.shape[0]
        )
    if "points" in region:
        return scale_shape(make_polygon("", region["points"], location), width / 100, height / 100)
    if "radiusX" in region:
        return make_ellipse("", convert_to_pixels("x", "y"), convert_to_pixels("radiusX", "radiusY"), degrees, location)
    if "height" in region:
        left, top = convert_to_pixels("x", "y")
        box_width, box_height = convert_to_pixels("width", "height")
        return make_rotated_box(
            "", (left, top, left + box_width, top + box_height), degrees, location, pivot=(left, top)
        )
    return None
