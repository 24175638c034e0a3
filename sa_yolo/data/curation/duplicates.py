"""Near-duplicate detection: copies, flips, 90-degree rotations and nearly identical video frames.

Coarse DCT descriptors propose candidate pairs. Each pair is then verified on band-pass detail, which two different
images of similar scenes do not share.
"""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.groups import DisjointSet, group_by_keys, merge_similar_images
from sa_yolo.data.curation.thumbnails import compute_dct, extract_detail

_FREQUENCY_COUNT = 8  # along each axis, in a descriptor
_CANDIDATE_COUNT = 4
_MIN_CANDIDATE_SIMILARITY = 0.4
_MIN_ALIGNMENT_SIMILARITY = 0.2
_MIN_DUPLICATE_SIMILARITY = 0.75
_MAX_SHIFT = 5  # in thumbnail pixels
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+")


def find_near_duplicates(images: Sequence[LabelledImage], thumbnails: Sequence[np.ndarray]) -> list[int]:
    """Group near-duplicate images.

    Args:
        images: The images. Only their file names are used.
        thumbnails: The result of `create_thumbnail` for each image.

    Returns:
        For each image, the index of the first image in its group.
    """
    # The search is approximate. Ordering by content makes its result independent of the input order, so that
    # `check` finds no data leakage in the output of `split`.
    order = np.argsort([zlib.crc32(grey_image.tobytes()) for grey_image in thumbnails], kind="stable")
    sorted_thumbnails = [thumbnails[index] for index in order]
    groups = DisjointSet(len(images))
    groups.merge_by_key(get_roboflow_source(images[index]) for index in order)
    groups.merge_by_key(hash(grey_image.tobytes()) for grey_image in sorted_thumbnails)

    @lru_cache(maxsize=1)  # an image's candidates are consecutive
    def get_detail(index: int) -> np.ndarray:
        return extract_detail(sorted_thumbnails[index])

    def is_duplicate(first: int, second: int, orientation: int) -> bool:
        return (
            compute_detail_similarity(
                get_detail(first), extract_detail(_apply_orientation(sorted_thumbnails[second], orientation))
            )
            >= _MIN_DUPLICATE_SIMILARITY
        )

    merge_similar_images(
        groups, _compute_descriptors(sorted_thumbnails), is_duplicate, _CANDIDATE_COUNT, _MIN_CANDIDATE_SIMILARITY
    )
    return group_by_keys(groups.find_root(position) for position in np.argsort(order).tolist())


def compute_detail_similarity(reference: np.ndarray, other: np.ndarray) -> float:
    """Return the correlation of two `extract_detail` results, after the best small affine alignment."""
    template = other[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT]
    _, deviation = cv2.meanStdDev(template)
    if deviation.item() <= 0.01:  # a uniform image
        return 0.0
    _, shift_similarity, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(reference, template, cv2.TM_CCOEFF_NORMED))
    if not _MIN_ALIGNMENT_SIMILARITY < shift_similarity < _MIN_DUPLICATE_SIMILARITY:
        return shift_similarity
    initial_warp = np.array([[1, 0, x], [0, 1, y]], np.float32)
    termination_criteria = (cv2.TERM_CRITERIA_COUNT, 10, 0)
    full_mask = np.ones(reference.shape, np.uint8)
    try:
        _, warp = cv2.findTransformECC(
            template, reference, initial_warp, cv2.MOTION_AFFINE, termination_criteria, full_mask, 3
        )
    except cv2.error:  # ECC did not converge
        return shift_similarity
    aligned = cv2.warpAffine(reference, warp, template.shape, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return float(cv2.matchTemplate(aligned, template, cv2.TM_CCOEFF_NORMED)[0, 0])


def get_roboflow_source(image: LabelledImage) -> str | None:
    """Return the source's name from a Roboflow augmented copy's name, which also identifies crops and shears."""
    match = _ROBOFLOW_NAME.fullmatch(image.path.stem)
    return match[1] if match else None


def _apply_orientation(grey_image: np.ndarray, orientation: int) -> np.ndarray:
    """Apply one of the eight combinations of flips and 90-degree rotations."""
    if orientation & 1:
        grey_image = grey_image[::-1]
    if orientation & 2:
        grey_image = grey_image[:, ::-1]
    if orientation & 4:
        grey_image = grey_image.T
    return grey_image


def _compute_descriptors(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return whitened low-frequency DCT coefficients as unit vectors, with shape (images, orientations, length)."""
    orders = np.arange(_FREQUENCY_COUNT)
    coefficients = compute_dct(thumbnails, orders) * np.hypot(orders[:, None], orders).astype(np.float32)
    coefficients /= np.linalg.norm(coefficients, axis=(1, 2), keepdims=True) + 1
    signs = np.where(orders % 2, -1, 1).astype(np.float32)  # a flip negates the odd frequencies
    flipped = [coefficients, coefficients * signs[:, None], coefficients * signs, coefficients * signs[:, None] * signs]
    transposed = [variant.transpose(0, 2, 1) for variant in flipped]
    return np.stack(flipped + transposed, 1).reshape(len(thumbnails), -1, _FREQUENCY_COUNT**2)
