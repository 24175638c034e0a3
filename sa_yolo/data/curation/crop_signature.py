"""A 100-byte signature that identifies an image after cropping, also combined with resizing, flipping or re-encoding.

A crop shifts and rescales an image. Fourier magnitudes are invariant to the shift, and the scale is searched for: a
query's spectrum is computed at each candidate scale. The signature has one bit for each magnitude, and omits the
phases, without which the image cannot be reconstructed.

Models store these signatures. A change to the algorithm requires a new key in `provenance.py`.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product

import cv2
import numpy as np

from sa_yolo.data.curation.thumbnails import THUMBNAIL_SIDE, create_mean_filter

_ORDER_COUNT = 20  # along each axis, in cycles per image
SIGNATURE_BYTES = 2 * _ORDER_COUNT**2 // 8
MIN_CROP_SIMILARITY = 0.42  # docs/benchmarks.md has the measurements

# A scale is the fraction of the original's side that a query shows.
_COARSE_SCALES = (0.98, 0.92, 0.86, 0.8)
_FINE_SCALE_OFFSETS = (-0.025, 0.0, 0.025)
_COARSE_ORDER_COUNT = 12  # low orders tolerate a larger scale error
_CANDIDATE_COUNT = 4
_CHUNK_SIZE = 16
_MIN_CONTRAST = 1.0  # in grey levels

Scales = tuple[float, ...]


def compute_signatures(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return the signatures of `thumbnails`, as uint8 with shape (images, SIGNATURE_BYTES)."""
    signatures = np.zeros((len(thumbnails), SIGNATURE_BYTES), np.uint8)
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        spectra = _compute_spectra(_extract_details(thumbnails[start : start + _CHUNK_SIZE]), (1,), (1,), _ORDER_COUNT)
        signatures[start : start + _CHUNK_SIZE] = np.packbits(spectra.reshape(len(spectra), -1) > 0, axis=1)
    return signatures


def find_crop_sources(thumbnails: Sequence[np.ndarray], signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the image from which each thumbnail was most probably cropped.

    Args:
        thumbnails: The Q queries.
        signatures: The references, with shape (R, SIGNATURE_BYTES).

    Returns:
        The index (Q,) of each best reference, or -1 if there is none, and its similarity (Q,), which is a correlation.
    """
    indices, similarities = np.full(len(thumbnails), -1), np.zeros(len(thumbnails), np.float32)
    if not len(signatures) or not len(thumbnails):
        return indices, similarities
    bits = np.unpackbits(signatures, axis=1).reshape(-1, 2, _ORDER_COUNT, _ORDER_COUNT)
    coarse_references = _compute_coarse_descriptors(bits)
    scale_pairs = list(product(_COARSE_SCALES, repeat=2))
    candidate_count = min(_CANDIDATE_COUNT, len(signatures))
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        details = _extract_details(thumbnails[start : start + _CHUNK_SIZE])
        spectra = _compute_spectra(details, _COARSE_SCALES, _COARSE_SCALES, _COARSE_ORDER_COUNT)
        all_scores = (_compute_coarse_descriptors(spectra) @ coarse_references.T).reshape(len(details), -1, len(bits))
        for index, (detail, scores) in enumerate(zip(details, all_scores, strict=True), start):
            best_scores = scores.max(0)
            candidates = np.argpartition(best_scores, -candidate_count)[-candidate_count:]
            scale_pair = scale_pairs[scores[:, best_scores.argmax()].argmax()]
            fine_scores = _compare_at_scale(detail, scale_pair, bits[candidates])
            indices[index], similarities[index] = candidates[fine_scores.argmax()], fine_scores.max()
    return indices, similarities


def _compare_at_scale(detail: np.ndarray, scale_pair: Scales, bits: np.ndarray) -> np.ndarray:
    """Return the highest correlation with each of `bits` or its mirror image, at scales near `scale_pair`."""
    vertical, horizontal = (tuple(scale + offset for offset in _FINE_SCALE_OFFSETS) for scale in scale_pair)
    queries = _normalize_rows(_compute_spectra(detail[None], vertical, horizontal, _ORDER_COUNT))
    references = _normalize_rows(np.concatenate([bits, bits[:, ::-1]]))
    return (queries @ references.T).reshape(-1, len(bits)).max(0)


def _extract_details(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """High-pass filter each thumbnail and normalize its local contrast, so that a shared caption cannot dominate."""
    details = np.stack(thumbnails).astype(np.float32)
    for detail in details:
        detail -= cv2.blur(detail, (7, 7))
        detail /= cv2.blur(np.abs(detail), (9, 9)) + _MIN_CONTRAST
    return details


def _compute_spectra(details: np.ndarray, vertical: Scales, horizontal: Scales, order_count: int) -> np.ndarray:
    """Return whitened magnitudes with shape (images * scale pairs, 2, orders, orders).

    The second axis is the sign of the horizontal order, which a flip of the image reverses.
    """
    products = _get_fourier_basis(vertical, order_count) @ details @ _get_fourier_basis(horizontal, order_count).T
    products = products.reshape(len(details), 2, len(vertical), order_count, 2, len(horizontal), order_count)
    (cos_cos, cos_sin), (sin_cos, sin_sin) = np.ascontiguousarray(products.transpose(1, 4, 0, 2, 5, 3, 6))
    powers = [(cos_cos - sin_sin) ** 2 + (cos_sin + sin_cos) ** 2, (cos_cos + sin_sin) ** 2 + (cos_sin - sin_cos) ** 2]
    levels = np.sqrt(np.sqrt(np.stack(powers, -3))).reshape(-1, 2, order_count, order_count)
    mean_filter = create_mean_filter(order_count)
    local_means = mean_filter @ (levels.reshape(-1, order_count) @ mean_filter.T).reshape(levels.shape)
    return (levels - local_means) / (local_means + 0.1)


@cache
def _get_fourier_basis(scales: Scales, order_count: int) -> np.ndarray:
    """Return windowed cosines and then sines for all `scales`, without order 0, which holds borders and horizons."""
    centres = (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE
    phases = 2 * np.pi * np.outer(np.outer(scales, np.arange(1, order_count + 1)), centres)
    return (np.concatenate([np.cos(phases), np.sin(phases)]) * np.sqrt(np.sin(np.pi * centres))).astype(np.float32)


def _compute_coarse_descriptors(spectra: np.ndarray) -> np.ndarray:
    """Return the low orders as unit vectors, summed over both signs so that they are flip-invariant."""
    low_orders = spectra[..., :_COARSE_ORDER_COUNT, :_COARSE_ORDER_COUNT]
    return _normalize_rows(low_orders[:, 0] + low_orders[:, 1])


def _normalize_rows(grids: np.ndarray) -> np.ndarray:
    rows = grids.reshape(len(grids), -1).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)
