"""Dataset statistics, and warnings about labels that would degrade training. Ignored regions are not counted."""

import re
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.io.directory import group_by_key, normalize_case
from sa_yolo.io.tables import format_text_table

TINY_BOX_SIDE = 4  # pixels at the training size
TINY_WARNING_FRACTION = 0.05  # of a class's boxes


class BoxSizeStatistics(NamedTuple):
    """Size statistics of one class's boxes, in pixels at the training size."""

    median_width: float
    median_height: float
    smallest_side: float
    tiny_fraction: float  # of boxes with a side under TINY_BOX_SIDE


def count_boxes(images: list[LabelledImage], class_count: int) -> list[int]:
    """Return the number of boxes of each class."""
    instances = _concatenate_instances(images)
    return np.bincount(instances.labels[~instances.ignored], minlength=class_count).tolist()


def collect_boxes(dataset: DetectionDataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return every box's label (N,), its xyxy corners (N, 4), and its image's width and height (N, 2)."""
    images = dataset.images
    instances = _concatenate_instances(images)
    sizes = np.repeat([(image.width, image.height) for image in images], [len(image.instances) for image in images], 0)
    is_counted = ~instances.ignored
    return instances.labels[is_counted], instances.boxes[is_counted], sizes[is_counted]


def _concatenate_instances(images: list[LabelledImage]) -> Instances:
    return Instances.concatenate([Instances.create_empty(), *(image.instances for image in images)])


def measure_box_sizes(dataset: DetectionDataset, image_size: int) -> dict[str, BoxSizeStatistics]:
    """Return size statistics for each class that has boxes, with each image's long side scaled to `image_size`."""
    labels, boxes, image_sizes = collect_boxes(dataset)
    all_sides = (boxes[:, 2:] - boxes[:, :2]) * image_size / image_sizes.max(1, keepdims=True)
    sizes = {}
    for label in np.unique(labels):
        sides = all_sides[labels == label]
        width, height = np.median(sides, 0).round(1).tolist()
        tiny_fraction = float((sides.min(1) < TINY_BOX_SIDE).mean())
        sizes[dataset.class_names[label]] = BoxSizeStatistics(
            width, height, round(float(sides.min()), 1), tiny_fraction
        )
    return sizes


def list_dataset_warnings(dataset: DetectionDataset, image_size: int | None = None) -> list[str]:
    """Return warnings about boxes too small at `image_size`, similar class names, and classes missing from a split."""
    warnings = []
    sizes_by_class = {} if image_size is None else measure_box_sizes(dataset, image_size)
    for name, sizes in sizes_by_class.items():
        if sizes.tiny_fraction >= TINY_WARNING_FRACTION:
            warnings.append(
                f"{sizes.tiny_fraction:.0%} of the {name!r} boxes would be under {TINY_BOX_SIDE} px wide or "
                "high at image "
                f"size {image_size}, which is too small to learn. Train with --tile, or raise --data.image_size."
            )
    spellings = group_by_key((re.sub(r"[\s_-]+", "", normalize_case(name)), name) for name in dataset.class_names)
    for names in spellings.values():
        if len(names) > 1:
            warnings.append(
                f"The class names {' and '.join(map(repr, names))} differ only in case or spacing, but stay separate. "
                "--data.rename OLD=NEW merges them."
            )
    for split, images in dataset.splits.items():
        counts = count_boxes(images, len(dataset.class_names))
        absent_classes = [name for name, count in zip(dataset.class_names, counts, strict=True) if not count]
        if images and absent_classes:
            warnings.append(f"The {split} split has no box of {', '.join(map(repr, absent_classes))}.")
    return warnings


def list_joining_notes(dataset: DetectionDataset) -> list[str]:
    """Return a note for each joined dataset that does not label every class."""
    notes = []
    for part in dataset.parts:
        labels = {label for image in dataset.images if image.path in part.paths for label in image.unlabelled_classes}
        names = ", ".join(repr(dataset.class_names[label]) for label in sorted(labels))
        if names:
            notes.append(f"{part.name} does not label {names}, so its images are ignored for those classes.")
    return notes


def format_count_table(dataset: DetectionDataset) -> str:
    """Format the image, box and polygon counts of each split and class as a text table."""
    splits = {split: images for split, images in dataset.splits.items() if images}
    counts = [count_boxes(images, len(dataset.class_names)) for images in splits.values()]
    empty_counts = [sum(bool(image.instances.ignored.all()) for image in images) for images in splits.values()]
    ignored_counts = [int(_concatenate_instances(images).ignored.sum()) for images in splits.values()]
    rows: list[tuple[Any, ...]] = [
        ("", *splits),
        ("images", *map(len, splits.values())),
        ("  with no box", *empty_counts),
        ("boxes", *map(sum, counts)),
    ]
    for label, name in enumerate(dataset.class_names):
        rows.append((f"  {name}", *(count[label] for count in counts)))
    mask_counts = [int(_concatenate_instances(images).has_masks.sum()) for images in splits.values()]
    if any(mask_counts):
        rows.append(("with polygons", *mask_counts))
    if any(ignored_counts):
        rows.append(("ignored regions", *ignored_counts))
    return format_text_table(rows)


def format_size_table(sizes: dict[str, BoxSizeStatistics], image_size: int) -> str:
    """Format the result of `measure_box_sizes` as a text table."""
    rows = [(f"box px at size {image_size}", "median", "min side", f"under {TINY_BOX_SIDE}")]
    for name, statistics in sizes.items():
        median = f"{statistics.median_width:g} x {statistics.median_height:g}"
        rows.append((name, median, f"{statistics.smallest_side:g}", f"{statistics.tiny_fraction:.0%}"))
    return format_text_table(rows)
