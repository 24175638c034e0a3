"""Read COCO JSON, including each labelling tool's dialect. Ids are opaque keys, preserved for the results file."""

import posixpath
from typing import Any

import numpy as np

from sa_yolo.core.boxes import compute_pairwise_ioa
from sa_yolo.data.formats import masks, via
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import (
    RawAnnotation,
    ReaderContext,
    normalize_class_name,
    parse_declared_size,
    parse_flag,
)
from sa_yolo.data.formats.shapes import (
    BoxXyxy,
    RawShape,
    make_polygon,
    make_rotated_box,
    merge_parts,
    scale_shape,
)
from sa_yolo.data.formats.syntax import load_json
from sa_yolo.io.directory import get_parent_directory, infer_split, normalize_case

_PLACEHOLDER_CLASSES = ("_background_", "__background__", "__ignore__")
_BBOX_TOLERANCE_PIXELS = 1.5  # how far tools let a bbox differ from its polygon or mask
_MIN_SEGMENTATION_IOA = 0.5  # a segmentation that is mostly outside its bbox is stale, or in other units
_MIN_SEGMENTATION_AREA_RATIO = 0.01  # and so is one whose bounds are this small, relative to its bbox
JsonObject = dict[str, Any]


def read_coco(context: ReaderContext, files: list[str]) -> None:
    images_in_splits: set[str] = set()
    classes_in_splits: set[str] = set()
    via_files = []
    for path in sorted(files, key=_may_aggregate_splits):
        with context.collect_errors(path):
            content = load_json(context, path)
            raw_annotations = _parse_content(context, path, content)
            if "VGG Image Annotator" in str(content.get("info")):
                via_files.append(path)
            images = {raw_annotation.image for raw_annotation in raw_annotations}
            classes = {shape.name for raw_annotation in raw_annotations for shape in raw_annotation.shapes}
            if not _may_aggregate_splits(path):
                images_in_splits |= images
                classes_in_splits |= classes
            elif images and images <= images_in_splits and (classes & classes_in_splits or not classes):
                context.add_problem(path, "skipped: the per-split files already list all its images")
                continue
            context.add_annotations(raw_annotations)
    via.skip_empty_images(context, via_files)
    context.report_unlabelled_images("no COCO file lists it")


def _may_aggregate_splits(path: str) -> bool:
    return infer_split(path) is None or "trainval" in normalize_case(path)


def _parse_content(context: ReaderContext, path: str, content: Any) -> list[RawAnnotation]:
    with translate_parse_errors("not a COCO file"):
        images = _index_by_id(content["images"], "image")
        categories = _index_by_id(content["categories"], "category")
        annotations = list(content.get("annotations") or [])
        names = {key: normalize_class_name(category["name"]) for key, category in categories.items()}
    if "annotations" not in content:
        context.add_problem(path, "skipped: it lists images, but no annotations")
        return []

    shapes: dict[str, list[RawShape]] = {key: [] for key in images}
    used_category_keys = set()
    for index, annotation in enumerate(annotations, 1):
        has_id = isinstance(annotation, dict) and "id" in annotation
        location = f"annotation with id {annotation['id']}" if has_id else f"annotation {index}"
        with translate_parse_errors(location):
            if annotation.get("keypoints") and not annotation.get("bbox"):
                context.report_zero_area_shape(path, location, "point")
                continue
            image_key = _resolve_id(annotation["image_id"], images, "image", location)
            name = ""  # older VIA writes no classes
            if categories or "category_id" in annotation:
                category = _resolve_id(annotation["category_id"], categories, "category", location)
                used_category_keys.add(category)
                name = names[category]
            shapes[image_key].append(_parse_shape(annotation, name, location))

    class_keys = [
        key for key in categories if key in used_category_keys or not _is_placeholder(categories[key], categories)
    ]
    context.declare_classes(names[key] for key in class_keys)
    # Of two categories with the same name, the one with annotations is sorted last and takes precedence.
    category_ids = {
        names[key]: categories[key]["id"] for key in sorted(class_keys, key=used_category_keys.__contains__)
    }

    raw_annotations = []
    file_split = infer_split(posixpath.basename(path)) or infer_split(path)
    subset = posixpath.splitext(posixpath.basename(path))[0].removeprefix("instances_")  # CVAT's directory name
    for key, entry in images.items():
        with translate_parse_errors(f"image {key}"):
            declared_name = entry["file_name"]
            image = context.find_image(path, declared_name, subset)
            size = parse_declared_size(entry.get("width"), entry.get("height"))
        if image is not None:
            split = file_split or infer_split(get_parent_directory(image))
            raw_annotations.append(
                RawAnnotation(image, path, shapes[key], split, size, False, declared_name, entry["id"], category_ids)
            )
    return _repair_label_studio_export(context, raw_annotations) if _is_from_label_studio(content) else raw_annotations


def _is_placeholder(category: JsonObject, categories: dict[str, JsonObject]) -> bool:
    """Roboflow adds a parent of all classes, which may share a class's name. X-AnyLabeling adds a background."""
    name = category["name"]
    other_categories = [other for other in categories.values() if other is not category]
    is_parent = any(other.get("supercategory") == name != other["name"] for other in other_categories)
    has_duplicate_name = any(other["name"] == name for other in other_categories)
    return name in _PLACEHOLDER_CLASSES or is_parent or (has_duplicate_name and category.get("supercategory") == "none")


