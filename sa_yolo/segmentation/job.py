"""`sa_yolo.segment`: label a dataset of boxes with polygons."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.polygons import Rings, clip_polygons
from sa_yolo.core.progress import track_progress
from sa_yolo.data.detection_dataset import DetectionDataset, LabelFormat, summarize_problems
from sa_yolo.data.formats import DatasetPath, read_dataset, segmented
from sa_yolo.data.formats.segmented import PolygonRecord, SegmentManifest
from sa_yolo.io import files
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.io.images import decode_image
from sa_yolo.segmentation.crops import clean_polygons, group_by_crop, predict_polygons
from sa_yolo.segmentation.segmenter import DEFAULT_MODEL, Prompt, SamLoader, Segmenter
from sa_yolo.storage.review_records import PortablePath

_TOLERANCE_FRACTION = 0.003  # for `clean_polygons`

_logger = logging.getLogger(__name__)


class SegmentResult(NamedTuple):
    """The result of `segment`."""

    directory: Path  # usable as a dataset path
    dataset: DetectionDataset  # with its polygons
    polygon_count: int  # the boxes that have a model-labelled polygon
    box_only_count: int  # the boxes in which the model found nothing, or whose image is unreadable


def segment(
    path: DatasetPath,
    *,
    out: str | os.PathLike[str] | None = None,
    sam: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str = "auto",
    format: LabelFormat | None = None,
) -> SegmentResult:
    """Add a model-labelled polygon to each box that has none. The dataset is neither modified nor copied.

    Args:
        path: A dataset, as for `fit`.
        out: The output directory; by default a new one under runs/. If it has earlier results for this dataset, only
            the remaining boxes are segmented.
        sam: The name of a published SAM 2.1 model, or a directory with its config.json and model.safetensors.
        device: auto, cpu, or a GPU such as cuda:0.
        format: The format to read if the directory contains more than one.

    Returns:
        The output directory, which `fit` accepts as a dataset, and its content.

    Example:
        >>> sa_yolo.fit(sa_yolo.segment("boxes/", out="polygons/").directory)  # doctest: +SKIP
    """
    loader = SamLoader(os.fspath(sam), device)
    loader.require_extra()
    source = Path(os.path.abspath(os.path.expanduser(path)))
    dataset = read_dataset(source, format)
    for line in summarize_problems(dataset.problems):
        _logger.warning("%s", line)
    box_count = _count_box_only(dataset)
    if not box_count:
        raise UserError(f"{dataset.display_name} has no box without a polygon. Train on it with `sa-yolo fit`.")
    requested_directory = None if out is None else Path(out).expanduser()
    _check_output_directory(requested_directory, source, loader.name)
    with files.lock_output_directory(requested_directory, "segment", (), [source, *dataset.roots]) as directory:
        manifest = SegmentManifest(PortablePath.from_path(source, directory), format, loader.name, complete=False)
        if not segmented.read_records(directory):  # earlier results stay usable while they are updated
            segmented.write_manifest(directory, manifest)
        _append_records(directory, dataset, loader)
        segmented.write_manifest(directory, manifest._replace(complete=True))
    dataset = segmented.apply_polygons(directory.absolute(), dataset)
    box_only_count = _count_box_only(dataset)
    return SegmentResult(directory, dataset, box_count - box_only_count, box_only_count)


def segment_boxes(segmenter: Segmenter, pixels: np.ndarray, boxes: np.ndarray) -> list[Rings]:
    """Return the region inside each of the (n, 4) xyxy `boxes` of the uint8 RGB (H, W, 3) `pixels`."""
    polygons: list[Rings] = [[] for _ in boxes]
    for crop, indices in group_by_crop(boxes, pixels.shape[1], pixels.shape[0]).items():
        embedding = segmenter.encode_image(crop.slice_pixels(pixels))
        for index in indices:
            box = tuple(boxes[index].tolist())
            rings = predict_polygons(segmenter, embedding, crop, Prompt(box))
            polygons[index] = clean_polygons(clip_polygons(rings, box), _TOLERANCE_FRACTION)
    return polygons


def _count_box_only(dataset: DetectionDataset) -> int:
    return sum(len(segmented.list_box_only_indices(image.instances)) for image in dataset.images)


def _check_output_directory(directory: Path | None, source: Path, model: str) -> None:
    """Accept a new or empty directory, or earlier results for the same `source` and `model`."""
    if directory is None or not directory.is_dir():
        return
    if segmented.is_segment_directory(directory):
        manifest = segmented.read_manifest(directory)
        is_same_source = any(map(source.samefile, manifest.source.find_existing_paths(directory)[:1]))
        if not (is_same_source and manifest.model == model) and segmented.read_records(directory):
            raise UserError(
                f"--out {directory} has the polygons of {manifest.source.absolute}, by {manifest.model}. "
                "Choose another --out."
            )
    elif any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"--out {directory} is not empty. Choose a new directory, or omit --out.")


def _append_records(directory: Path, dataset: DetectionDataset, loader: SamLoader) -> None:
    """Segment the pending boxes, and save each image's result at once. The model is loaded only if there are any."""
    with (directory / segmented.RECORDS_FILE).open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # an interruption truncated the last line
                file.write(b"\n")
        pending = list(_iterate_pending_images(dataset, segmented.read_records(directory)))
        if not pending:
            return
        segmenter = loader.load_segmenter()
        for image, boxes, polygons in track_progress(pending, "Segmenting images"):
            name = dataset.get_image_name(image)
            try:
                pixels = decode_image(image.path)
            except UserError as error:
                _logger.warning("Skipped %s: %s.", name, error)
                continue
            is_pending = np.array([rings is None for rings in polygons])
            new_polygons = iter(segment_boxes(segmenter, pixels, boxes[is_pending]))
            all_polygons = [next(new_polygons) if rings is None else rings for rings in polygons]
            stamp = segmented.read_file_stamp(image.path)
            record = PolygonRecord(stamp, compute_content_id(image.path), boxes, all_polygons)
            file.write(record.encode_line(name))
            file.flush()


def _iterate_pending_images(
    dataset: DetectionDataset, records: dict[str, PolygonRecord]
) -> Iterator[tuple[LabelledImage, np.ndarray, list[Rings | None]]]:
    """Yield each image that has a pending box, with its boxes and their recorded polygons, or None where pending."""
    for image in dataset.images:
        boxes = image.instances.boxes[segmented.list_box_only_indices(image.instances)]
        polygons = segmented.find_recorded_polygons(records.get(dataset.get_image_name(image)), image.path, boxes)
        if any(rings is None for rings in polygons):
            yield image, boxes, polygons
