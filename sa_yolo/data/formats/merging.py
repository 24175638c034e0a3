"""Merge several label files of one image. They combine if they share no class, as with one directory per class."""

import posixpath
from typing import NamedTuple

from sa_yolo.core.polygons import Rings
from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.names import extract_url_path, sanitize_upload_name
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext
from sa_yolo.data.formats.shapes import BoxXyxy
from sa_yolo.io.directory import get_parent_directory, get_stem
from sa_yolo.io.file_types import IMAGE_SUFFIXES, get_suffix


class InstanceRow(NamedTuple):
    """A validated instance, before conversion to `Instances`. The first three fields identify duplicates."""

    name: str
    box: BoxXyxy
    ignored: bool
    polygons: Rings | None
    oriented: bool | None  # as in `RawShape`


ValidatedAnnotation = tuple[RawAnnotation, list[InstanceRow]]


def merge_annotations(context: ReaderContext, validated: list[ValidatedAnnotation]) -> list[ValidatedAnnotation]:
    """Return one merged annotation per split of the image. A file without a split contributes to all of them."""
    if len(validated) < 2:
        return validated
    splits: list[str | None] = list(dict.fromkeys(annotation.split for annotation, _ in validated if annotation.split))
    merged = []
    for split in splits or [None]:
        (first, rows), *others = [
            (annotation, file_rows) for annotation, file_rows in validated if annotation.split in (split, None)
        ]
        source_by_class = {row.name: first for row in rows}
        for annotation, file_rows in others:
            with context.collect_errors(annotation.source):
                _check_same_image(context, first, annotation)
                rows = _adopt_polygons(rows, file_rows) + _select_new_rows(rows, file_rows, source_by_class, annotation)
        if others:  # COCO ids are valid only within their source file
            first = first._replace(image_id=None, category_ids=None)
        merged.append((first._replace(split=split), rows))
    return merged


def _check_same_image(context: ReaderContext, first: RawAnnotation, second: RawAnnotation) -> None:
    """A label file whose image is missing can match an image with a similar name, or in another directory."""
    first_name, second_name = (annotation.declared_name or annotation.source for annotation in (first, second))
    is_same_export = first.source == second.source or (
        first.declared_name is None and get_parent_directory(first.source) == get_parent_directory(second.source)
    )
    if is_same_export:  # one tool wrote both, so it altered both names in the same way
        has_same_name = _get_image_stem(first) == _get_image_stem(second)
    else:
        has_same_name = sanitize_upload_name(_get_image_stem(first)) == sanitize_upload_name(_get_image_stem(second))
    is_misplaced = [context.finder.mirrors_other_directory(name, first.image) for name in (first_name, second_name)]
    if not has_same_name or is_misplaced[0] != is_misplaced[1]:
        raise LabelFileError(
            f"two labels match one image, but seem to be of two images: {first_name} and {second_name} both match "
            f"{first.image}; add the missing image, or remove its label"
        )


def _get_image_stem(annotation: RawAnnotation) -> str:
    """Return the stem of the image that `annotation` was written for."""
    name = (
        posixpath.basename(extract_url_path(annotation.declared_name))
        if annotation.declared_name
        else get_stem(annotation.source)
    )
    return get_stem(name) if get_suffix(name) in IMAGE_SUFFIXES else name


def _adopt_polygons(rows: list[InstanceRow], added_rows: list[InstanceRow]) -> list[InstanceRow]:
    """Replace each row that has only a box by the same instance in `added_rows`, if that has polygons."""
    polygon_rows = {row[:3]: row for row in added_rows if row.polygons}
    return [row if row.polygons else polygon_rows.get(row[:3], row) for row in rows]


def _select_new_rows(
    rows: list[InstanceRow],
    added_rows: list[InstanceRow],
    source_by_class: dict[str, RawAnnotation],
    annotation: RawAnnotation,
) -> list[InstanceRow]:
    """Return the `added_rows` whose class is not in `rows`. A shared class must have identical boxes in both."""
    names = {row.name for row in added_rows}
    for name in sorted(names & source_by_class.keys()):
        if _get_class_boxes(rows, name) != _get_class_boxes(added_rows, name):
            raise LabelFileError(
                f"two labels of one image conflict: it and {source_by_class[name].source} give {annotation.image} "
                f"different {name!r} boxes; keep that class in only one of them, or pass the path of the one to use"
            )
    new_rows = [row for row in added_rows if row.name not in source_by_class]
    source_by_class |= dict.fromkeys(names - source_by_class.keys(), annotation)
    return new_rows


def _get_class_boxes(rows: list[InstanceRow], name: str) -> list[tuple[BoxXyxy, bool]]:
    return sorted((row.box, row.ignored) for row in rows if row.name == name)
