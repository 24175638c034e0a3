"""Letterboxing: the geometric transform between an original image and the network's input."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from sa_yolo.core.boxes import clip_boxes
from sa_yolo.core.errors import UserError

PADDING_VALUE = 114
MAX_STRIDE = 32
MIN_INPUT_SIDE = 2 * MAX_STRIDE
MAX_IMAGE_SIZE = 8192

# "square" pads to the image size. "tight" pads each side to the next multiple of MAX_STRIDE.
Padding = Literal["square", "tight"]


class Letterbox(NamedTuple):
    """Scales an image so that its long side is `size`, and centers it in a gray input image.

    Args:
        width: The original image's width.
        height: The original image's height.
        size: The long side after scaling.
        padding: The padding mode.
    """

    width: int
    height: int
    size: int
    padding: Padding = "square"

    @property
    def scaled_size(self) -> tuple[int, int]:
        """The (width, height) of the scaled image, without padding."""
        factor = self.size / max(self.width, self.height)
        return max(1, round(self.width * factor)), max(1, round(self.height * factor))

    @property
    def input_size(self) -> tuple[int, int]:
        """The (width, height) of the network's input, with padding."""
        if self.padding == "square":
            return self.size, self.size
        width, height = (max(MIN_INPUT_SIDE, math.ceil(side / MAX_STRIDE) * MAX_STRIDE) for side in self.scaled_size)
        return width, height

    @property
    def offset(self) -> tuple[int, int]:
        """The (left, top) of the scaled image in the input."""
        left, top = ((outer - inner) // 2 for outer, inner in zip(self.input_size, self.scaled_size, strict=True))
        return left, top

    @property
    def scale_factors(self) -> np.ndarray:
        """The (4,) scale factors of an xyxy box's coordinates."""
        width, height = self.scaled_size
        return np.array([width / self.width, height / self.height] * 2, np.float32)

    def list_resize_steps(self, source_width: int, source_height: int) -> list[tuple[int, int, int]]:
        """Return the width, height and OpenCV interpolation of each step from the source size to `scaled_size`."""
        width, height = self.scaled_size
        steps = []
        # OpenCV averages exact halves much faster than any other ratio.
        while _can_halve(source_height, height) and _can_halve(source_width, width):
            source_width, source_height = source_width // 2, source_height // 2
            steps.append((source_width, source_height, cv2.INTER_AREA))
        if (source_width, source_height) == (width, height):
            return steps
        long_side = max(source_width, source_height)
        if long_side <= self.size:
            return [*steps, (width, height, cv2.INTER_LINEAR)]
        if long_side < 2 * self.size:  # upscaling first makes the last step an exact half too
            steps.append((2 * width, 2 * height, cv2.INTER_LINEAR))
        return [*steps, (width, height, cv2.INTER_AREA)]

    def resize(self, pixels: np.ndarray) -> np.ndarray:
        """Resize the image, from any scale, to `scaled_size`. Area averaging keeps thin defects from aliasing away."""
        for width, height, interpolation in self.list_resize_steps(pixels.shape[1], pixels.shape[0]):
            pixels = cv2.resize(pixels, (width, height), interpolation=interpolation)
        return pixels

    def create_input(self, pixels: np.ndarray) -> np.ndarray:
        """Return the network's uint8 (height, width, 3) input, from the image at any scale."""
        input_image = np.full((*self.input_size[::-1], 3), PADDING_VALUE, np.uint8)
        self.remove_padding(input_image)[:] = self.resize(pixels)
        return input_image

    def remove_padding(self, input_image: np.ndarray) -> np.ndarray:
        """Return a view of `input_image` without its padding."""
        left, top = self.offset
        width, height = self.scaled_size
        return input_image[top : top + height, left : left + width]

    def map_to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Map (..., 4) xyxy boxes from the original image to the input."""
        return boxes * self.scale_factors + np.array(self.offset * 2, np.float32)

    def map_to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Map (..., 4) xyxy boxes from the input to the original image, and clip them to it."""
        return clip_boxes((boxes - np.array(self.offset * 2, np.float32)) / self.scale_factors, self.width, self.height)


def _can_halve(side: int, target_side: int) -> bool:
    return side % 2 == 0 and side >= 2 * target_side


def check_image_size(size: int, setting: str) -> None:
    """Raise a UserError that names `setting` if `size` is not a valid input size."""
    if size % MAX_STRIDE or not MIN_INPUT_SIDE <= size <= MAX_IMAGE_SIZE:
        raise UserError(f"{setting} must be a multiple of 32 from 64 to {MAX_IMAGE_SIZE}, got {size}.")


def check_tile_size(size: int | None) -> None:
    if size is not None and size < MIN_INPUT_SIDE:
        raise UserError(f"tile_size, in the original image's pixels, must be {MIN_INPUT_SIDE} or more, got {size}.")


def batch_by_input_size(letterboxes: Sequence[Letterbox], batch_size: int) -> list[list[int]]:
    """Group the indices of `letterboxes` into batches that share an input size."""
    groups: dict[tuple[int, int], list[int]] = {}
    for index, letterbox in enumerate(letterboxes):
        groups.setdefault(letterbox.input_size, []).append(index)
    batches = []
    for group in groups.values():
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches
