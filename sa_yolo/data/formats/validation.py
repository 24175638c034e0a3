"""Validate raw annotations, with one policy for all formats: repair what is safe, and reject what is ambiguous."""

import math
import posixpath
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import clip_polygons, convert_to_geometry, create_polygon_column
from sa_yolo.data.detection_dataset import SPLITS, DetectionDataset, LabelFormat, summarize_problems
from sa_yolo.data.formats.errors import LabelFileError, format_located_message
from sa_yolo.data.formats.merging import InstanceRow, merge_annotations
from sa_yolo.data.formats.oriented_boxes import find_oriented_classes
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext
from sa_yolo.data.formats.shapes import (
    IGNORE_ALL_CLASS,
    NOT_FINITE_MESSAGE,
    BoxXyxy,
    RawShape,
    compute_bounds,
    is_box_only,
)
from sa_yolo.io.images import ImageHeader, OversizedImageError, UnreadableImageError, has_multiple_pages

MAX_OVERSHOOT_FRACTION = 0.1  # a box further outside belongs to another image, or is in other units
_ROUNDING_TOLERANCE_PIXELS = 0.5  # an overshoot this small comes from decimal rounding, and is not reported
_MIN_DUPLICATE_IOU = 0.5  # polygons with the same box and a lower IoU are different objects
_MULTI_PAGE_SUFFIXES = (".tif", ".tiff", ".gif")
_MAX_MESSAGE_LINES = 12


def build_dataset(context: ReaderContext, format: LabelFormat, origin: Path) -> DetectionDataset:
    """Validate every raw annotation against its image, and build the dataset."""
    used_names = {shape.name for annotation in context.annotations for shape in annotation.shapes} - {IGNORE_ALL_CLASS}
    class_names = context.class_names + sorted(used_names - set(context.class_names))
    rows_per_image: list[tuple[str, RawAnnotation, ImageHeader, list[InstanceRow]]] = []
    by_image = attrgetter("image")
    for image, image_annotations in groupby(sorted(context.annotations, key=by_image), by_image):
        header = _read_header(context, image)
        if header is None:
            continue
        validated = []
        for annotation in image_annotations:
            try:
                validated.append((annotation, _validate_shapes(context, annotation, header, class_names)))
            except LabelFileError as error:
                context.add_error(annotation.source, str(error))
        for annotation, rows in merge_annotations(context, validated):
            rows_per_image.append((annotation.split or "train", annotation, header, rows))
    context.header_cache.save_entries()
    context.raise_on_errors()

    problems = list(dict.fromkeys(context.problems))
    if not rows_per_image:
        heading = f"{context.display_path} has {format} labels, but no image that matches them."
        raise UserError("\n  ".join([heading, *summarize_problems(problems)[:_MAX_MESSAGE_LINES]]))
    splits: dict[str, list[LabelledImage]] = {split: [] for split in SPLITS}
    instances_per_image = _build_instances([rows for _, _, _, rows in rows_per_image], class_names)
    for (split, annotation, header, _), instances in zip(rows_per_image, instances_per_image, strict=True):
        path = _resolve_image_path(context, annotation.image)
        splits[split].append(
            LabelledImage(path, header.width, header.height, instances, annotation.image_id, annotation.category_ids)
        )
    return DetectionDataset(context.directory.root, format, class_names, splits, problems, origin)


def _resolve_image_path(context: ReaderContext, image: str) -> Path:
    if ".." in image:
        return Path(posixpath.normpath(Path(context.directory.get_absolute_path(image)).as_posix()))
    return context.directory.root / image


def _read_header(context: ReaderContext, image: str) -> ImageHeader | None:
    try:
        header = context.header_cache.get_header(image)
    except UnreadableImageError as error:
        context.add_problem(image, f"left out: {error}")
        return None
    except OversizedImageError as error:
        context.add_error(image, str(error))
        return None
    if image.lower().endswith(_MULTI_PAGE_SUFFIXES) and has_multiple_pages(context.directory.get_absolute_path(image)):
        context.add_problem(image, "it has several pages, and only the first is used")
    return header


def _build_instances(rows_per_image: list[list[InstanceRow]], class_names: list[str]) -> list[Instances]:
    """Build each array once for the dataset and slice it, which is faster than allocating arrays per image."""
    index_by_name = {name: index for index, name in enumerate(class_names)}
    rows = [row for image_rows in rows_per_image for row in image_rows]
    boxes = np.array([row.box for row in rows], np.float32).reshape(-1, 4)
    labels = np.array([index_by_name[row.name] for row in rows], np.int64)
    scores = np.ones(len(rows), np.float32)
    ignored = np.array([row.ignored for row in rows], bool)
    polygons = create_polygon_column(
        row.polygons and [ring.astype(np.float32) for ring in row.polygons] for row in rows
    )
    oriented_classes = find_oriented_classes(rows)
    oriented = np.array([row.name in oriented_classes if row.oriented is None else row.oriented for row in rows], bool)

    instances = []
    start = 0
    for image_rows in rows_per_image:
        part = slice(start, start + len(image_rows))
        instances.append(
            Instances(boxes[part], labels[part], scores[part], ignored[part], polygons[part], oriented[part])
        )
        start = part.stop
    return instances


def _validate_shapes(
    context: ReaderContext, annotation: RawAnnotation, header: ImageHeader, class_names: list[str]
) -> list[InstanceRow]:
    """Return the annotation's instances in EXIF-transposed pixels, clipped to the image and deduplicated."""
    width, height, _ = header
    x_scale, y_scale = (width, height) if annotation.is_normalized else (1, 1)
    rows: list[InstanceRow] = []
    row_indices: dict[tuple[str, BoxXyxy, bool], int] = {}
    for shape in _apply_exif_orientation(context, annotation, header):
        name, (left, top, right, bottom), location, rings, ignored, _, oriented, repair = shape
        if repair:
            context.add_problem(annotation.source, format_located_message(location, repair))
        if not name:
            raise LabelFileError("the box has no class name", location)
        box = (left * x_scale, top * y_scale, right * x_scale, bottom * y_scale)
        if rings is not None and is_box_only(rings):
            rings = None
        if rings is not None and annotation.is_normalized:
            rings = [ring * (width, height) for ring in rings]
        if not (0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
            repaired = _repair_shape(context, annotation, shape._replace(box=box, polygons=rings), header)
            if repaired is None:
                continue
            box, rings = repaired.box, repaired.polygons
        is_ignored_for_all = name == IGNORE_ALL_CLASS
        for row_name in class_names if is_ignored_for_all else (name,):
            row = InstanceRow(row_name, box, ignored or is_ignored_for_all, rings, oriented if rings else False)
            index = row_indices.setdefault(row[:3], len(rows))
            if index == len(rows) or _have_distinct_polygons(rows[index], row):
                rows.append(row)
                continue
            if rows[index].polygons is None:
                rows[index] = row
            if not is_ignored_for_all:
                context.add_problem(annotation.source, format_located_message(location, "duplicate box dropped"))
    return rows


def _have_distinct_polygons(first: InstanceRow, second: InstanceRow) -> bool:
    if first.polygons is None or second.polygons is None:
        return False
    first_region, second_region = convert_to_geometry(first.polygons), convert_to_geometry(second.polygons)
    return (first_region & second_region).area < _MIN_DUPLICATE_IOU * (first_region | second_region).area


def _repair_shape(
    context: ReaderContext, annotation: RawAnnotation, shape: RawShape, header: ImageHeader
) -> RawShape | None:
    """Order the shape's corners and clip it to the image. Return None if no area remains."""
    width, height, _ = header
    if not math.isfinite(sum(shape.box)):
        raise LabelFileError(NOT_FINITE_MESSAGE, shape.location)
    left, right = sorted(shape.box[::2])
    top, bottom = sorted(shape.box[1::2])
    repairs = [] if (left, top, right, bottom) == shape.box else ["corners put in order"]

    x, y = (left + right) / 2, (top + bottom) / 2
    if _is_far_outside((x, y, x, y) if shape.may_overhang else (left, top, right, bottom), header):
        hint = (
            "YOLO coordinates are fractions from 0 to 1, not pixels"
            if annotation.is_normalized
            else "check that the label belongs to this image"
        )
        raise LabelFileError(f"the box lies far outside the {width}x{height} image; {hint}", shape.location)
    if max(-left, -top, right - width, bottom - height) > _ROUNDING_TOLERANCE_PIXELS:
        repairs.append("box clipped to the image")

    box = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
    rings = shape.polygons and clip_polygons(shape.polygons, (0, 0, width, height))
    if rings is not shape.polygons:
        box = compute_bounds(np.concatenate(rings)) if rings else (0, 0, 0, 0)
    if box[0] >= box[2] or box[1] >= box[3]:
        context.add_problem(annotation.source, format_located_message(shape.location, "box of zero area dropped"))
        return None
    if repairs:
        context.add_problem(annotation.source, format_located_message(shape.location, ", ".join(repairs)))
    return shape._replace(box=box, polygons=rings)


def _is_far_outside(box: BoxXyxy, header: ImageHeader) -> bool:
    left, top, right, bottom = box
    overshoot_x = max(-left, right - header.width)
    overshoot_y = max(-top, bottom - header.height)
    return overshoot_x > max(2, MAX_OVERSHOOT_FRACTION * header.width) or overshoot_y > max(
        2, MAX_OVERSHOOT_FRACTION * header.height
    )


def _apply_exif_orientation(context: ReaderContext, annotation: RawAnnotation, header: ImageHeader) -> list[RawShape]:
    """A tool that ignores EXIF labels the stored pixels, which is detected from the size that it declares."""
    width, height, orientation = header
    if annotation.is_normalized:
        return annotation.shapes
    has_declared_size = annotation.size is not None and all(annotation.size)
    if annotation.size is not None and not has_declared_size:
        context.add_problem(annotation.source, f"the size is not given, and was taken from {annotation.image}")
    elif annotation.size is not None and annotation.size != (width, height):
        if annotation.size == (height, width) and orientation > 4:
            return [_transpose_shape(shape, header) for shape in annotation.shapes]
        raise LabelFileError(
            f"it declares the size {annotation.size[0]:g}x{annotation.size[1]:g}, "
            f"but the image {annotation.image} is {width}x{height}; "
            "it may have been resized, cropped or replaced since it was labelled"
        )
    is_size_transposed = has_declared_size and orientation > 4 and width != height
    if annotation.shapes and orientation > 1 and not is_size_transposed:
        context.add_problem(
            annotation.source, f"boxes assumed to be EXIF-transposed: {annotation.image} has orientation {orientation}"
        )
    return annotation.shapes


def _transpose_shape(shape: RawShape, header: ImageHeader) -> RawShape:
    def transpose_points(points: np.ndarray) -> np.ndarray:
        ys, xs = points.T  # orientations 5 to 8 all swap the axes
        if header.orientation in (6, 7):
            xs = header.width - xs
        if header.orientation in (7, 8):
            ys = header.height - ys
        return np.column_stack([xs, ys])

    if not math.isfinite(sum(shape.box)):
        raise LabelFileError(NOT_FINITE_MESSAGE, shape.location)
    transposed = shape.map_points(transpose_points)
    return transposed._replace(box=compute_bounds(np.reshape(transposed.box, (2, 2))))
