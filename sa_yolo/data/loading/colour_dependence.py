"""Detect classes that only colour separates, which colour-destroying augmentation would make indistinguishable."""

from collections.abc import Callable, Sequence
from itertools import combinations

import cv2
import numpy as np

from sa_yolo.core.instances import LabelledImage

COLOUR_TRANSFORMS = ("ChannelShuffle", "ToGray")
_MAX_SAMPLE_COUNT = 60  # for each class
_MIN_SAMPLE_COUNT = 3
_PATCH_SIDE = 16
_NEIGHBOUR_COUNT = 3
_MIN_COLOUR_ACCURACY = 0.85
_MIN_ACCURACY_GAIN = 0.1  # of colour over shape and texture


def find_colour_dependent_classes(
    images: Sequence[LabelledImage], load_pixels: Callable[[LabelledImage], np.ndarray]
) -> tuple[int, int] | None:
    """Return the labels of two classes that colour separates well, and clearly better than shape and texture do.

    Args:
        images: The training images.
        load_pixels: Returns an image's RGB pixels at any size.
    """
    boxes_by_label: dict[int, list[tuple[LabelledImage, np.ndarray]]] = {}
    for image in images:
        instances = image.instances.select(~image.instances.ignored)
        for label, box in zip(instances.labels.tolist(), instances.boxes, strict=True):
            boxes_by_label.setdefault(label, []).append((image, box))
    labels = sorted(label for label, boxes in boxes_by_label.items() if len(boxes) >= _MIN_SAMPLE_COUNT)
    if len(labels) < 2:
        return None

    colours, shapes = {}, {}
    for label in labels:
        boxes = boxes_by_label[label]
        samples = boxes[:: -(-len(boxes) // _MAX_SAMPLE_COUNT)]
        features = [_extract_features(image, load_pixels(image), box) for image, box in samples]
        colours[label], shapes[label] = map(np.array, zip(*features, strict=True))
    for first, second in combinations(labels, 2):
        colour_accuracy = _measure_accuracy(colours[first], colours[second])
        shape_accuracy = _measure_accuracy(shapes[first], shapes[second])
        if colour_accuracy >= max(_MIN_COLOUR_ACCURACY, shape_accuracy + _MIN_ACCURACY_GAIN):
            return first, second
    return None


def _extract_features(image: LabelledImage, pixels: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a box's chromaticity, and its features that neither colour nor brightness affects."""
    scaled_box = box * pixels.shape[1] / image.width
    left, top = np.minimum(scaled_box[:2].astype(int), np.subtract(pixels.shape[1::-1], 1))
    right, bottom = np.maximum(np.ceil(scaled_box[2:]).astype(int), (left + 1, top + 1))
    patch = cv2.resize(pixels[top:bottom, left:right], (_PATCH_SIDE,) * 2, interpolation=cv2.INTER_AREA).astype(float)
    centre = slice(_PATCH_SIDE // 4, -_PATCH_SIDE // 4)
    mean_colour = patch[centre, centre].mean((0, 1)) + 1

    deviations = np.linalg.norm(patch - patch.mean((0, 1)), axis=2)
    contrast = deviations.mean() + 1
    gradients = [np.linalg.norm(np.diff(patch, axis=axis), axis=2).mean() / contrast for axis in (0, 1)]
    log_sides = np.log(scaled_box[2:] - scaled_box[:2])
    shape = [log_sides.sum(), log_sides[0] - log_sides[1], *gradients, deviations[centre, centre].mean() / contrast]
    return mean_colour / mean_colour.sum(), np.array(shape)


def _measure_accuracy(first: np.ndarray, second: np.ndarray) -> float:
    """Return the balanced leave-one-out accuracy of a k-nearest-neighbour classifier on two classes' features."""
    features = np.concatenate([first, second])
    features = features / (features.std(0) + 1e-6)
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    np.fill_diagonal(distances, np.inf)
    is_first = np.arange(len(features)) < len(first)
    is_correct = (is_first[distances.argsort(1)[:, :_NEIGHBOUR_COUNT]].mean(1) > 0.5) == is_first
    return float(is_correct[is_first].mean() + is_correct[~is_first].mean()) / 2
