"""Infer from a dataset's labels which classes are equipment rather than defects."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa
from sa_yolo.core.instances import LabelledImage

MIN_CONTAINMENT_IOA = 0.7  # the minimum fraction of a box's area inside a larger box, for it to lie on that object
_MIN_CONTAINED_FRACTION = 1 / 3  # of another class's boxes, that an equipment class must contain


def find_equipment_classes(images: Sequence[LabelledImage]) -> list[int]:
    """Return the labels of the classes whose boxes contain another class's boxes, as an insulator contains defects.

    Class frequency is no indicator: every image of a leak dataset shows a leak, and a clean flight shows none.
    """
    class_count = 1 + max((int(image.instances.labels.max(initial=0)) for image in images), default=0)
    box_counts = np.zeros(class_count)
    contained_counts = np.zeros((class_count, class_count))  # indexed by (inner class, outer class)
    for image in images:
        instances = image.instances.select(~image.instances.ignored)
        np.add.at(box_counts, instances.labels, 1)
        for label in np.unique(instances.labels):
            class_boxes = instances.boxes[instances.labels == label]
            others = instances.select(instances.labels != label)
            is_inside = compute_pairwise_ioa(others.boxes, class_boxes) >= MIN_CONTAINMENT_IOA
            is_smaller = 2 * compute_areas(others.boxes)[:, None] <= compute_areas(class_boxes)
            np.add.at(contained_counts[:, label], others.labels[(is_inside & is_smaller).any(1)], 1)
    fractions = contained_counts / np.maximum(box_counts, 1)[:, None]
    return np.flatnonzero((fractions >= _MIN_CONTAINED_FRACTION).any(0)).tolist()
