"""A 36-byte perceptual hash that identifies an image after re-encoding, resizing, flipping or 90-degree rotation.

The hash quantizes the magnitudes of 144 low-frequency DCT coefficients to four levels. It omits their signs: signs
encode position, so the image cannot be reconstructed without them, and they are all that a flip changes.

Models store these hashes. A change to the algorithm requires a new `FORMAT_VERSION` in `provenance.py`.
"""

from collections.abc import Sequence

import numpy as np

from sa_yolo.data.curation.thumbnails import compute_dct, create_mean_filter

_ORDERS = np.arange(1, 13)  # order 0 holds borders and horizons, which unrelated images share
_GRID_SIDE = len(_ORDERS)
_COEFFICIENT_COUNT = _GRID_SIDE**2
_LEVEL_COUNT = 4
_BIT_SHIFTS = np.array([6, 4, 2, 0], np.uint8)  # of the four levels in a byte
_MIN_MAGNITUDE = 1.0  # a thousandth of a grey level
_MAX_PAIRS_PER_CHUNK = 2**21

HASH_BYTES = _COEFFICIENT_COUNT // len(_BIT_SHIFTS)
MIN_MATCH_SIMILARITY = 0.66  # the minimum for two hashes of one image; docs/benchmarks.md has the measurements


def compute_hashes(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return the perceptual hashes of `thumbnails`, as uint8 with shape (images, HASH_BYTES)."""
    magnitudes = np.abs(compute_dct(thumbnails, _ORDERS))
    for index in np.flatnonzero(magnitudes.max((1, 2)) < _MIN_MAGNITUDE).tolist():
        # A uniform image is identified only by its brightness.
        brightness = int(thumbnails[index].mean())
        magnitudes[index] = np.random.RandomState(brightness).uniform(1, 100, (_GRID_SIDE, _GRID_SIDE))

    # Normalize each coefficient by its neighbours, which removes the spectrum that similar scenes share.
    spectral_decay = np.hypot(_ORDERS[:, None], _ORDERS).astype(np.float32) ** 1.5
    magnitudes = np.sqrt(np.maximum(magnitudes, _MIN_MAGNITUDE) * spectral_decay)
    mean_filter = create_mean_filter(_GRID_SIDE)
    magnitudes /= mean_filter @ magnitudes @ mean_filter.T
    magnitudes /= magnitudes.mean(1, keepdims=True)
    magnitudes /= magnitudes.mean(2, keepdims=True)

    ascending_order = magnitudes.reshape(-1, _COEFFICIENT_COUNT).argsort(1)
    levels = np.empty(ascending_order.shape, np.uint8)
    np.put_along_axis(levels, ascending_order, np.arange(_COEFFICIENT_COUNT) * _LEVEL_COUNT // _COEFFICIENT_COUNT, 1)
    return (levels.reshape(-1, HASH_BYTES, len(_BIT_SHIFTS)) << _BIT_SHIFTS).sum(2, dtype=np.uint8)


def find_nearest_hashes(queries: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the most similar reference hash for each query.

    Args:
        queries: Hashes with shape (Q, HASH_BYTES).
        references: Hashes with shape (R, HASH_BYTES).

    Returns:
        The index (Q,) of each nearest reference, or -1 if there is none, and its similarity (Q,). The similarity is a
        correlation: 1 for the same file, and about 0 for unrelated images.
    """
    indices = find_identical_hashes(queries, references)
    similarities = (indices >= 0).astype(np.float32)
    unmatched = np.flatnonzero(indices < 0)
    if not len(unmatched) or not len(references):
        return indices, similarities

    grids = _unpack_hashes(references)
    transposed_grids = grids.transpose(0, 2, 1)
    candidates = np.concatenate([grids, transposed_grids]).reshape(-1, _COEFFICIENT_COUNT)
    chunk_size = max(128, _MAX_PAIRS_PER_CHUNK // len(candidates))
    for start in range(0, len(unmatched), chunk_size):
        rows = unmatched[start : start + chunk_size]
        similarity_matrix = _unpack_hashes(queries[rows]).reshape(-1, _COEFFICIENT_COUNT) @ candidates.T
        best = similarity_matrix.argmax(1)
        indices[rows] = best % len(references)
        similarities[rows] = similarity_matrix[np.arange(len(rows)), best]
    return indices, similarities


def find_identical_hashes(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return, for each query, the index of an identical hash in `references`, or -1."""
    index_by_hash = {image_hash.tobytes(): index for index, image_hash in enumerate(references)}
    return np.array([index_by_hash.get(image_hash.tobytes(), -1) for image_hash in queries], int)


def _unpack_hashes(packed: np.ndarray) -> np.ndarray:
    """Return zero-mean, unit-norm grids of levels, with shape (hashes, _GRID_SIDE, _GRID_SIDE)."""
    levels = (packed[..., None] >> _BIT_SHIFTS) % _LEVEL_COUNT
    grids = levels.reshape(-1, _GRID_SIDE, _GRID_SIDE).astype(np.float32) - (_LEVEL_COUNT - 1) / 2
    return grids / np.linalg.norm(grids, axis=(1, 2), keepdims=True)
