"""Export checked images as a dataset, or unchecked ones as labelling tasks. Every export includes its image files."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.io import files
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.io.directory import normalize_case
from sa_yolo.io.images import decode_image, read_header, save_image
from sa_yolo.review import writers
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.session import ReviewSession, is_undecided
from sa_yolo.storage.review_matching import MISSING_IMAGE_REMEDY, find_checked_file
from sa_yolo.storage.review_records import BoxDecision, ImageReview

EXPORTS_DIRECTORY = "exports"
_CHECKED_IMAGE_WRITERS = {"yolo": writers.write_yolo_dataset, "coco": writers.write_coco_dataset}
_UNCHECKED_IMAGE_WRITERS = {"cvat": writers.write_cvat_tasks, "label-studio": writers.write_label_studio_tasks}
FORMATS = _CHECKED_IMAGE_WRITERS | _UNCHECKED_IMAGE_WRITERS
_COPIED_SUFFIXES = (".jpg", ".jpeg", ".png")


class ImageSnapshot(NamedTuple):
    """An image to export, with its decisions at the start of the export."""

    image: ReviewImage
    boxes: list[BoxDecision]
    review: ImageReview


class DatasetExportResult(NamedTuple):
    directory: Path
    image_count: int
    skip_reasons: list[str]  # one for each skipped image

    def __str__(self) -> str:
        text = f"Wrote {self.image_count:,} image(s) to {self.directory}."
        return (
            f"{text} Skipped {len(self.skip_reasons):,}, such as {self.skip_reasons[0]}" if self.skip_reasons else text
        )


class DatasetExportJob:
    """One export. The constructor takes a snapshot of the decisions, so that `write_export` can run on another thread.

    Args:
        session: The review, whose reviewed images must have been identified.
        format: A key of `FORMATS`. yolo and coco export the checked images, and the others the unchecked ones.
    """

    def __init__(self, session: ReviewSession, format: str) -> None:
        self._format = format
        self._directory = session.dataset.directory
        self._class_names = session.class_names
        self._image_loader = session.image_loader
        self._locator = ContentLocator(session.dataset.image_directories)
        self._exports_checked = format in _CHECKED_IMAGE_WRITERS
        self._snapshots = _select_images(session, self._exports_checked)
        if self._exports_checked:
            self._snapshots += _select_unlisted_images(session, self._snapshots)
        if not self._snapshots:
            state = "marked as wholly checked" if self._exports_checked else "left unchecked"
            raise UserError(f"No image is {state} in {self._directory}, so there is nothing to export as {format}.")

    def write_export(self, out: Path | None) -> DatasetExportResult:
        """Write the export. Images that cannot be exported are skipped, and reported in the result.

        Args:
            out: An empty or new directory. None creates exports/FORMAT-N beside review.sqlite.

        Raises:
            UserError: If no image can be exported. Nothing is left in the output directory.
        """
        if out is not None and out.exists() and any(out.iterdir()):
            raise UserError(f"--out {out} is not empty. Choose another directory, or omit --out.")
        candidates = (self._directory / EXPORTS_DIRECTORY / f"{self._format}-{index}" for index in count(1))
        out = out or next(directory for directory in candidates if not directory.exists())
        exported_images: list[writers.ExportedImage] = []
        skip_reasons = []
        used_names = {"classes"}  # classes.txt would be read as the class list
        with ExitStack() as stack:
            for snapshot in self._snapshots:
                try:
                    source = self._load_source(snapshot)
                except UserError as error:
                    skip_reasons.append(str(error))
                    continue
                if not exported_images:
                    stack.enter_context(files.lock_output_directory(out, "export"))
                    (out / writers.IMAGES_DIRECTORY).mkdir()
                image, boxes, review = snapshot
                path = _write_image(source, out / writers.IMAGES_DIRECTORY, _reserve_unique_name(image, used_names))
                unlabelled = review.list_unchecked_classes(self._class_names)
                exported_images.append(writers.ExportedImage(path.name, image.width, image.height, boxes, unlabelled))
            if not exported_images:
                raise UserError(f"None of the {len(skip_reasons):,} image(s) can be exported. {skip_reasons[0]}")
            FORMATS[self._format](out, exported_images, self._class_names)
        return DatasetExportResult(out, len(exported_images), skip_reasons)

    def _load_source(self, snapshot: ImageSnapshot) -> Path | np.ndarray:
        """Return the file to copy, or the pixels to encode if tools would disagree on its orientation or format."""
        image, _, review = snapshot
        if not self._exports_checked:
            file = self._image_loader.find_file(image) if image.key.has_own_file else None
            return file if file and _is_copyable(file, image) else self._image_loader.load_pixels(image)
        if self._format == "yolo" and (unchecked_classes := review.list_unchecked_classes(self._class_names)):
            raise UserError(
                f"{image.title}: it was checked before the classes {unchecked_classes} were added, and YOLO labels "
                "would make it a negative for them. Check it again, or export coco."
            )
        file = find_checked_file(review, self._directory, self._locator)
        if file is None or read_header(file)[:2] != (review.width, review.height):
            raise UserError(
                f"{image.title}: the file is missing, or has changed since it was checked. {MISSING_IMAGE_REMEDY}"
            )
        return file if _is_copyable(file, image) else decode_image(file)


def _select_images(session: ReviewSession, is_checked: bool) -> list[ImageSnapshot]:
    """An unchecked video frame is selected only if triage shows it or it has an accepted box."""
    snapshots = []
    for image in session.dataset.images:
        review = session.get_review(image)
        if review.is_checked != is_checked:
            continue
        is_in_triage = any(box.priority is not None and box.origin == "finding" for box in image.proposals)
        if image.key.frame is not None and not (is_checked or is_in_triage or review.list_accepted_boxes()):
            continue
        boxes = [box for box in session.list_boxes(image) if box.status == "accepted" or is_undecided(box)]
        snapshots.append(ImageSnapshot(image, boxes, replace(review)))
    return snapshots


def _select_unlisted_images(session: ReviewSession, snapshots: list[ImageSnapshot]) -> list[ImageSnapshot]:
    """Select the checked images that are no longer in the dataset, such as those moved to an --images directory."""
    listed_row_ids = {snapshot.review.row_id for snapshot in snapshots}
    return [
        ImageSnapshot(
            ReviewImage(review.key, None, review.width, review.height), review.list_accepted_boxes(), replace(review)
        )
        for review in session.reviews
        if review.is_checked and review.row_id not in listed_row_ids
    ]


def _is_copyable(file: Path, image: ReviewImage) -> bool:
    return file.suffix.lower() in _COPIED_SUFFIXES and read_header(file) == (image.width, image.height, 1)


def _reserve_unique_name(image: ReviewImage, used_names: set[str]) -> str:
    """Return a stem that is unique within the export, even on a case-insensitive file system."""
    source, frame, page = image.key
    stem = "".join(character if character.isalnum() or character in "-_" else "_" for character in Path(source).stem)
    if not image.key.has_own_file:
        stem += f"_{page or frame or 0:06}"
    names = (f"{stem}-{index}" if index > 1 else stem for index in count(1))
    name = next(name for name in names if normalize_case(name) not in used_names)
    used_names.add(normalize_case(name))
    return name


def _write_image(source: Path | np.ndarray, directory: Path, name: str) -> Path:
    if isinstance(source, Path):
        return Path(shutil.copyfile(source, directory / f"{name}{source.suffix}"))
    path = directory / f"{name}.jpg"
    save_image(Image.fromarray(source), path, quality=95, subsampling=0)
    return path