def _normalize_id(identifier: Any) -> str:
    """Treat 1, 1.0 and "1" as the same id."""
    return str(identifier).removesuffix(".0")


def _resolve_id(identifier: Any, entries_by_id: dict[str, JsonObject], kind: str, location: str) -> str:
    key = _normalize_id(identifier)
    if key not in entries_by_id:
        raise LabelFileError(f"no {kind} has the id {key}", location)
    return key


def _index_by_id(entries: list[JsonObject], kind: str) -> dict[str, JsonObject]:
    entries_by_id: dict[str, JsonObject] = {}
    for entry in entries:
        if entries_by_id.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise LabelFileError(f"the {kind} id {entry['id']} is used twice, so its annotations are ambiguous")
    return entries_by_id


def _parse_shape(annotation: JsonObject, name: str, location: str) -> RawShape:
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict):  # CVAT's dialect, which sets iscrowd on every brush mask
        is_crowd = parse_flag(attributes.get("is_crowd"))
    else:
        is_crowd = parse_flag(annotation.get("iscrowd"))
        attributes = {}
    if is_crowd or parse_flag(annotation.get("ignore")):  # the latter is X-AnyLabeling's "difficult"
        shape = _parse_geometry(annotation, 0, name, location)
        box = _convert_xywh_to_xyxy(annotation["bbox"]) if annotation.get("bbox") else shape.box
        return shape._replace(box=box, ignored=True, repair=None)
    return _parse_geometry(annotation, attributes.get("rotation") or 0, name, location)


def _parse_geometry(annotation: JsonObject, rotation: Any, name: str, location: str) -> RawShape:
    segmentation = annotation.get("segmentation")
    if not annotation.get("bbox"):
        segmented_shape = _parse_segmentation(segmentation, name, location)
        if segmented_shape is None:
            raise LabelFileError("it has neither a bbox, a polygon nor a mask", location)
        return segmented_shape

    box = _convert_xywh_to_xyxy(annotation["bbox"])
    if not segmentation or segmentation == [[]]:
        return make_rotated_box(name, box, float(rotation), location)  # CVAT writes the unrotated box
    try:
        segmented_shape = _parse_segmentation(segmentation, name, location)
    except (LabelFileError, LookupError, TypeError, ValueError):
        return RawShape(name, box, location, repair="invalid segmentation dropped, bbox kept")
    if segmented_shape is None:
        return RawShape(name, box, location)
    if segmented_shape.polygons is None:
        return RawShape(name, box, location, repair="segmentation without an area dropped, bbox kept")
    deviation = max(abs(first - second) for first, second in zip(segmented_shape.box, box, strict=True))
    if deviation <= _BBOX_TOLERANCE_PIXELS:  # CVAT's bbox is 1 px short of the exact mask
        return segmented_shape if isinstance(segmentation, dict) else segmented_shape._replace(box=box)
    if not _is_consistent(segmented_shape.box, box):
        return RawShape(name, box, location, repair="segmentation that does not match its bbox dropped, bbox kept")
    return segmented_shape._replace(box=box, may_overhang=False)


def _is_consistent(bounds: BoxXyxy, bbox: BoxXyxy) -> bool:
    """Return whether a segmentation with `bounds` can show the object of a bbox that was drawn separately."""
    ioa = compute_pairwise_ioa(np.array([bounds, bbox]), np.array([bounds, bbox]))
    return bool(ioa[0, 1] >= _MIN_SEGMENTATION_IOA and ioa[1, 0] >= _MIN_SEGMENTATION_AREA_RATIO)


def _convert_xywh_to_xyxy(bbox: list[Any]) -> BoxXyxy:
    x, y, width, height = map(float, bbox)
    return x, y, x + width, y + height


def _parse_segmentation(segmentation: Any, name: str, location: str) -> RawShape | None:
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return masks.decode_coco_rle(name, segmentation, location)
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]  # older VIA does not nest it
    parts = [make_polygon(name, ring, location, oriented=None) for ring in rings if ring]
    return merge_parts(parts) if parts else None


def _is_from_label_studio(content: JsonObject) -> bool:
    info = content.get("info")
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


def _repair_label_studio_export(context: ReaderContext, raw_annotations: list[RawAnnotation]) -> list[RawAnnotation]:
    """Keep each image's first entry: Label Studio lists an image once per annotator, the latest first."""
    latest: dict[str | None, RawAnnotation] = {}
    for raw_annotation in raw_annotations:
        if raw_annotation.declared_name in latest:
            context.add_problem(raw_annotation.image, "it was labelled more than once; the latest labels are used")
        else:
            latest[raw_annotation.declared_name] = _correct_exif_size(context, raw_annotation)
    return list(latest.values())


def _correct_exif_size(context: ReaderContext, raw_annotation: RawAnnotation) -> RawAnnotation:
    """Correct the size and polygons of an image whose EXIF orientation swaps its axes.

    Label Studio declares the stored size, although the browser showed the EXIF-transposed image. It scales boxes by
    the transposed size, and polygons by the stored size.
    """
    header = context.try_read_header(raw_annotation.image)
    if header is None or header.orientation <= 4 or raw_annotation.size != (header.height, header.width):
        return raw_annotation
    aspect_ratio = header.width / header.height
    shapes = [
        shape if shape.polygons is None else scale_shape(shape, aspect_ratio, 1 / aspect_ratio)
        for shape in raw_annotation.shapes
    ]
    return raw_annotation._replace(shapes=shapes, size=(header.width, header.height))
