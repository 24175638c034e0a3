"""Resolve the user's path to a `ReviewDataset` and the directory that stores its decisions."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Literal

from sa_yolo.core.errors import UserError
from sa_yolo.data import split_files
from sa_yolo.data.formats import format_detection, read_dataset, segmented
from sa_yolo.data.formats.reader import ReaderContext
from sa_yolo.inference import records
from sa_yolo.inference.sources import FileInput, list_inputs
from sa_yolo.inspection.register.cameras import is_watch_directory
from sa_yolo.io import files
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.file_types import IMAGE_SUFFIXES
from sa_yolo.io.images import read_header
from sa_yolo.reports.tables import FINDINGS_FILE_NAME
from sa_yolo.review.dataset import ReviewDataset, ReviewImage
from sa_yolo.review.label_errors import load_labelled_dataset
from sa_yolo.review.results import find_report_results, identify_older_results, load_prediction_results
from sa_yolo.storage import review_store
from sa_yolo.storage.review_matching import MISSING_IMAGE_REMEDY
from sa_yolo.storage.review_records import ImageKey, PortablePath, ReviewSubject
from sa_yolo.storage.review_store import ReviewStore

_RUNS_DIRECTORY = Path("runs")
_MOVED_SUBJECT_SAMPLE_SIZE = 20  # reviewed images to compare, to recognize a directory that was moved


def load_review_dataset(
    path: Path, out: Path | None = None, model: Path | None = None, image_directories: Sequence[Path] = ()
) -> ReviewDataset:
    """Load the images and boxes to review. Nothing is written to an image or label directory.

    Args:
        path: The output of `predict` or `report`, unlabelled images, a dataset, or an earlier review of either.
        out: Where to store decisions on unlabelled images or a dataset. By default runs/review-NAME.
        model: For a dataset, a checkpoint or an export whose disagreements with the labels are shown first.
        image_directories: Directories that images were moved to. They are recorded in the store.
    """
    for directory in image_directories:
        if not directory.is_dir():
            raise UserError(f"--images {directory} is not a directory. Give the directory that contains the images.")
    dataset = _load_path(path, out, model, image_directories)
    if image_directories:
        with closing(ReviewStore(dataset.directory, create=True)) as store, store.write_transaction():
            store.add_image_directories(image_directories)
    dataset.image_directories += review_store.read_image_directories(dataset.directory)
    if dataset.report_directory:
        identify_older_results(dataset.images, dataset.report_directory)
    if dataset.kind == "results" and not dataset.image_directories:
        dataset.warnings += _warn_missing_inputs(dataset.images)
    return dataset


def is_review_of(directory: Path, path: Path) -> bool:
    """Return whether `directory` stores a review of the images or the dataset at `path`, which may have been moved."""
    subject = _read_subject(directory)
    if subject is None or not path.exists():
        return False
    if subject_paths := subject.location.find_existing_paths(directory):
        if subject_paths[0].samefile(path):
            return True
        if _has_content(subject_paths[0], subject):
            return False
    reviews = list(review_store.read_decisions(directory).values())[:_MOVED_SUBJECT_SAMPLE_SIZE]
    locator = ContentLocator()
    return any(
        review.content_id and locator.get_content_id(path / review.key.source) == review.content_id
        for review in reviews
    )


def _load_path(path: Path, out: Path | None, model: Path | None, image_directories: Sequence[Path]) -> ReviewDataset:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an output directory of `sa-yolo predict`, or an image directory.")
    if path.name in (records.JSON_FILE, review_store.STORE_FILE_NAME):
        path = path.parent
    subject = _read_subject(path)
    report_directory = path
    if subject is None and (path / FINDINGS_FILE_NAME).exists() and not (path / records.JSON_FILE).exists():
        path = find_report_results(report_directory)
    is_store_directory = subject is not None or (path / records.JSON_FILE).exists() or is_watch_directory(path)
    if is_store_directory and out is not None:
        raise UserError(f"--out {out} cannot be used, because decisions are stored in {path}. Omit --out.")
    if subject is not None:
        return _load_subject(path, subject, model, image_directories)
    if is_store_directory:
        if model is not None:
            raise UserError(f"--model {model} cannot be used, because {path} contains predictions. Omit --model.")
        return load_prediction_results(path, report_directory)
    has_labels = _has_labels(path)
    return _load_images(path, has_labels, model, lambda: _select_store_directory(out, path, has_labels))


def _load_subject(
    directory: Path, subject: ReviewSubject, model: Path | None, image_directories: Sequence[Path]
) -> ReviewDataset:
    """Load what `directory` is a review of. If that is missing or empty, an image directory replaces it."""
    paths = subject.location.find_existing_paths(directory)[:1]
    paths += [*image_directories, *review_store.read_image_directories(directory)]
    path = next((path for path in paths if _has_content(path, subject)), None)
    if path is None:
        raise UserError(
            f"{directory} is a review of {subject.location.absolute}, which is missing. {MISSING_IMAGE_REMEDY}"
        )
    return _load_images(path, subject.kind == "labels", model, lambda: directory)


def _has_content(path: Path, subject: ReviewSubject) -> bool:
    if subject.kind == "photos":
        return bool(DirectoryIndex(path).list_files(*IMAGE_SUFFIXES))
    return path.is_file() or any(path.iterdir())


def _read_subject(directory: Path) -> ReviewSubject | None:
    if not (directory / review_store.STORE_FILE_NAME).is_file():
        return None
    with review_store.open_for_reading(directory) as store:
        return store.read_subject()


def _has_labels(path: Path) -> bool:
    if path.is_file() or split_files.is_split_directory(path) or segmented.is_segment_directory(path):
        return True
    return bool(format_detection.find_label_files(ReaderContext(DirectoryIndex(path))))


def _load_images(
    path: Path, has_labels: bool, model: Path | None, select_directory: Callable[[], Path]
) -> ReviewDataset:
    """Load a dataset or unlabelled images. `select_directory` is called only if they are readable."""
    if has_labels:
        dataset = read_dataset(path)
        return load_labelled_dataset(dataset, _record_subject(select_directory(), "labels", path), model)
    if model is not None:
        raise UserError(
            f"{path} has no labels to compare with --model. To review the model's detections in these images, run "
            f"`sa-yolo predict {model} {path} --out found/` and then `sa-yolo review found/`."
        )
    images, warnings = _list_unlabelled_images(path)
    directory = _record_subject(select_directory(), "photos", path)
    return ReviewDataset("photos", directory, images, [], warnings=warnings, image_directories=[path])


def _list_unlabelled_images(path: Path) -> tuple[list[ReviewImage], list[str]]:
    root = os.path.abspath(path)
    images = []
    warnings = []
    for file in list_inputs([root]).inputs:
        assert isinstance(file, FileInput)
        name = Path(file.path).relative_to(root).as_posix()
        if file.is_video:
            warnings.append(f"Skipped {name}: a video's frames can be reviewed in the results of `sa-yolo predict`.")
            continue
        try:
            width, height, _ = read_header(file.path)
        except UserError as error:
            warnings.append(f"Skipped {name}: {error}.")
            continue
        images.append(ReviewImage(ImageKey(name), Path(file.path), width, height))
    if not images:
        raise UserError("\n  ".join([f"{path} contains no readable image.", *warnings[:3]]))
    return images, warnings


def _select_store_directory(out: Path | None, path: Path, has_labels: bool) -> Path:
    """Create or reuse the directory that stores the review of `path`, so that repeating the command resumes it."""
    directory = out or _find_default_directory(path, has_labels)
    if not _can_resume(directory, path, has_labels):
        files.check_output_directory(directory, (review_store.STORE_FILE_NAME, records.JSON_FILE), [path])
        if out is None:
            files.create_output_directory(_RUNS_DIRECTORY)
        files.create_output_directory(directory)
    return directory


def _record_subject(directory: Path, kind: Literal["photos", "labels"], path: Path) -> Path:
    with closing(ReviewStore(directory, create=True)) as store, store.write_transaction():
        store.set_subject(ReviewSubject(kind, PortablePath.from_path(path, directory)))
    return directory


def _find_default_directory(path: Path, has_labels: bool) -> Path:
    name = f"review-{path.resolve().name}"
    candidates = (_RUNS_DIRECTORY / (f"{name}-{index}" if index > 1 else name) for index in count(1))
    return next(
        directory for directory in candidates if not directory.exists() or _can_resume(directory, path, has_labels)
    )


def _can_resume(directory: Path, path: Path, has_labels: bool) -> bool:
    subject = _read_subject(directory)
    return subject is not None and (subject.kind == "labels") == has_labels and is_review_of(directory, path)


def _warn_missing_inputs(images: list[ReviewImage]) -> list[str]:
    missing = list(dict.fromkeys(image.key.source for image in images if image.file is None))
    if not missing:
        return []
    return [
        f"{len(missing):,} input(s) are streams, or are no longer where `predict` read them, such as {missing[0]}. "
        f"{MISSING_IMAGE_REMEDY}"
    ]
