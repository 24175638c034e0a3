"""Extract an image's ORB keypoints, and match them between two images."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.core.letterbox import Letterbox

DESCRIPTOR_BYTES = 32
MIN_MATCH_COUNT = 12
MAX_RELATIVE_RESIDUAL = 0.4  # of two consistent matches, as a fraction of the distance between them
# The long side at which keypoints are detected, and their count. A large image's boxes are small relative to it.
_SMALL_IMAGE_SETTINGS = (480, 500)
_LARGE_IMAGE_SETTINGS = (640, 900)
_MIN_LARGE_IMAGE_SIDE = 1000
_PYRAMID_FACTOR = 1.25
_PYRAMID_LEVEL_COUNT = 6
_BORDER = 16  # pixels without keypoints
_FAST_THRESHOLD = 40
_NOISE_CONTRAST = 4  # in gray levels
_MAX_DISTANCE_RATIO = 0.9  # Lowe's ratio test, which rejects repeated structure such as insulator discs
_MAX_MATCH_COUNT = 300
_BLOCK_SIZE = 32  # descriptors whose distances are computed together, within the CPU cache
_MIN_SUPPORT_COUNT = 4  # neighbouring matches with a consistent motion
_NEIGHBOURHOOD = 0.25  # as a fraction of the long side


class Features(NamedTuple):
    """Keypoints, with positions and sizes in the original image's pixels."""

    positions: np.ndarray  # (n,) complex64: x + iy
    orientations: np.ndarray  # (n,) complex64: the modulus is the size, and the argument is the angle
    descriptors: np.ndarray  # (n, DESCRIPTOR_BYTES) uint8


def downscale_image(pixels: np.ndarray, long_side: int) -> np.ndarray:
    """Downscale `pixels` so that neither side exceeds `long_side`."""
    height, width = pixels.shape[:2]
    if long_side >= max(width, height):
        return pixels
    return Letterbox(width, height, long_side).resize(pixels)


def normalize_local_contrast(gray: np.ndarray) -> np.ndarray:
    """Equalize local contrast, so that lighting has no effect and keypoints do not concentrate on trees."""
    window = (max(gray.shape) // 16 | 1,) * 2
    mean = cv2.blur(gray, window)
    contrast = cv2.blur(cv2.absdiff(gray, mean), window) + np.float32(_NOISE_CONTRAST)
    return cv2.convertScaleAbs(cv2.max(cv2.subtract(gray, mean, dtype=cv2.CV_32F) / contrast, -2.8), None, 45, 128)


def get_feature_side(width: int, height: int) -> int:
    """Return the long side at which `extract_features` reads an image of this size."""
    return min(_get_settings(width, height)[0], max(width, height))


def extract_features(gray: np.ndarray, width: int, height: int) -> Features:
    """Extract the features of `gray`, which is an image of `width` by `height` pixels at any scale."""
    side, keypoint_count = _get_settings(width, height)
    gray = downscale_image(gray, side)
    keypoints: Sequence[cv2.KeyPoint] = ()
    if min(gray.shape) > 2 * _BORDER:
        detector = cv2.ORB.create(
            keypoint_count,
            _PYRAMID_FACTOR,
            _PYRAMID_LEVEL_COUNT,
            _BORDER,
            fastThreshold=_FAST_THRESHOLD,
            scoreType=cv2.ORB_FAST_SCORE,
        )
        keypoints, descriptors = detector.detectAndCompute(normalize_local_contrast(gray), None)
    if not keypoints:
        return Features(np.zeros(0, np.complex64), np.zeros(0, np.complex64), np.zeros((0, DESCRIPTOR_BYTES), np.uint8))
    x, y, sizes, angles = np.array([(*keypoint.pt, keypoint.size, keypoint.angle) for keypoint in keypoints]).T
    centre_offsets = sizes / sizes.min() / 2  # half a pixel of the keypoint's pyramid level
    positions = (x + centre_offsets) * width / gray.shape[1] + 1j * (y + centre_offsets) * height / gray.shape[0]
    orientations = sizes * width / gray.shape[1] * np.exp(1j * np.radians(angles))
    return Features(positions.astype(np.complex64), orientations.astype(np.complex64), descriptors)


def match_features(first: Features, second: Features, second_side: int) -> np.ndarray:
    """Return the (2, n, 2) positions of the matches whose neighbours agree. `second_side` is that image's long side."""
    first_indices, second_indices = _match_descriptors(first.descriptors, second.descriptors)
    first_points, second_points = first.positions[first_indices], second.positions[second_indices]
    rotations = second.orientations[second_indices] / first.orientations[first_indices]
    displacements = second_points - second_points[:, None]
    lengths = np.abs(displacements)
    residuals = np.abs(rotations[:, None] * (first_points - first_points[:, None]) - displacements)
    is_consistent = (residuals < MAX_RELATIVE_RESIDUAL * lengths) & (lengths < _NEIGHBOURHOOD * second_side)
    is_supported = (is_consistent & is_consistent.T).sum(axis=1) >= _MIN_SUPPORT_COUNT
    points = np.array([first_points[is_supported], second_points[is_supported]])
    return np.stack([points.real, points.imag], axis=2).astype(float)


def _get_settings(width: int, height: int) -> tuple[int, int]:
    return _LARGE_IMAGE_SETTINGS if max(width, height) >= _MIN_LARGE_IMAGE_SIDE else _SMALL_IMAGE_SETTINGS


def _match_descriptors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the one-to-one nearest neighbours that pass the ratio test, by ascending ratio."""
    if min(len(first), len(second)) < MIN_MATCH_COUNT:
        return np.zeros(0, int), np.zeros(0, int)
    distances = np.empty((len(first), len(second)), np.uint8)
    first_words, second_words = first.view(np.uint64).T[:, :, None], second.view(np.uint64).T.copy()[:, None]
    for start in range(0, len(first), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        counts = np.bitwise_count(first_words[:, block] ^ second_words)
        distances[block] = counts[0] + counts[1] + counts[2] + counts[3]  # faster than sum
    rows = np.arange(len(first))
    nearest_indices = distances.argmin(axis=1)
    best = distances[rows, nearest_indices]
    is_mutual = best <= distances.min(axis=0)[nearest_indices]
    distances[rows, nearest_indices] = 255
    ratios = best / np.maximum(distances.min(axis=1), 1)
    first_indices = np.flatnonzero(is_mutual & (ratios < _MAX_DISTANCE_RATIO))
    first_indices = first_indices[np.argsort(ratios[first_indices], kind="stable")][:_MAX_MATCH_COUNT]
    return first_indices, nearest_indices[first_indices]
