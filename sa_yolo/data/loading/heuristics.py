"""Heuristics that derive settings from the training images."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import MAX_STRIDE, MIN_INPUT_SIDE, Letterbox

DEFAULT_IMAGE_SIZE = 640
SIZE_QUANTILE = 0.9  # of the image sizes determines the input size, so that outliers do not
# The short side of a class's small boxes, in input pixels. The finest feature map has stride 8.
MIN_BOX_SIDE = 12
TARGET_BOX_SIDE = 16
# Memory grows with the input, so tiling is used beyond these multiples of the default square's area and side.
MAX_INPUT_AREA_RATIO = 2.5
MAX_INPUT_SIDE_RATIO = 2
MIN_STEPS = 1000
_MAX_TOLERATED_SHORTFALL = 1.25  # a run this close to MIN_STEPS is not doubled
MAX_REPEATS = 20
MAX_DATASET_REPEATS = 10  # limits overfitting to a dataset of a few images
_MIN_SIZE_GAIN = 1.1  # a costlier resolution must enlarge the boxes by at least this factor


class TrainingResolution(NamedTuple):
    """The image size and tile size to train at, and a message for the user."""

    image_size: int
    tile_size: int | None
    message: str | None = None


class EpochRepeats(NamedTuple):
    """The number of passes over the training images in one epoch, and a message for the user."""

    pass_count: int
    message: str | None = None


def choose_resolution(
    images: Sequence[LabelledImage],
    class_names: Sequence[str],
    image_size: int | None = None,
    tile: bool | None = None,
    tile_size: int | None = None,
    default_size: int = DEFAULT_IMAGE_SIZE,
) -> TrainingResolution:
    """Return the cheapest image size and tile size that keep every class's boxes large enough to learn.

    Args:
        images: The training images.
        class_names: Their classes, for the message.
        image_size: The user's image size, if any. It is kept, and tiling is then used only on request.
        tile: Whether the user enabled or disabled tiling. With None, it is decided here.
        tile_size: The user's tile size, if any.
        default_size: The image size for a dataset that needs no other.

    Example:
        >>> defect = Instances(np.float32([[0, 0, 30, 30]]), np.int64([0]))
        >>> choose_resolution([LabelledImage("a.jpg", 4000, 3000, defect)], ["crack"])[:2]
        (640, 1184)
    """
    boxes = _TrainingBoxes(images)
    best = _find_best_resolution(images, boxes, default_size, may_tile=True)
    if image_size is None and tile_size is None and not tile:
        selected = best if tile is None else _find_best_resolution(images, boxes, default_size, may_tile=False)
        reason = _explain_resolution(selected, boxes, class_names, default_size)
    else:
        image_size = image_size or default_size
        selected = TrainingResolution(image_size, tile_size or (image_size if tile else None))
        reason = None
    sentences = filter(None, [reason, _suggest_resolution(selected, best, boxes, class_names)])
    return selected._replace(message=" ".join(sentences) or None)


def choose_repeats(image_count: int, batch_size: int, epochs: int) -> EpochRepeats:
    """Lengthen the epochs of a small dataset, so that a run takes at least about `MIN_STEPS` steps.

    Longer epochs, unlike more epochs, preserve the warm-up's fraction of the run and the number of validations.

    Args:
        image_count: The number of training images.
        batch_size: The number of samples in one optimizer step.
        epochs: The length of the run.

    Example:
        >>> choose_repeats(image_count=30, batch_size=8, epochs=100).pass_count
        3
    """
    shortfall = MIN_STEPS * batch_size / (image_count * epochs)
    if shortfall <= _MAX_TOLERATED_SHORTFALL:
        return EpochRepeats(1)
    pass_count = min(MAX_REPEATS, math.ceil(shortfall))
    steps = epochs * math.ceil(pass_count * image_count / batch_size)
    message = (
        f"With only {image_count} training image(s), each epoch iterates over them {pass_count} times: "
        f"{steps} steps in all."
    )
    return EpochRepeats(pass_count, message)


def balance_datasets(datasets: Sequence[Sequence[LabelledImage]]) -> list[LabelledImage]:
    """Concatenate `datasets`, with each smaller one oversampled to about the size of the largest.

    Example:
        >>> balance_datasets([["old"] * 280, ["new"] * 30]).count("new")
        270
    """
    largest = max(map(len, datasets))
    images: list[LabelledImage] = []
    for dataset_images in filter(None, datasets):
        images += list(dataset_images) * min(MAX_DATASET_REPEATS, round(largest / len(dataset_images)))
    return images


def compute_input_size(
    images: Sequence[LabelledImage], image_size: int, tile_size: int | None = None
) -> tuple[int, int]:
    """Return the smallest input width and height that fit 90% of the images, or of their tiles.

    Example:
        >>> compute_input_size([LabelledImage("a.jpg", 1920, 1080, Instances.create_empty())], 640)
        (640, 384)
    """
    input_sizes = []
    for image in images:
        width = min(image.width, tile_size or image.width)
        height = min(image.height, tile_size or image.height)
        input_sizes.append(Letterbox(width, height, image_size, "tight").input_size)
    width, height = np.quantile(input_sizes, SIZE_QUANTILE, axis=0, method="inverted_cdf").tolist()
    return width, height


def compute_box_sizes(images: Sequence[LabelledImage], image_size: int, tile_size: int | None = None) -> np.ndarray:
    """Return the width and height (N, 2) of every box in input pixels, without ignored regions, for fitting anchors."""
    return _TrainingBoxes(images).scale_sizes(TrainingResolution(image_size, tile_size))


class _SizeGain(NamedTuple):
    """The size of one class's small boxes at two resolutions."""

    before: float
    after: float
    label: int


