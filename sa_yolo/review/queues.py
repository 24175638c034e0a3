"""The review queues: the orders in which the page presents boxes or images."""

from typing import NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inference.ood import compute_ood_descriptor
from sa_yolo.io.images import decode_image
from sa_yolo.review.active_learning import compute_uncertainty, rank_unchecked_images
from sa_yolo.review.dataset import ReviewDataset, ReviewImage
from sa_yolo.review.session import ReviewSession

_DESCRIPTOR_SAMPLE_SIZE = 300  # images to sample if `predict` has stored no descriptors
_DESCRIPTOR_IMAGE_SIDE = 640


class QueueEntry(NamedTuple):
    """One box or image in a queue. The page receives it as an array, in this field order."""

    image_index: int  # into `ReviewDataset.images`
    key: str | None  # of a box, or None for the whole image
    is_done: bool


def build_triage_queue(session: ReviewSession, near_misses: bool = False) -> list[QueueEntry]:
    """Return the findings, or the near misses, grouped by image, in descending order of each image's top priority."""
    boxes_by_image = []
    for image_index, image in enumerate(session.dataset.images):
        boxes = [box for box in image.proposals if box.priority is not None]
        boxes = [box for box in boxes if (box.origin == "near miss") == near_misses]
        if boxes:
            boxes_by_image.append((image_index, sorted(boxes, key=lambda box: -(box.priority or 0))))
    boxes_by_image.sort(key=lambda pair: -(pair[1][0].priority or 0))

    entries = []
    for image_index, boxes in boxes_by_image:
        review = session.get_review(session.dataset.images[image_index])
        for key in dict.fromkeys(box.key for box in boxes):
            is_decided = key in review.boxes and review.boxes[key].status != "unchecked"
            entries.append(QueueEntry(image_index, key, is_decided or review.is_checked))
    return entries


def build_image_queue(session: ReviewSession) -> list[QueueEntry]:
    """Return every image, in dataset order. One is done if its check covers every class."""
    reviews = map(session.get_review, session.dataset.images)
    return [
        QueueEntry(image_index, None, review.is_checked and not review.list_unchecked_classes(session.class_names))
        for image_index, review in enumerate(reviews)
    ]


def build_active_learning_queue(dataset: ReviewDataset, entries: list[QueueEntry]) -> list[QueueEntry]:
    """Reorder `build_image_queue`'s entries: checked images first, then by active learning. It may decode images."""
    _compute_missing_descriptors(dataset.images)
    usable_entries = [entry for entry in entries if _may_have_file(dataset, dataset.images[entry.image_index])]
    described_entries = [entry for entry in usable_entries if dataset.images[entry.image_index].descriptor is not None]
    images = [dataset.images[entry.image_index] for entry in described_entries]
    order = rank_unchecked_images(
        np.array([image.descriptor for image in images]),
        np.array([_compute_image_uncertainty(image, dataset.thresholds) for image in images]),
        np.array([image.ood_score for image in images]),
        np.array([entry.is_done for entry in described_entries], bool),
    )
    checked_entries = [entry for entry in entries if entry.is_done]
    return list(dict.fromkeys([*checked_entries, *(described_entries[index] for index in order), *usable_entries]))


def _may_have_file(dataset: ReviewDataset, image: ReviewImage) -> bool:
    return bool(image.file or image.content_id or dataset.image_directories)


def _compute_image_uncertainty(image: ReviewImage, thresholds: dict[str, float]) -> float:
    boxes = [box for box in image.proposals if box.class_name in thresholds]
    return compute_uncertainty([box.score or 0 for box in boxes], [thresholds[box.class_name] for box in boxes])


def _compute_missing_descriptors(images: list[ReviewImage]) -> None:
    if any(image.descriptor is not None for image in images):
        return
    file_images = [image for image in images if image.key.has_own_file and image.file]
    for image in file_images[:: max(1, -(-len(file_images) // _DESCRIPTOR_SAMPLE_SIZE))]:
        try:
            image.descriptor = compute_ood_descriptor(decode_image(str(image.file), _DESCRIPTOR_IMAGE_SIDE)).tolist()
        except UserError:
            continue  # the page reports the error when it reaches this image
