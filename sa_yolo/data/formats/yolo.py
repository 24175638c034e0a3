"""Read YOLO text labels: one file per image and one row per instance, normalized to the EXIF-transposed image."""

from contextlib import suppress

from sa_yolo.data.formats import yolo_config
from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.data.formats.yolo_pairing import pair_by_layout, pair_remaining_files
from sa_yolo.data.formats.yolo_rows import RowLayout, YoloRow, convert_row, infer_row_layout, parse_rows
from sa_yolo.io.directory import get_parent_directory

_NO_NAMES_MESSAGE = "no data.yaml or classes.txt names the classes, so their indices are used as names"


def read_yolo(context: ReaderContext, config_file: str | None) -> None:
    layout = yolo_config.read_layout(context, config_file)
    images = sorted({image for split_images in layout.splits.values() for image in split_images})

    sources = {image: [path] for image, path in pair_by_layout(context, images).items()}
    rows_by_file: dict[str, list[YoloRow]] = {}
    for (path,) in sources.values():
        with context.collect_errors(path):
            rows_by_file[path] = parse_rows(context.read_text(path))
    all_rows = [row for rows in rows_by_file.values() for row in rows]
    row_layout = _select_row_layout(context, layout, all_rows or _read_remaining_rows(context))

    def parse_file(path: str) -> list[RawShape]:
        rows = rows_by_file[path] if path in rows_by_file else parse_rows(context.read_text(path))
        names = layout.get_class_names(path)
        return [convert_row(row, names, row_layout) for row in rows]

    shapes: dict[str, list[RawShape]] = {}
    for path in rows_by_file:
        with context.collect_errors(path):
            shapes[path] = parse_file(path)
    pair_remaining_files(context, set(images), sources, shapes, parse_file)

    if not layout.has_names and any(shapes.values()):
        context.class_names = sorted({shape.name for file_shapes in shapes.values() for shape in file_shapes}, key=int)
        context.add_problem(".", _NO_NAMES_MESSAGE)
    _add_annotations(context, config_file, layout.splits, sources, shapes)


def _add_annotations(
    context: ReaderContext,
    config_file: str | None,
    splits: dict[str, list[str]],
    sources: dict[str, list[str]],
    shapes: dict[str, list[RawShape]],
) -> None:
    # In a LabelImg directory an image without a label file is unlabelled. Elsewhere it is background.
    sibling_flags = (get_parent_directory(image) == get_parent_directory(paths[0]) for image, paths in sources.items())
    is_labelimg = config_file is None and all(sibling_flags)
    for split, images in splits.items():
        if images and not any(image in sources for image in images):
            record_issue = context.add_error if config_file and split != "test" else context.add_problem
            record_issue(config_file or ".", f"none of the {len(images)} {split} images has a label file")
            continue
        for image in dict.fromkeys(images):
            if image in sources:
                for path in sources[image]:
                    context.annotations.append(RawAnnotation(image, path, shapes.get(path, []), split, None, True))
            elif is_labelimg:
                context.add_problem(image, "left out: no label file (save an empty one for an image with no defect)")
            else:
                context.add_problem(image, "no label file; treated as a background image")
                context.annotations.append(RawAnnotation(image, image, [], split))

    listed_images = {image for images in splits.values() for image in images}
    for image in context.directory.images:
        if image not in listed_images:
            context.add_problem(image, "left out: it is in none of the splits that the dataset lists")


def _select_row_layout(context: ReaderContext, layout: yolo_config.YoloLayout, rows: list[YoloRow]) -> RowLayout:
    row_layout = layout.row_layout or infer_row_layout(rows)
    if row_layout.message:
        context.add_problem(".", row_layout.message)
    return row_layout


def _read_remaining_rows(context: ReaderContext) -> list[YoloRow]:
    """Return the rows of the label files in non-standard directories. Pairing reports their errors."""
    rows = []
    for path in context.directory.list_files(".txt"):
        if path not in context.opened_files and context.finder.match_label_file(path):
            with suppress(LabelFileError):
                rows += parse_rows(context.read_text(path))
            context.opened_files.discard(path)
    return rows
