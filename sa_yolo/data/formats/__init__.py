"""Read a detection dataset in any supported label format, without modifying it."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import get_args

from sa_yolo.core.errors import UserError
from sa_yolo.data import concatenation, split_files
from sa_yolo.data.detection_dataset import DetectionDataset, LabelFormat, summarize_problems
from sa_yolo.data.formats import (
    archives,
    coco,
    createml,
    cvat,
    dota,
    format_detection,
    label_studio,
    labelme,
    mask_images,
    ndjson,
    reviewed,
    segmented,
    supervisely,
    tensorflow_csv,
    unused_files,
    via,
    voc,
    yolo,
    yolo_config,
)
from sa_yolo.data.formats.reader import ReaderContext
from sa_yolo.data.formats.validation import build_dataset
from sa_yolo.io.directory import DirectoryIndex

DatasetPath = str | os.PathLike[str]

# Sidecar readers find one label file per image. Index readers are given files that each list many images.
_SIDECAR_READERS: dict[LabelFormat, Callable[[ReaderContext], None]] = {
    "voc": voc.read_voc,
    "labelme": labelme.read_labelme,
    "supervisely": supervisely.read_supervisely,
    "dota": dota.read_dota,
}
_INDEX_READERS: dict[LabelFormat, Callable[[ReaderContext, list[str]], None]] = {
    "coco": coco.read_coco,
    "cvat": cvat.read_cvat,
    "label-studio": label_studio.read_label_studio,
    "via": via.read_via,
    "masks": mask_images.read_mask_images,
    "tensorflow-csv": tensorflow_csv.read_tensorflow_csv,
    "createml": createml.read_createml,
    "ndjson": ndjson.read_ndjson,
}
# A directory is read in the first tier that it has. A later tier is usually those labels' source or conversion.
_FORMAT_TIERS: tuple[tuple[LabelFormat, ...], ...] = (
    ("yolo", "voc", "coco", "labelme", "supervisely"),
    ("cvat", "label-studio", "via", "dota"),
    ("masks",),
    ("tensorflow-csv", "createml", "ndjson"),
)
# The assumed format of an explicitly given file, unless its content indicates another.
_FORMAT_BY_SUFFIX: dict[str, LabelFormat] = {
    ".yaml": "yolo",
    ".yml": "yolo",
    ".json": "coco",
    ".xml": "cvat",
    ".csv": "via",
    ".ndjson": "ndjson",
    ".jsonl": "ndjson",
}


def read_dataset(
    paths: DatasetPath | Sequence[DatasetPath],
    format: LabelFormat | None = None,
    rename: Mapping[str, str] | None = None,
    via_negatives: bool = False,
) -> DetectionDataset:
    """Read one dataset, or concatenate several by class name.

    Args:
        paths: Each is a dataset's directory, zip file, data.yaml or only label file, or the output directory of
            `split`, `segment` or `review`.
        format: The format to read if a directory contains more than one.
        rename: Old class names to new ones. Classes with the same new name merge, and an empty name drops its class.
        via_negatives: Whether VIA images without a region are background images. By default they are skipped.

    Returns:
        The dataset. Its `problems` list everything that was repaired or skipped.

    Raises:
        UserError: A path is not a dataset, or its labels are invalid or ambiguous.

    Example:
        >>> dataset = read_dataset(["north/", "south/"], rename={"Broken": "broken", "tower": ""})  # doctest: +SKIP
    """
    if format is not None and format not in get_args(LabelFormat):
        raise UserError(f"--data.format {format} is not a format. Choose from {', '.join(get_args(LabelFormat))}.")
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    unique_paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in path_list))
    if not unique_paths:
        raise UserError("No dataset path was given. Pass the directory that contains the images and their labels.")
    datasets = [_read_path(path, format, len(unique_paths) == 1, via_negatives) for path in unique_paths]
    return _combine_datasets(datasets, rename)


def _combine_datasets(datasets: list[DetectionDataset], rename: Mapping[str, str] | None = None) -> DetectionDataset:
    renamed = concatenation.rename_classes(datasets, rename or {})
    if len(datasets) == 1:
        return renamed[0]
    return concatenation.concatenate_datasets(renamed, [not dataset.class_names for dataset in datasets])


def _read_path(path: Path, format: LabelFormat | None, is_only_dataset: bool, via_negatives: bool) -> DetectionDataset:
    if split_files.is_split_directory(path):
        saved_split = split_files.load_split(path)
        formats = [format] if format and is_only_dataset and len(saved_split.source) == 1 else saved_split.formats
        datasets = [
            _read_path(source, source_format, is_only_dataset=True, via_negatives=True)  # the lists decide
            for source, source_format in zip(saved_split.source, formats, strict=True)
        ]
        return saved_split.apply_to_dataset(_combine_datasets(datasets))
    if segmented.is_segment_directory(path):
        manifest = segmented.read_manifest(path)
        source_dataset = _read_path(manifest.find_source(path), manifest.format, True, via_negatives)
        return segmented.apply_polygons(path, source_dataset)
    if not path.exists():
        raise UserError(f"{path} does not exist. Pass the directory that contains the images and their labels.")
    if reviewed.is_review_directory(path) and (format in (None, "review") or not is_only_dataset):
        return reviewed.read_review(path, read_dataset)
    if format == "review":
        if is_only_dataset:
            raise reviewed.make_nothing_checked_error(path)
        format = None
    if path.is_dir():
        context = ReaderContext(DirectoryIndex(path), via_negatives)
    elif path.suffix.lower() == ".zip":
        context = ReaderContext(DirectoryIndex(archives.extract_archive(path)), via_negatives, archive=path)
    else:
        return _read_file(path, via_negatives)
    return _read_directory(context, format, is_only_dataset)


def _read_file(path: Path, via_negatives: bool) -> DetectionDataset:
    if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
        raise UserError(f"{path} is not a dataset. Pass its directory, zip file, data.yaml or only label file.")
    format = _FORMAT_BY_SUFFIX[path.suffix.lower()]
    is_beside_images = format == "yolo" or path.parent.name.lower() != "annotations"
    context = ReaderContext(DirectoryIndex(path.parent if is_beside_images else path.parents[1]), via_negatives)
    label_file = path.relative_to(context.directory.root).as_posix()
    format = format_detection.detect_format(context, label_file) or format
    if format in _SIDECAR_READERS:
        raise UserError(f"{path} labels only one image. Pass the directory that contains the images and their labels.")
    return _run_reader(context, format, [label_file], path)


def _read_directory(context: ReaderContext, format: LabelFormat | None, is_only_dataset: bool) -> DetectionDataset:
    path = context.display_path
    files_by_format = format_detection.find_label_files(context)
    if format is None or not (
        is_only_dataset or format in files_by_format
    ):  # `format` applies to the datasets that have it
        format = _select_format(context, files_by_format)
    files = yolo_config.find_configs(context) if format == "yolo" else files_by_format.get(format, [])
    if format == "yolo" and len(files) > 1:
        raise UserError(
            f"{path} contains {' and '.join(files)}. Pass the path of the one to use, or of each to concatenate them."
        )
    return _run_reader(context, format, files, path)


def _run_reader(context: ReaderContext, format: LabelFormat, files: list[str], origin: Path) -> DetectionDataset:
    if format == "yolo":
        yolo.read_yolo(context, files[0] if files else None)
    elif format in _INDEX_READERS:
        _INDEX_READERS[format](context, files)
    else:
        _SIDECAR_READERS[format](context)
    unused_files.report_unused_files(context, format)
    return build_dataset(context, format, origin)


def _select_format(context: ReaderContext, files_by_format: dict[LabelFormat, list[str]]) -> LabelFormat:
    directory = context.directory
    formats_by_tier = ([format for format in files_by_format if format in tier] for tier in _FORMAT_TIERS)
    formats: list[LabelFormat] = next(filter(None, formats_by_tier), [])
    if len(formats) > 1:
        examples = " and ".join(f"{format} ({files_by_format[format][0]})" for format in formats)
        raise UserError(
            f"{context.display_path} contains labels in {examples}, which could conflict. "
            f"Choose one with --data.format (for check and split, --format)."
        )
    if formats:
        for unused_format in sorted(files_by_format.keys() - {formats[0], "masks"}):
            context.add_problem(
                files_by_format[unused_format][0],
                f"not used: the {formats[0]} labels are read; --data.format {unused_format} reads it",
            )
        return formats[0]
    if yolo_config.find_configs(context):
        return "yolo"
    guessed_formats = format_detection.guess_format_by_suffix(context)
    if guessed_formats:
        return next(iter(guessed_formats))
    if (directory.root / "detections.json").exists():
        raise reviewed.make_nothing_checked_error(directory.root)
    unused_files.report_unused_files(context, None)
    heading = (
        f"{context.display_path} contains {len(directory.images) or 'no'} images, and no labels that match any. "
        f"Pass the directory that contains both the images and their labels, in one of the formats "
        f"{', '.join(get_args(LabelFormat))}."
    )
    if zip_files := directory.list_files(".zip"):
        heading += f" If {zip_files[0]} is the dataset, pass that file."
    if directory.images and context.display_path == directory.root:
        heading += f" To label the images, run `sa-yolo review {shlex.quote(str(directory.root))}`."
    raise UserError("\n  ".join([heading, *summarize_problems(context.problems)]))
