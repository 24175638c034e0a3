"""Read a `sa-yolo review` directory. Only human decisions are read, never unreviewed model output."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import create_polygon_column, serialize_polygons
from sa_yolo.data.detection_dataset import DatasetProblem, DetectionDataset, summarize_problems
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.io.images import read_header
from sa_yolo.storage import review_store
from sa_yolo.storage.review_matching import MISSING_IMAGE_REMEDY, ReviewMatcher, find_checked_file
from sa_yolo.storage.review_records import BoxDecision, ImageKey, ImageReview, ReviewIndex, format_box_key

_CHANGED_LABEL_MESSAGE = "a label has changed since it was reviewed, so an earlier decision on it is not applied"


def is_review_directory(directory: Path) -> bool:
    return (directory / review_store.STORE_FILE_NAME).is_file()


def make_nothing_checked_error(directory: Path) -> UserError:
    return UserError(
        f"No image in {directory} is marked as wholly checked, and only those are training data. "
        f"Mark some in `sa-yolo review {directory}`."
    )


def read_review(directory: Path, read_source: Callable[[Path], DetectionDataset]) -> DetectionDataset:
    """Return the wholly checked images or, for a review of a dataset, that entire dataset with its corrections.

    Args:
        directory: Contains review.sqlite.
        read_source: Reads the dataset that was reviewed.
    """
    with review_store.open_for_reading(directory) as store:
        subject = store.read_subject()
        class_names = store.read_class_names()
        image_directories = store.read_image_directories()
        reviews = store.read_reviews()
    source_paths = subject.location.find_existing_paths(directory) if subject else []
    if subject is None or subject.kind == "photos":
        locator = ContentLocator([*image_directories, *filter(Path.is_dir, source_paths)])
        return _read_checked_images(directory, class_names, reviews, locator)
    if not source_paths:
        raise UserError(
            f"{directory} corrects the labels of {subject.location.absolute}, which is missing. {MISSING_IMAGE_REMEDY}"
        )
    return _apply_corrections(directory, read_source(source_paths[0]), class_names, reviews)


def _read_checked_images(
    directory: Path, class_names: list[str], reviews: ReviewIndex, locator: ContentLocator
) -> DetectionDataset:
    images = {}  # by path, so that the latest check wins if two reviewed copies resolve to one file
    problems = []
    for review in sorted(reviews, key=lambda review: review.check_revision):
        if review.check is None or not review.check.checked:
            continue
        try:
            path = _require_unchanged(find_checked_file(review, directory, locator), review)
        except UserError as error:
            problems.append(DatasetProblem(review.check.file.relative, f"left out: {error}"))
            continue
        instances = convert_to_instances(review.list_accepted_boxes(), class_names)
        unlabelled = tuple(map(class_names.index, review.list_unchecked_classes(class_names)))
        images[path] = LabelledImage(path, review.width, review.height, instances, unlabelled_classes=unlabelled)
    if problems and not images:
        heading = f"None of the checked images of {directory} can be used. {MISSING_IMAGE_REMEDY}"
        raise UserError("\n  ".join([heading, *summarize_problems(problems)]))
    if not images:
        raise make_nothing_checked_error(directory)
    unchecked_count = sum(bool(review.list_accepted_boxes()) and not review.is_checked for review in reviews)
    if unchecked_count:
        message = f"left out: {unchecked_count} image(s) with accepted boxes, which are not marked as wholly checked"
        problems.append(DatasetProblem(review_store.STORE_FILE_NAME, message))
    splits = {"train": [images[path] for path in sorted(images)], "val": [], "test": []}
    return DetectionDataset(directory, "review", class_names, splits, problems, directory)


def _require_unchanged(path: Path | None, review: ImageReview) -> Path:
    if path is None or read_header(path)[:2] != (review.width, review.height):
        raise UserError("the image is missing, or has changed since it was checked (see `sa-yolo review --images`)")
    return path


def _apply_corrections(
    directory: Path, dataset: DetectionDataset, stored_names: list[str], reviews: ReviewIndex
) -> DetectionDataset:
    """The dataset's images are already fully labelled, so each correction applies immediately."""
    class_names = list(dict.fromkeys([*dataset.class_names, *stored_names]))
    added_names = class_names[len(dataset.class_names) :]
    files = {ImageKey(dataset.get_image_name(image)): image.path for image in dataset.images}
    matcher = ReviewMatcher(reviews, files, ContentLocator().get_content_id)
    matches = {files[key]: review for key in matcher.iterate_candidate_keys() if (review := matcher.match_review(key))}

    problems = list(dataset.problems)

    def correct_image(image: LabelledImage) -> LabelledImage:
        review = matches.get(image.path)
        unchecked_names = review.list_unchecked_classes(added_names) if review else added_names
        image = replace(image, unlabelled_classes=(*image.unlabelled_classes, *map(class_names.index, unchecked_names)))
        if review is None:
            return image
        keep_mask = np.ones(len(image.instances), bool)
        changed_boxes = [box for box in review.list_accepted_boxes() if box.origin != "label"]
        labels = zip(image.instances.labels, image.instances.boxes.tolist(), strict=True)
        label_keys = [format_box_key(class_names[label], xyxy) for label, xyxy in labels]
        decisions = review.match_label_decisions(dict.fromkeys(label_keys))
        if len(decisions) < sum(box.origin == "label" for box in review.boxes.values()):
            problems.append(DatasetProblem(dataset.get_image_name(image), _CHANGED_LABEL_MESSAGE))
        for index, key in enumerate(label_keys):
            box = decisions.get(key)
            if box is None or image.instances.ignored[index]:
                continue
            if box.status == "rejected":
                keep_mask[index] = False
            elif box.current_key != box.key or box.polygons is not None:
                keep_mask[index] = False
                mask = serialize_polygons(image.instances.polygons[index]) if image.instances.has_masks[index] else None
                changed_boxes.append(replace(box, polygons=box.resolve_polygons(mask)))
        instances = Instances.concatenate(
            [image.instances.select(keep_mask), convert_to_instances(changed_boxes, class_names)]
        )
        return replace(image, instances=instances, category_ids=None)

    matched_row_ids = {review.row_id for review in matches.values()}
    if unmatched_count := sum(review.row_id not in matched_row_ids for review in reviews):
        message = f"left out: the corrections of {unmatched_count} image(s) that are missing or were replaced"
        problems.append(DatasetProblem(review_store.STORE_FILE_NAME, message))
    # Without parts, a recorded origin resolves to the review directory and not to its source datasets.
    corrected_dataset = dataset.map_images(correct_image)
    return replace(
        corrected_dataset, class_names=class_names, format="review", problems=problems, origin=directory, parts=()
    )


def convert_to_instances(boxes: list[BoxDecision], class_names: list[str]) -> Instances:
    instances = Instances.from_table([(*box.xyxy, 1, class_names.index(box.class_name)) for box in boxes])
    return replace(instances, polygons=create_polygon_column(box.parse_polygons() for box in boxes))
