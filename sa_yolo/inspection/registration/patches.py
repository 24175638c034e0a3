"""Square RGB crops centred on boxes, at a scale that depends only on the box's size."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.storage.review_records import Box

PATCH_SIDE = 112
PATCH_CENTRE = (PATCH_SIDE - 1) / 2
_BOX_SIDE = 24  # in a patch, as the square root of the box's area
_MAX_BOX_SIDE = 56
_MAX_UPSCALE = 1.5
_MAX_SAMPLING_STEP = 1.6  # in pixels of a pyramid level; a larger step would alias
_JPEG_QUALITY = 90


class Patch(NamedTuple):
    """A decoded crop."""

    pixels: np.ndarray
    gray: np.ndarray
    scale: float  # patch pixels per original pixel

    def warp(
        self, pixels: np.ndarray, to_image: np.ndarray, size: np.ndarray, offset: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Resample this patch's `pixels` or `gray`.

        Args:
            pixels: The array to resample.
            to_image: The (2, 2) transform from an offset in the output to one in original pixels.
            size: The output's width and height.
            offset: The output's centre relative to the box's, in original pixels.
        """
        to_patch = to_image * self.scale
        step = math.sqrt(abs(compute_determinant(to_patch)))
        if step > _MAX_SAMPLING_STEP:
            pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 * step)
        start = PATCH_CENTRE + offset * self.scale - to_patch @ ((size - 1) / 2)
        return _sample_pixels(pixels, np.column_stack([to_patch, start]), size)


def compute_determinant(matrix: np.ndarray) -> float:
    """Return the determinant of a 2x2 matrix, several times faster than `np.linalg.det`."""
    return float(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])


def compute_patch_scale(box: Box) -> float:
    width, height = max(box[2] - box[0], 1), max(box[3] - box[1], 1)
    return min(_BOX_SIDE / math.sqrt(width * height), _MAX_BOX_SIDE / max(width, height), _MAX_UPSCALE)


def extract_patches(pixels: np.ndarray, width: int, height: int, boxes: Iterable[Box]) -> dict[Box, bytes]:
    """Return each box's patch as a JPEG. `pixels` is an image of `width` by `height` pixels at any scale."""
    pyramid = [pixels]
    patches = {}
    for box in boxes:
        scale = compute_patch_scale(box)
        max_side = max(_MAX_SAMPLING_STEP * scale * max(width, height), 2)
        while max(pyramid[-1].shape[:2]) > max_side:
            pyramid.append(downscale_image(pyramid[-1], max(pyramid[-1].shape[:2]) // 2))
        level = next(level for level in pyramid if max(level.shape[:2]) <= max_side)
        factors = np.array([level.shape[1] / width, level.shape[0] / height])
        start = (np.add(box[:2], box[2:]) / 2 - PATCH_CENTRE / scale) * factors - 0.5
        patch = _sample_pixels(level, np.column_stack([np.diag(factors / scale), start]), np.full(2, PATCH_SIDE))
        patches[box] = cv2.imencode(".jpg", patch, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1].tobytes()
    return patches


@lru_cache(1024)
def decode_patch(jpeg: bytes, box: Box) -> Patch | None:
    """Return the patch, or None if `jpeg` is corrupt."""
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        return None
    return Patch(pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), compute_patch_scale(box))


def _sample_pixels(pixels: np.ndarray, to_source: np.ndarray, size: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, to_source, size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)
