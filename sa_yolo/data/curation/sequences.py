"""Find images of one scene that are not near-duplicates: bursts, video frames, and views from one location."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.core.geodesy import compute_grid_cell
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.groups import DisjointSet, merge_similar_images
from sa_yolo.data.curation.thumbnails import THUMBNAIL_SIDE, extract_detail
from sa_yolo.io.camera import CaptureMetadata, read_capture_metadata

BURST_SECONDS = 10
NEARBY_METRES = 20
_MAX_IMAGES_PER_SECOND = 30
_CENTRE = ((THUMBNAIL_SIDE - 1) / 2,) * 2
_FREQUENCY_COUNT = 12  # along each axis, in a descriptor
_CANDIDATE_COUNT = 2
_MIN_CANDIDATE_SIMILARITY = 0.25
_VIDEO_WINDOW_PAIRS = 9  # if over a third of this many consecutive pairs overlap, they are a video


class _OverlapSearch(NamedTuple):
    """The search space and thresholds of `has_overlap`."""

    transforms: list[tuple[float, float]]  # scale factors, and rotations in degrees
    min_peak: float  # the height of the cross-correlation peak, in standard deviations
    min_correlation: float  # of the overlapping regions


_STRICT_SEARCH = _OverlapSearch(
    [(1, 0), (1.08, 0), (1 / 1.08, 0), (1.17, 0), (1 / 1.17, 0), (1, 3.5), (1, -3.5)], 7, 0.45
)
# A frame of only wires or beams matches its neighbour at many shifts, which lowers the peak.
_VIDEO_SEARCH = _OverlapSearch(list(product((1, 1.04, 0.96, 1.08, 0.92), (0, 2, -2))), 5.5, 0.35)


class SequenceGroups(NamedTuple):
    """Three groupings of the images, each as one group label per image."""

    by_appearance: list[int]
    by_time: list[int]
    by_location: list[int]
    order: list[int]  # image indices in capture order: by timestamp, or else by name


def find_sequences(
    images: Sequence[LabelledImage], thumbnails: Sequence[np.ndarray], duplicate_groups: Sequence[int]
) -> SequenceGroups:
    """Group images by appearance, capture time and location.

    Args:
        images: The images, whose EXIF data is read.
        thumbnails: The result of `create_thumbnail` for each image.
        duplicate_groups: Each image's near-duplicate group. Images within a group are not compared again.
    """
    captures = [read_capture_metadata(image.path) for image in images]
    timestamps = list_timestamps(captures)
    order = sorted(
        range(len(images)), key=lambda index: (timestamps[index], get_natural_sort_key(str(images[index].path)))
    )
    return SequenceGroups(
        _group_by_appearance(thumbnails, duplicate_groups, order),
        _group_by_time(timestamps, order),
        _group_by_location(captures),
        order,
    )


def has_overlap(first: np.ndarray, second: np.ndarray, search: _OverlapSearch = _STRICT_SEARCH) -> bool:
    """Return whether two thumbnails show one scene, after a pan of up to half a side and a small zoom or rotation."""
    fixed = extract_detail(first)
    moving = extract_detail(second)
    spectrum = cv2.dft(fixed)
    for zoom, angle in search.transforms:
        warped = cv2.warpAffine(moving, cv2.getRotationMatrix2D(_CENTRE, angle, zoom), moving.shape)
        cross_correlation = cv2.idft(
            cv2.mulSpectrums(spectrum, cv2.dft(warped), 0, conjB=True), flags=cv2.DFT_REAL_OUTPUT
        )
        _, peak, _, (x, y) = cv2.minMaxLoc(cross_correlation)
        deviation = cv2.norm(cross_correlation) / THUMBNAIL_SIDE
        if peak > search.min_peak * deviation and _correlate_overlap(fixed, warped, x, y) >= search.min_correlation:
            return True
    return False


def _correlate_overlap(fixed: np.ndarray, warped: np.ndarray, x: int, y: int) -> float:
    """Correlate the regions that overlap when `warped` is shifted. A shift over half the side wraps to a negative."""
    half = THUMBNAIL_SIDE // 2
    x, y = ((shift + half) % THUMBNAIL_SIDE - half for shift in (x, y))

    def get_overlap_slice(shift: int) -> slice:
        return slice(max(shift, 0), THUMBNAIL_SIDE + min(shift, 0))

    first = fixed[get_overlap_slice(y), get_overlap_slice(x)]
    second = warped[get_overlap_slice(-y), get_overlap_slice(-x)]
    return float((first * second).sum()) / (cv2.norm(first) * cv2.norm(second) + 1)


def _group_by_appearance(
    thumbnails: Sequence[np.ndarray], duplicate_groups: Sequence[int], order: list[int]
) -> list[int]:
    """Compare each image with its successor and, in case the names are shuffled, with its nearest neighbours."""
    groups = DisjointSet(len(thumbnails))
    groups.merge_by_key(duplicate_groups)

    def verify_pair(first: int, second: int, _orientation: int = 0) -> bool:
        return has_overlap(thumbnails[first], thumbnails[second])

    successive = list(pairwise(order))
    is_linked = [
        groups.find_root(first) == groups.find_root(second) or verify_pair(first, second)
        for first, second in successive
    ]
    for position, (first, second) in enumerate(successive):
        window = is_linked[max(0, position - _VIDEO_WINDOW_PAIRS // 2) : position + _VIDEO_WINDOW_PAIRS // 2 + 1]
        is_in_video = sum(window) > _VIDEO_WINDOW_PAIRS / 3
        if is_linked[position] or (is_in_video and has_overlap(thumbnails[first], thumbnails[second], _VIDEO_SEARCH)):
            groups.merge_pair(first, second)
    merge_similar_images(
        groups, _compute_descriptors(thumbnails)[:, None], verify_pair, _CANDIDATE_COUNT, _MIN_CANDIDATE_SIMILARITY
    )
    return groups.get_labels()


def _compute_descriptors(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return low-frequency Fourier magnitudes, which are nearly translation-invariant, as unit vectors."""
    window = np.sqrt(np.hanning(THUMBNAIL_SIDE + 2)[1:-1])
    orders = np.arange(-_FREQUENCY_COUNT, _FREQUENCY_COUNT + 1)
    phases = np.outer(orders, np.arange(THUMBNAIL_SIDE)) / THUMBNAIL_SIDE
    horizontal_basis = (np.exp(-2j * np.pi * phases) * window).astype(np.complex64)
    vertical_basis = horizontal_basis[orders > 0]  # the other half is symmetric
    spectral_decay = np.hypot(orders[orders > 0, None], orders).astype(np.float32) ** 1.5

    def compute_descriptor(grey_image: np.ndarray) -> np.ndarray:
        levels = grey_image.astype(np.float32) - cv2.mean(grey_image)[0]
        magnitudes = np.sqrt(np.abs(vertical_basis @ levels @ horizontal_basis.T) * spectral_decay)
        return (magnitudes / (cv2.blur(magnitudes, (7, 7)) + 1)).ravel()

    descriptors = np.stack([compute_descriptor(grey_image) for grey_image in thumbnails])
    descriptors -= descriptors.mean(1, keepdims=True)
    return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)


