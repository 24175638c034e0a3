"""Letterboxing and TTA upscaling of uint8 (batch, height, width, 3) tensors, with OpenCV's arithmetic.

Bilinear resizing and halving are bit-exact. Other area ratios can differ from OpenCV by one level.
"""

import math
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.core.letterbox import PADDING_VALUE, Letterbox
from sa_yolo.inference import tta
from sa_yolo.torch_inference.transfer import upload_arrays

_WEIGHT_SCALE = 2048  # OpenCV's fixed-point weights have 11 fractional bits


def apply_letterbox(images: Tensor, letterbox: Letterbox) -> Tensor:
    """Apply `Letterbox.create_input` to each image."""
    for width, height, interpolation in letterbox.list_resize_steps(images.shape[2], images.shape[1]):
        source_height, source_width = images.shape[1:3]
        if interpolation == cv2.INTER_LINEAR:
            taps = np.hstack(_compute_bilinear_taps((source_width, source_height), (width, height)))
            images = resample_bilinear(images, upload_arrays([taps], images.device), width)
        elif (source_width, source_height) == (2 * width, 2 * height):
            row_sums = images[:, 0::2].short().add_(images[:, 1::2])
            images = (row_sums[:, :, 0::2] + row_sums[:, :, 1::2]).add_(2).bitwise_right_shift_(2).byte()
        else:
            images = _average_along(_average_along(images, 1, height), 2, width).round_().byte()
    left, top = letterbox.offset
    width, height = letterbox.input_size
    padding = (0, 0, left, width - left - images.shape[2], top, height - top - images.shape[1])
    return functional.pad(images, padding, value=PADDING_VALUE) if any(padding) else images


@lru_cache(maxsize=64)
def compute_tta_taps(letterbox: Letterbox) -> np.ndarray:
    """Return the taps with which `resample_bilinear` computes `tta.create_tta_input`.

    They hold all that depends on the image's own size, so images with the same input sizes share a CUDA graph.
    """
    upscaled = tta.upscale_letterbox(letterbox)
    padded = []
    for axis, taps in enumerate(_compute_bilinear_taps(letterbox.scaled_size, upscaled.scaled_size)):
        taps[:2] += letterbox.offset[axis]
        start = upscaled.offset[axis]
        padded.append(np.pad(taps, [(0, 0), (start, upscaled.input_size[axis] - start - taps.shape[1])]))
    column_taps, row_taps = padded
    return np.hstack([column_taps[:, ::-1], row_taps])


def resample_bilinear(images: Tensor, taps: Tensor, width: int) -> Tensor:
    """Resample each image. It can be captured in a CUDA graph.

    Args:
        images: uint8 (batch, height, width, 3).
        taps: int64 (batch or 1, 4, output width + output height). For each output column, then each output row: two
            source indices and their two weights. Zero weights mark padding.
        width: The output width.
    """
    column_taps, row_taps = taps[:, :, None, :width, None], taps[:, :, width:, None, None]

    def compute_terms(source: Tensor, dimension: int, axis_taps: Tensor) -> list[Tensor]:
        shape = list(source.shape)
        shape[dimension] = axis_taps.shape[dimension + 1]
        return [
            source.gather(dimension, axis_taps[:, tap].expand(shape)) * axis_taps[:, 2 + tap].int() for tap in (0, 1)
        ]

    left, right = compute_terms(images, 2, column_taps)
    upper, lower = compute_terms(left.add_(right).bitwise_right_shift_(4), 1, row_taps)
    result = upper.bitwise_right_shift_(16).add_(lower.bitwise_right_shift_(16)).add_(2).bitwise_right_shift_(2)
    is_padding = (column_taps[:, 2:].sum(1) == 0) | (row_taps[:, 2:].sum(1) == 0)
    return result.byte().masked_fill_(is_padding, PADDING_VALUE)


def _compute_bilinear_taps(source_size: tuple[int, int], target_size: tuple[int, int]) -> list[np.ndarray]:
    """Return the (4, length) taps of the columns and of the rows."""
    result = []
    for axis, (source_length, length) in enumerate(zip(source_size, target_size, strict=True)):
        positions = ((np.arange(length) + 0.5) * (1 / (length / source_length)) - 0.5).astype(np.float32)
        if axis == 0:  # OpenCV clamps a column's position, but only a row's indices
            positions = positions.clip(0, source_length - 1)
        first = np.floor(positions)
        fraction = positions - first
        indices = np.clip([first, first + 1], 0, source_length - 1)
        weights = np.rint(np.array([1 - fraction, fraction]) * _WEIGHT_SCALE)
        result.append(np.vstack([indices, weights]).astype(np.int64))
    return result


def _average_along(images: Tensor, dimension: int, length: int) -> Tensor:
    """Shrink one dimension to `length` by area averaging, in float32."""
    source_length = images.shape[dimension]
    scale = source_length / length
    starts = np.arange(length) * scale
    indices = np.floor(starts).astype(np.int64) + np.arange(math.ceil(scale) + 1)[:, None]
    overlaps = (np.minimum(indices + 1, starts + scale) - np.maximum(indices, starts)).clip(0)
    weights = (overlaps / scale).astype(np.float32).reshape(*indices.shape, *[1] * (3 - dimension))
    taps = zip(
        upload_arrays(list(indices.clip(max=source_length - 1)), images.device),
        upload_arrays(list(weights), images.device),
        strict=True,
    )
    shape = list(images.shape)
    shape[dimension] = length
    total = images.new_zeros(shape, dtype=torch.float32)
    for index, weight in taps:
        total += images.index_select(dimension, index) * weight
    return total
