"""A single pass over a dataset's pixels that finds undecodable images, near-duplicates and data leakage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.crop_signature import compute_signatures
from sa_yolo.data.curation.duplicates import find_near_duplicates, get_roboflow_source
from sa_yolo.data.curation.thumbnails import THUMBNAIL_SIDE, create_thumbnail
from sa_yolo.data.detection_dataset import SPLITS, DatasetProblem, DetectionDataset
from sa_yolo.data.image_cache import map_images
from sa_yolo.io.images import UnreadableImageError, decode_image


class SplitLeak(NamedTuple):
    """A case of data leakage: an image, and its near-duplicate or an overlapping image in an earlier split."""

    image: LabelledImage
    split: str
    duplicate: LabelledImage
    duplicate_split: str
    relation: str | None = None  # describes `duplicate` if it only overlaps the image


@dataclass(frozen=True)
class ImageScan:
    """The result of `scan_images`. Undecodable images are absent from every field."""

    dataset: DetectionDataset
    extra_images: list[LabelledImage]  # images from outside the dataset
    thumbnails: dict[Path, np.ndarray]
    signatures: dict[Path, np.ndarray]  # for finding cropped copies
    duplicate_groups: dict[Path, int]  # near-duplicates have the same group label

    def find_leaks(self) -> list[SplitLeak]:
        """Return each val image with a near-duplicate in train, and each test image with one in train or val."""
        earliest: dict[int, tuple[LabelledImage, str]] = {}
        leaks = []
        for split in SPLITS:
            for image in self.dataset.splits[split]:
                duplicate, duplicate_split = earliest.setdefault(self.duplicate_groups[image.path], (image, split))
                if duplicate_split != split:
                    leaks.append(SplitLeak(image, split, duplicate, duplicate_split))
        return leaks

    def describe_leak(self, leak: SplitLeak) -> DatasetProblem:
        duplicate = self.dataset.get_image_name(leak.duplicate)
        source = get_roboflow_source(leak.image)
        if leak.relation:
            subject = f"{duplicate}, {leak.relation}, is"
        elif leak.duplicate.path == leak.image.path:
            subject = "it is also"
        elif source is not None and source == get_roboflow_source(leak.duplicate):
            subject = f"{duplicate}, which Roboflow named after the same source, is"
        else:
            subject = f"its duplicate {duplicate} is"
        message = f"leak: it is in {leak.split}, and {subject} in {leak.duplicate_split}"
        return DatasetProblem(self.dataset.get_image_name(leak.image), message)

    def format_leak_warning(self, all_leaks: Sequence[SplitLeak], split: str) -> str | None:
        leaks = [leak for leak in all_leaks if leak.split == split]
        if not leaks:
            return None
        earlier_splits = " or ".join(sorted({leak.duplicate_split for leak in leaks}))
        kinds = (
            "near-duplicate, crop or consecutive frame" if any(leak.relation for leak in leaks) else "near-duplicate"
        )
        return (
            f"The split leaks: {len(leaks)} of {len(self.dataset.splits[split])} {split} images have a copy or "
            f"{kinds} in {earlier_splits}, so scores leave them out. "
            "`sa-yolo split` makes a split that does not leak."
        )


def scan_images(
    dataset: DetectionDataset,
    load_pixels: Callable[[LabelledImage], np.ndarray] | None = None,
    extra_images: Sequence[LabelledImage] = (),
) -> ImageScan:
    """Decode each image once, and group the near-duplicates.

    Args:
        dataset: The dataset.
        load_pixels: Returns an image's pixels at any size. The default decodes at the smallest sufficient size.
        extra_images: Further images to search, such as negatives. Those that are in `dataset` are skipped.

    Raises:
        UserError: If no image of `dataset` can be decoded.
    """

    def load_thumbnail(image: LabelledImage) -> np.ndarray:
        return create_thumbnail(load_pixels(image) if load_pixels else decode_image(image.path, 2 * THUMBNAIL_SIDE))

    dataset_paths = {image.path for image in dataset.images}
    extra_images = [image for image in extra_images if image.path not in dataset_paths]
    images = dataset.images + extra_images
    thumbnails = {}
    problems = list(dataset.problems)
    for image, result in zip(images, map_images(load_thumbnail, images, "Reading images"), strict=True):
        if not isinstance(result, UnreadableImageError):
            thumbnails[image.path] = result
        elif image.path in dataset_paths:
            problems.append(DatasetProblem(dataset.get_image_name(image), f"left out: {result}"))
    if dataset_paths.isdisjoint(thumbnails):
        raise UserError(f"No image in {dataset.display_name} can be decoded. The last: {problems[-1]}")

    def filter_decoded(candidates: Sequence[LabelledImage]) -> list[LabelledImage]:
        return [image for image in candidates if image.path in thumbnails]

    groups = find_near_duplicates(filter_decoded(images), list(thumbnails.values()))
    splits = {split: filter_decoded(members) for split, members in dataset.splits.items()}
    dataset = replace(dataset, splits=splits, problems=problems)
    signatures = dict(zip(thumbnails, compute_signatures(list(thumbnails.values())), strict=True))
    return ImageScan(
        dataset, filter_decoded(extra_images), thumbnails, signatures, dict(zip(thumbnails, groups, strict=True))
    )