def _group_by_time(timestamps: list[float], order: list[int]) -> list[int]:
    groups = DisjointSet(len(timestamps))
    for first, second in pairwise(order):
        if math.isfinite(timestamps[second]) and timestamps[second] - timestamps[first] <= BURST_SECONDS:
            groups.merge_pair(first, second)
    return groups.get_labels()


def _group_by_location(captures: Sequence[CaptureMetadata]) -> list[int]:
    """Group by four grids offset by half a cell, so that any two nearby images share a cell in one of them."""
    groups = DisjointSet(len(captures))
    for offsets in product((0, 0.5), repeat=2):
        groups.merge_by_key(_get_grid_cell(capture, *offsets) for capture in captures)
    return groups.get_labels()


def _get_grid_cell(capture: CaptureMetadata, north_offset: float, east_offset: float) -> tuple[int, int] | None:
    if capture.latitude is None or capture.longitude is None:
        return None
    return compute_grid_cell((capture.latitude, capture.longitude), 2 * NEARBY_METRES, north_offset, east_offset)


def _get_timestamp(capture: CaptureMetadata) -> float:
    """Return seconds by the camera's clock, or infinity, which sorts last, for an image without a time."""
    if capture.time is None:
        return math.inf
    return (datetime.fromisoformat(capture.time).replace(tzinfo=None) - datetime.min).total_seconds()


def list_timestamps(captures: Sequence[CaptureMetadata]) -> list[float]:
    """Return each timestamp, or infinity if too many images share it, as after an unset clock or a batch edit."""
    timestamps = [_get_timestamp(capture) for capture in captures]
    counts = Counter(timestamps)
    max_count = min(_MAX_IMAGES_PER_SECOND, len(timestamps) - 1)
    return [timestamp if counts[timestamp] <= max_count else math.inf for timestamp in timestamps]


def get_natural_sort_key(path: str) -> str:
    """Return a key that sorts frame 9 before frame 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), path)