class _TrainingBoxes:
    """The instances of all the images, one per row."""

    def __init__(self, images: Sequence[LabelledImage]) -> None:
        instances = Instances.concatenate([image.instances for image in images])
        long_sides = np.array([max(image.width, image.height) for image in images])
        self.image_side = int(np.quantile(long_sides, SIZE_QUANTILE, method="inverted_cdf"))
        self.longest_side = int(long_sides.max())

        is_counted = ~instances.ignored
        self._labels = instances.labels[is_counted]
        self._sizes = instances.boxes[is_counted, 2:] - instances.boxes[is_counted, :2]
        self._long_sides = long_sides.repeat([len(image.instances) for image in images])[is_counted]

    def scale_sizes(self, resolution: TrainingResolution) -> np.ndarray:
        """Return the widths and heights in input pixels."""
        visible_sides = np.minimum(self._long_sides, resolution.tile_size or self.longest_side)
        scales = (resolution.image_size / visible_sides).astype(np.float32)
        return self._sizes * scales[:, None]

    def compute_quartile_sides(self, resolution: TrainingResolution) -> dict[int, float]:
        """Return, for each class, the first quartile of its boxes' short sides."""
        short_sides = self.scale_sizes(resolution).min(1)
        labels, counts = np.unique(self._labels, return_counts=True)
        # A single accidental box must not decide the result, either within its class or as a class of its own.
        if (counts > 1).any():
            labels = labels[counts > 1]
        return {
            label: float(np.quantile(short_sides[self._labels == label], 0.25, method="higher"))
            for label in labels.tolist()
        }

    def find_size_gain(self, coarse: TrainingResolution, fine: TrainingResolution) -> _SizeGain | None:
        """Return the gain of the smallest class that is too small at `coarse` and clearly larger at `fine`."""
        before = self.compute_quartile_sides(coarse)
        after = self.compute_quartile_sides(fine)
        gains = [
            _SizeGain(side, after[label], label)
            for label, side in before.items()
            if side < MIN_BOX_SIDE and after[label] > _MIN_SIZE_GAIN * side
        ]
        return min(gains, default=None)


def _find_best_resolution(
    images: Sequence[LabelledImage], boxes: _TrainingBoxes, default_size: int, may_tile: bool
) -> TrainingResolution:
    """Start at the cheapest resolution, and move to a larger input and then to tiles only if a class gains by it."""
    full_size = max(MIN_INPUT_SIDE, math.ceil(boxes.image_side / MAX_STRIDE) * MAX_STRIDE)
    best = TrainingResolution(min(default_size, full_size), None)

    width, height = compute_input_size(images, default_size)
    max_scale = math.sqrt(MAX_INPUT_AREA_RATIO * default_size**2 / (width * height))
    max_size = int(default_size * min(MAX_INPUT_SIDE_RATIO, max_scale))
    # Small images may be upscaled to the default size, for more anchor points per box. Large ones never are.
    largest_size = max(default_size, min(full_size, max_size))
    untiled = [TrainingResolution(size, None) for size in range(best.image_size, largest_size + 1, MAX_STRIDE)]
    if boxes.find_size_gain(best, untiled[-1]):
        best = _find_first_sufficient(untiled, boxes)

    tiled = [
        TrainingResolution(default_size, size) for size in reversed(range(default_size, boxes.longest_side, MAX_STRIDE))
    ]
    if may_tile and tiled and boxes.find_size_gain(best, tiled[-1]):
        best = _find_first_sufficient(tiled, boxes)
    return best


def _find_first_sufficient(choices: list[TrainingResolution], boxes: _TrainingBoxes) -> TrainingResolution:
    """Return the first of the coarse-to-fine `choices` where each class reaches the target or its size at the last."""
    target_sides = {
        label: min(side, TARGET_BOX_SIDE) for label, side in boxes.compute_quartile_sides(choices[-1]).items()
    }

    def is_sufficient(choice: TrainingResolution) -> bool:
        return all(side >= target_sides[label] for label, side in boxes.compute_quartile_sides(choice).items())

    return choices[bisect_left(choices, True, key=is_sufficient)]


def _explain_resolution(
    selected: TrainingResolution, boxes: _TrainingBoxes, class_names: Sequence[str], default_size: int
) -> str | None:
    """Return why `selected` differs from the default size, if it does."""
    if selected.image_size < default_size:
        return (
            f"The images are only about {boxes.image_side} px long, so an image size of {selected.image_size} suffices."
        )
    gain = boxes.find_size_gain(TrainingResolution(default_size, None), selected)
    if gain is None:
        return None
    if selected.tile_size:
        remedy = f"the images are cut into tiles of {selected.tile_size} px"
    else:
        remedy = f"the image size is {selected.image_size}"
    return (
        f"At image size {default_size}, a quarter of the {class_names[gain.label]!r} boxes would be at most "
        f"{gain.before:.0f} px across, so {remedy}, which makes that {gain.after:.0f} px."
    )


def _suggest_resolution(
    selected: TrainingResolution, best: TrainingResolution, boxes: _TrainingBoxes, class_names: Sequence[str]
) -> str | None:
    """Suggest `best` if a class is too small at `selected` and would gain by it."""
    gain = boxes.find_size_gain(selected, best)
    if gain is None:
        return None
    flags = f"--data.image_size {best.image_size}"
    if best.tile_size:
        flags += f" with --tile-size {best.tile_size}"
    elif selected.tile_size:
        flags += " with --no-tile"
    return (
        f"With these settings, a quarter of the {class_names[gain.label]!r} boxes are at most {gain.before:.0f} px "
        f"across, and small boxes are often missed. {flags} would make that {gain.after:.0f} px."
    )
