"""Small greyscale thumbnails, on which images are compared."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

THUMBNAIL_SIDE = 64


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB pixels (height, width, 3) to a greyscale square, which is invariant to the aspect ratio."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def extract_detail(grey_image: np.ndarray) -> np.ndarray:
    """Band-pass filter a thumbnail and normalize local contrast, so that a shared border or caption cannot dominate."""
    levels = grey_image.astype(np.float32)
    band = cv2.GaussianBlur(levels, (5, 5), 0.8) - cv2.blur(levels, (5, 5))
    return band / (cv2.blur(np.abs(band), (7, 7)) + 0.3)


@cache
def create_mean_filter(length: int) -> np.ndarray:
    """Return the (length, length) matrix that averages each element with two neighbours on each side."""
    is_near = np.abs(np.arange(length)[:, None] - np.arange(length)) <= 2
    return (is_near / is_near.sum(1, keepdims=True)).astype(np.float32)


def compute_dct(thumbnails: Sequence[np.ndarray], orders: np.ndarray) -> np.ndarray:
    """Return the 2D discrete cosine transform at the frequencies `orders`, with shape (images, orders, orders)."""
    centres = (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE
    basis = np.cos(np.pi * orders[:, None] * centres).astype(np.float32)
    return np.stack([basis @ grey_image.astype(np.float32) @ basis.T for grey_image in thumbnails])
