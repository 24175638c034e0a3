"""Negative (defect-free) images, for training on backgrounds and for counting false positives."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.curation.image_scan import ImageScan
from sa_yolo.data.curation.provenance import SPLIT_BY_USAGE, ImageUsage
from sa_yolo.data.curation.split_assignment import assign_splits
from sa_yolo.data.detection_dataset import SPLITS, DetectionDataset
from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.images import IMAGE_SUFFIXES, read_header

NEGATIVE_SPLIT_RATIOS = (6, 2, 2)  # more are held out than of labelled images, because false positives are rare
_MIN_GROUP_COUNT = sum(NEGATIVE_SPLIT_RATIOS) // min(NEGATIVE_SPLIT_RATIOS)


def read_image_directory(directory: Path, flag: str) -> tuple[list[LabelledImage], int]:
    """Return the readable images in `directory`, without instances, and the count of all its image files.

    Raises:
        UserError: If no image is readable. The message names the option `flag`.
    """
    directory = directory.absolute()
    names = DirectoryIndex(directory).list_files(*IMAGE_SUFFIXES) if directory.is_dir() else []
    images = []
    for name in names:
        try:
            header = read_header(directory / name)
        except UserError:
            continue
        images.append(LabelledImage(directory / name, header.width, header.height, Instances.create_empty()))
    if not images:
        raise UserError(f"{flag} {directory} is not a directory with an image that can be read.")
    return images, len(names)


def add_negatives(
    scan: ImageScan, usages: Mapping[Path, ImageUsage], evaluation_split: str | None, seed: int, file_count: int
) -> tuple[DetectionDataset, list[str]]:
    """Add the scan's extra images to its dataset.

    Args:
        scan: The dataset in its final splits, with the negatives as its extra images.
        usages: How earlier models used each image. An image that they used keeps its split.
        evaluation_split: The split that receives all other negatives. With None, for training, they are split.
        seed: The seed for splitting them.
        file_count: The number of image files in the negatives' directory.

    Returns:
        The dataset with the negatives, and messages for the user.
    """
    dataset = scan.dataset
    duplicate_groups = scan.duplicate_groups
    labelled_groups = {duplicate_groups[image.path] for image in dataset.images}
    images = [image for image in scan.extra_images if duplicate_groups[image.path] not in labelled_groups]
    assignments = {image.path: SPLIT_BY_USAGE[usages[image.path]] for image in images if usages[image.path]}
    new_images = [image for image in images if image.path not in assignments]

    notes = []
    if evaluation_split is None and len({duplicate_groups[image.path] for image in new_images}) >= _MIN_GROUP_COUNT:
        ratios = NEGATIVE_SPLIT_RATIOS if dataset.splits["test"] else (*NEGATIVE_SPLIT_RATIOS[:2], 0)
        assignment = assign_splits(scan, images, ratios, seed, fixed_assignments=assignments)
        assignments = assignment.assignments
        notes = [f"Defect-free images: {message}" for message in assignment.messages]
    else:
        assignments |= {image.path: evaluation_split or "train" for image in new_images}

    parts = {split: [image for image in images if assignments[image.path] == split] for split in SPLITS}
    sizes = ", ".join(f"{len(members)} {split}" for split, members in parts.items())
    message = f"Defect-free images: {sizes}."
    if file_count > len(images):
        message += f" Left out: {file_count - len(images)} that cannot be read, or that the labelled dataset has too."
    splits = {split: dataset.splits[split] + parts[split] for split in SPLITS}
    return replace(dataset, splits=splits), [message, *notes]
