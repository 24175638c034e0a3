"""Read Ultralytics' NDJSON: a dataset record, then one record per image. Image URLs are never downloaded."""

import json
from collections.abc import Iterator
from typing import Any

from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import MAX_INDEX_BYTES, RawAnnotation, ReaderContext
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.data.formats.yolo_config import NamesByIndex, parse_class_names
from sa_yolo.data.formats.yolo_rows import RowLayout, YoloRow, convert_row
from sa_yolo.io.directory import get_parent_directory, infer_split

_LAYOUT_BY_KEY = {
    "segments": RowLayout(oriented=False),
    "obb": RowLayout(oriented=True),
    "pose": RowLayout(is_box=True),
    "boxes": RowLayout(is_box=True),
}


def read_ndjson(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            _read_file(context, path)
    context.report_unlabelled_images("no NDJSON file lists it")


def _read_file(context: ReaderContext, path: str) -> None:
    names: NamesByIndex | None = None
    annotations = []
    for line_number, record in _iterate_records(context, path):
        with translate_parse_errors(line_number):
            if record["type"] == "dataset":
                names = parse_class_names(record["class_names"])
                context.declare_classes(names.values())
                continue
            if names is None:
                raise LabelFileError("the dataset record, with `class_names`, must come first", line_number)
            subset = record.get("split") or ""
            image = context.find_image(path, record["file"], subset)
            shapes = _parse_shapes(record.get("annotations") or {}, names, line_number)
            if image is not None:
                split = infer_split(subset) or infer_split(get_parent_directory(image))
                annotations.append(RawAnnotation(image, path, shapes, split, None, True, record["file"]))
    if not annotations:
        raise LabelFileError("none of its images is here, and its URLs are never downloaded; put the images next to it")
    context.add_annotations(annotations)


def _iterate_records(context: ReaderContext, path: str) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(context.read_text(path, MAX_INDEX_BYTES).split("\n"), 1):
        try:
            if line.strip():
                yield line_number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise LabelFileError(f"not valid JSON ({getattr(error, 'msg', error)})", line_number) from None


def _parse_shapes(rows_by_key: dict[str, Any], names: NamesByIndex, line_number: int) -> list[RawShape]:
    """Use the first key with rows, because several keys would describe the same instances."""
    for key, layout in _LAYOUT_BY_KEY.items():
        if rows_by_key.get(key):
            rows = [YoloRow(line_number, float(row[0]), list(map(float, row[1:]))) for row in rows_by_key[key]]
            return [convert_row(row, names, layout) for row in rows]
    if any(rows_by_key.values()):
        raise LabelFileError(
            f"`annotations` has {', '.join(rows_by_key)}, and none of {', '.join(_LAYOUT_BY_KEY)}; "
            "export a detection dataset",
            line_number,
        )
    return []
