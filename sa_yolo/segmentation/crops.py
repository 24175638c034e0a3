"""Select the crop that the segmenter encodes, and convert between its coordinates and the image's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from sa_yolo.core.polygons import Rings, simplify_polygons, trace_polygons, transform_polygons
from sa_yolo.segmentation.segmenter import Prompt, Segmenter

_MIN_CROP_SIDE = 64  # pixels
_LEVEL_FACTOR = math.sqrt(2)  # between the sides of consecutive crop sizes
_POSITIONS_PER_SIDE = 8
_CONTEXT_FRACTION = 0.25  # of a box's long side, added all round it
_MIN_RING_FRACTION = 0.02  # of the largest ring's area; smaller parts and holes are noise


class Crop(NamedTuple):
    """An xyxy region of an image, in whole pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    def slice_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.bottom, self.left : self.right]


def add_context(box: Sequence[float]) -> np.ndarray:
    """Return the xyxy `box` with the surroundings that the segmenter needs to find an object's boundary."""
    margin = _CONTEXT_FRACTION * max(box[2] - box[0], box[3] - box[1])
    return np.add(box, [-margin, -margin, margin, margin])


def select_crop(region: Iterable[float], width: int, height: int) -> Crop:
    """Return a small crop that contains the part of the xyxy `region` that is inside the image.

    Crops have fixed sizes and lie on a grid, so that similar regions share one embedding.

    Example:
        >>> select_crop([1000, 1000, 1100, 1080], 4000, 3000)
        Crop(left=992, top=976, right=1117, bottom=1101)
    """
    limits = np.array([width, height])
    start, end = np.reshape(list(region), (2, 2)).clip(0, limits)
    required_side = max((end - start).max() / (1 - 1 / _POSITIONS_PER_SIDE) + 2, _MIN_CROP_SIDE)
    level = max(math.floor(math.log(limits.max() / required_side, _LEVEL_FACTOR)), 0)
    size = np.minimum(round(limits.max() / _LEVEL_FACTOR**level), limits)
    step = math.ceil(size.max() / _POSITIONS_PER_SIDE)
    origin = (np.round((start + end - size) / 2 / step) * step).clip(0, limits - size).astype(int)
    return Crop(*origin.tolist(), *(origin + size).tolist())


def group_by_crop(boxes: np.ndarray, width: int, height: int) -> dict[Crop, list[int]]:
    """Return the indices of the (n, 4) `boxes` by crop. A box shares a crop of up to twice its own crop's side."""
    regions = [add_context(box).clip(0, [width, height] * 2) for box in boxes]
    crops = [select_crop(region, width, height) for region in regions]
    groups: dict[Crop, list[int]] = {}
    for index in sorted(range(len(boxes)), key=lambda index: -max(crops[index].size)):
        region = regions[index]
        suitable_crops = (
            crop
            for crop in reversed(groups)
            if max(crop.size) <= 2 * max(crops[index].size)
            and (crop[:2] <= region[:2]).all()
            and (region[2:] <= crop[2:]).all()
        )
        groups.setdefault(next(suitable_crops, crops[index]), []).append(index)
    return groups


def predict_polygons(segmenter: Segmenter, embedding: Any, crop: Crop, prompt: Prompt) -> Rings:
    """Return the prompted object's region, which may have no rings. `prompt` and the result are in image pixels."""
    origin, size = np.array(crop[:2]), np.array(crop.size)
    box = prompt.box and tuple(((np.reshape(prompt.box, (2, 2)) - origin) / size).ravel().tolist())
    points = tuple(((x - crop.left) / size[0], (y - crop.top) / size[1], label) for x, y, label in prompt.points)
    logits = segmenter.predict_logits(embedding, Prompt(box, points))
    return transform_polygons(trace_polygons(logits), size / logits.shape[::-1], origin)


def clean_polygons(rings: Rings, tolerance_fraction: float) -> Rings:
    """Drop specks and pinholes, and simplify by `tolerance_fraction` of the square root of the largest area."""
    areas = [cv2.contourArea(ring) for ring in rings]
    max_area = max(areas, default=0)
    kept_rings = [ring for ring, area in zip(rings, areas, strict=True) if area > _MIN_RING_FRACTION * max_area]
    return simplify_polygons(kept_rings, tolerance_fraction * math.sqrt(max_area))
