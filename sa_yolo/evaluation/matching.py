"""Match detections to ground truth by COCO's rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa, compute_pairwise_iou
from sa_yolo.core.instances import Instances, LabelledImage

MATCH_IOU = 0.5
LOOSE_MATCH_IOU = 0.1  # enough to direct an inspector to the object
FALSE_POSITIVE = -1  # a detection that matches no ground truth box
IGNORED = -2  # an unmatched detection inside an ignored region of its class


class MatchResults(NamedTuple):
    """A split's matching results: one row per true or false positive and, in `true_*`, one per ground truth box."""

    scores: np.ndarray
    labels: np.ndarray
    is_true_positive: np.ndarray
    areas: np.ndarray  # a true positive has the area of its ground truth box
    image_indices: np.ndarray  # the index of the detection's image
    true_labels: np.ndarray
    true_areas: np.ndarray
    true_image_indices: np.ndarray

    def select_class(self, label: int) -> "MatchResults":
        return self._select(self.labels == label, self.true_labels == label)

    def select_area_range(self, min_area: float, max_area: float) -> "MatchResults":
        """Return the rows whose area is at least `min_area` and below `max_area`."""
        detection_mask = (min_area <= self.areas) & (self.areas < max_area)
        target_mask = (min_area <= self.true_areas) & (self.true_areas < max_area)
        return self._select(detection_mask, target_mask)

    def apply_thresholds(self, thresholds: np.ndarray) -> "MatchResults":
        """Drop the detections that score below their class's entry in `thresholds`."""
        return self._select(self.scores >= thresholds[self.labels], np.ones(len(self.true_labels), bool))

    def _select(self, detection_mask: np.ndarray, target_mask: np.ndarray) -> "MatchResults":
        columns = self._asdict().items()
        return MatchResults(
            *(column[target_mask if name.startswith("true_") else detection_mask] for name, column in columns)
        )


def get_ground_truth(image: LabelledImage) -> Instances:
    """Return the image's instances and ignored regions. For an unlabelled class, the whole image is ignored."""
    labels = np.array(image.unlabelled_classes, np.int64)
    if not len(labels):
        return image.instances
    image_boxes = np.array([[0, 0, image.width, image.height]] * len(labels), np.float32)
    return Instances.concatenate([image.instances, Instances(image_boxes, labels, ignored=np.ones(len(labels), bool))])


def match_detections(targets: Instances, detections: Instances, min_iou: float = MATCH_IOU) -> np.ndarray:
    """Return, for each detection, the index of its match in `targets`, or else FALSE_POSITIVE or IGNORED.

    As in COCO, detections are matched greedily by descending score, and each ground truth box matches at most once.
    An ignored region absorbs any number of the remaining detections that lie at least half inside it.
    """
    same_class = detections.labels[:, None] == targets.labels
    target_indices = _match_greedily(
        compute_pairwise_iou(detections.boxes, targets.boxes), same_class & ~targets.ignored, min_iou
    )
    is_inside = compute_pairwise_ioa(detections.boxes, targets.boxes[targets.ignored]) >= MATCH_IOU
    in_ignored_region = (is_inside & same_class[:, targets.ignored]).any(1)
    target_indices[(target_indices == FALSE_POSITIVE) & in_ignored_region] = IGNORED
    return target_indices


def find_false_negatives(targets: Instances, target_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the false negatives in `targets`, given the result of `match_detections`."""
    return np.setdiff1d(np.flatnonzero(~targets.ignored), target_indices)


def match_split(
    images: Sequence[LabelledImage], detections: Sequence[Instances], min_iou: float = MATCH_IOU
) -> MatchResults:
    """Match a whole split. Ignored regions, and the detections that they absorb, get no row."""
    pairs = enumerate(zip(images, detections, strict=True))
    parts = [
        _match_image(get_ground_truth(image), instances, image_index, min_iou)
        for image_index, (image, instances) in pairs
    ]
    return MatchResults(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _match_image(targets: Instances, detections: Instances, image_index: int, min_iou: float) -> MatchResults:
    target_indices = match_detections(targets, detections, min_iou)
    is_true_positive = target_indices >= 0
    target_areas = compute_areas(targets.boxes)
    detection_areas = compute_areas(detections.boxes)
    detection_areas[is_true_positive] = target_areas[target_indices[is_true_positive]]
    matches = MatchResults(
        scores=detections.scores.astype(np.float64),
        labels=detections.labels,
        is_true_positive=is_true_positive,
        areas=detection_areas,
        image_indices=np.full(len(detections), image_index),
        true_labels=targets.labels,
        true_areas=target_areas,
        true_image_indices=np.full(len(targets), image_index),
    )
    return matches._select(target_indices != IGNORED, ~targets.ignored)


def compute_confusion_matrix(
    images: Sequence[LabelledImage], detections: Sequence[Instances], class_count: int
) -> np.ndarray:
    """Return (classes + 1, classes + 1) counts by true (rows) and predicted class, with the background last."""
    background = class_count
    counts = np.zeros((class_count + 1, class_count + 1), np.int64)
    for image, instances in zip(images, detections, strict=True):
        targets = get_ground_truth(image)
        # Same-class matches come first, so that the diagonal agrees with precision and recall.
        target_indices = match_detections(targets, instances)
        is_missed = np.isin(np.arange(len(targets)), find_false_negatives(targets, target_indices))
        is_false_positive = target_indices == FALSE_POSITIVE
        confused = _match_greedily(
            compute_pairwise_iou(instances.boxes, targets.boxes), allowed=is_false_positive[:, None] & is_missed
        )
        target_indices[is_false_positive] = confused[is_false_positive]

        is_matched = target_indices >= 0
        np.add.at(counts, (targets.labels[target_indices[is_matched]], instances.labels[is_matched]), 1)
        np.add.at(counts, (background, instances.labels[target_indices == FALSE_POSITIVE]), 1)
        np.add.at(counts, (targets.labels[find_false_negatives(targets, target_indices)], background), 1)
    return counts


def _match_greedily(ious: np.ndarray, allowed: np.ndarray, min_iou: float = MATCH_IOU) -> np.ndarray:
    """Assign each row in order to the unassigned, allowed column with the highest IoU, or to FALSE_POSITIVE."""
    ious = np.where(allowed, ious, 0)
    target_indices = np.full(len(ious), FALSE_POSITIVE)
    for row in np.flatnonzero((ious >= min_iou).any(1)):
        best = ious[row].argmax()
        if ious[row, best] >= min_iou:
            target_indices[row] = best
            ious[:, best] = 0
    return target_indices
