"""Unlabelled images for knowledge distillation, filtered to prevent data leakage into val and test."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.curation.leakage import match_provenance, propagate_to_duplicates
from sa_yolo.data.curation.negatives import read_image_directory
from sa_yolo.data.curation.provenance import USAGE_BY_SPLIT, ImageUsage, ProvenanceRecord
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.image_cache import ImageCache


class UnlabelledImages(NamedTuple):
    images: list[LabelledImage]  # without instances
    seen: dict[str, Any]  # the provenance record, with these images marked as trained on
    message: str


def read_unlabelled_images(
    directory: Path, source: DetectionDataset, seen: dict[str, Any], cache: ImageCache
) -> UnlabelledImages:
    """Read the images in `directory`, except near-duplicates of any val or test image.

    Args:
        directory: The directory of unlabelled images.
        source: The run's splits, from `prepare_dataset`.
        seen: The run's provenance record, from `prepare_dataset`.
        cache: The run's image cache.

    Raises:
        UserError: If no image remains.
    """
    images, file_count = read_image_directory(directory, "--data.unlabelled")
    held_out = replace(source, splits=source.splits | {"train": []})
    scan = scan_images(held_out, cache.load_image, images)
    provenance = match_provenance(scan, [ProvenanceRecord(seen, {})])
    held_out_usages = {
        image.path: USAGE_BY_SPLIT[split] for split, members in held_out.splits.items() for image in members
    }
    is_held_out = propagate_to_duplicates(held_out_usages, scan)
    kept = [
        image
        for image in scan.extra_images
        if not is_held_out[image.path] and provenance.usages[image.path] in (ImageUsage.NONE, ImageUsage.TRAINED)
    ]
    if not kept:
        raise UserError(
            f"--data.unlabelled {directory} holds only copies of val and test images, "
            "or images that cannot be decoded. "
            "Give a directory of other images."
        )

    (record,) = provenance.records
    provenance.add_images(record, ImageUsage.TRAINED, provenance.create_mask({image.path: True for image in kept}))
    message = f"Unlabelled images: {len(kept)}."
    if file_count > len(kept):
        message += f" Left out: {file_count - len(kept)} that cannot be read, or are copies of val or test images."
    return UnlabelledImages(kept, record.to_dict(), message)
