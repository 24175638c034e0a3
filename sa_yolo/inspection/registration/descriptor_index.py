"""Count the similar descriptors that each pair of images shares, in O(n log n) time for n descriptors.

This is locality-sensitive hashing by sorting: descriptors are sorted by a random subset of their bits, and each is
compared only with its neighbours in that order.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sa_yolo.inspection.registration.features import DESCRIPTOR_BYTES, MAX_RELATIVE_RESIDUAL, Features

TABLE_COUNT = 16
_WINDOW_SIZE = 2  # the successors that each descriptor is compared with
_MAX_DISTANCE = 60  # in bits
_SUPPORT_WINDOW_SIZE = 6  # the links with the next rotation angles that each link is compared with
_MIN_SUPPORT_COUNT = 2
_MIN_SUPPORT_DISTANCE = 10  # in pixels; nearer keypoints are one corner on several pyramid levels
_MIN_VOTE_COUNT = 3


def count_votes(
    features: Sequence[Features | None], earlier_count: int = 0, table_count: int = TABLE_COUNT
) -> list[tuple[int, int, int]]:
    """Return the two image indices and the vote count of each similar pair, by descending count.

    A link is a pair of similar descriptors. It is a vote if it is geometrically consistent with other links.

    Args:
        features: Of each image.
        earlier_count: If positive, only pairs of one of this many leading images and a later image are counted.
        table_count: The number of hash tables. The time is proportional to it, and more tables find more links.
    """
    available = [(index, item) for index, item in enumerate(features) if item is not None]
    if not available:
        return []
    descriptors = np.concatenate([item.descriptors for _, item in available])
    positions = np.concatenate([item.positions for _, item in available])
    orientations = np.concatenate([item.orientations for _, item in available])
    image_indices = np.repeat([index for index, _ in available], [len(item.descriptors) for _, item in available])
    random = np.random.default_rng(0)
    links = []
    for _ in range(table_count):
        keys = np.ascontiguousarray(descriptors[:, random.permutation(DESCRIPTOR_BYTES)[:4]]).view(np.uint32).ravel()
        order = np.sort(keys.astype(np.int64) << 31 | np.arange(len(keys))) & (2**31 - 1)  # faster than argsort
        words = descriptors.view(np.uint64).take(order, axis=0)
        for first, second in _iterate_neighbours(order, image_indices, earlier_count):
            counts = np.bitwise_count(words[first] ^ words[second])
            is_similar = counts[:, 0] + counts[:, 1] + counts[:, 2] + counts[:, 3] <= _MAX_DISTANCE
            first_indices, second_indices = order[first][is_similar], order[second][is_similar]
            links.append(np.minimum(first_indices, second_indices) << 31 | np.maximum(first_indices, second_indices))
    first_indices, second_indices = np.divmod(np.unique_counts(np.concatenate(links)).values, 2**31)
    is_between_images = image_indices[first_indices] != image_indices[second_indices]
    first_indices, second_indices = first_indices[is_between_images], second_indices[is_between_images]
    pairs = image_indices[first_indices] * len(features) + image_indices[second_indices]
    rotations = orientations[second_indices] / orientations[first_indices]
    is_vote = _find_consistent_links(pairs, positions[first_indices], positions[second_indices], rotations)
    pairs, vote_counts = np.unique_counts(pairs[is_vote])
    ranked = np.argsort(-vote_counts, kind="stable")[: np.count_nonzero(vote_counts >= _MIN_VOTE_COUNT)]
    first_images, second_images = np.divmod(pairs[ranked], len(features))
    return list(zip(first_images.tolist(), second_images.tolist(), vote_counts[ranked].tolist(), strict=True))


def _find_consistent_links(
    pairs: np.ndarray, first_points: np.ndarray, second_points: np.ndarray, rotations: np.ndarray
) -> np.ndarray:
    """Return a mask of the links whose rotation and scale predict the position of other links of their image pair."""
    order = np.argsort(pairs * 8.0 + np.angle(rotations))  # by pair and then by angle, whose range is below 8
    pairs, first_points, second_points, rotations = (
        values[order] for values in (pairs, first_points, second_points, rotations)
    )
    support_counts = np.zeros(len(pairs), int)
    for offset in range(1, _SUPPORT_WINDOW_SIZE + 1):
        indices = np.flatnonzero(pairs[:-offset] == pairs[offset:])
        others = indices + offset
        first_offsets = first_points[others] - first_points[indices]
        second_offsets = second_points[others] - second_points[indices]
        lengths = np.abs(second_offsets)
        residuals = np.maximum(
            *(np.abs(rotations[ends] * first_offsets - second_offsets) for ends in (indices, others))
        )
        is_consistent = (residuals < MAX_RELATIVE_RESIDUAL * lengths) & (lengths > _MIN_SUPPORT_DISTANCE)
        support_counts[order[indices[is_consistent]]] += 1
        support_counts[order[others[is_consistent]]] += 1
    return support_counts >= _MIN_SUPPORT_COUNT


def _iterate_neighbours(
    order: np.ndarray, image_indices: np.ndarray, earlier_count: int
) -> Iterator[tuple[np.ndarray | slice, np.ndarray | slice]]:
    """Yield pairs of selections from `order` to compare. Between surveys, near-duplicates within one are skipped."""
    if not earlier_count:
        yield from ((slice(None, -offset), slice(offset, None)) for offset in range(1, _WINDOW_SIZE + 1))
        return
    is_earlier = image_indices[order] < earlier_count
    earlier, later = np.flatnonzero(is_earlier), np.flatnonzero(~is_earlier)
    successors = earlier - np.arange(len(earlier))  # indices into `later`
    for offset in range(-_WINDOW_SIZE, _WINDOW_SIZE):
        is_valid = (successors + offset >= 0) & (successors + offset < len(later))
        yield earlier[is_valid], later[successors[is_valid] + offset]
