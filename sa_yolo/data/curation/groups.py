"""Image grouping: a union-find structure, and an approximate nearest-neighbour search that fills it.

A random projection forest over coarse descriptors proposes candidate pairs, and the caller verifies each.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

_TREE_COUNT = 10
_LEAF_SIZE = 2048


class DisjointSet:
    """Union-find over image indices. A group's label is its lowest index."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find_root(self, index: int) -> int:
        while self._parents[index] != index:
            parent = self._parents[index]
            self._parents[index] = self._parents[parent]  # path splitting
            index = parent
        return index

    def merge_pair(self, first: int, second: int) -> None:
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self._parents[high] = low

    def merge_by_key(self, keys: Iterable[Hashable | None]) -> None:
        """Merge the images that have equal keys. A key of None merges nothing."""
        first_indices: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if key is not None:
                self.merge_pair(first_indices.setdefault(key, index), index)

    def get_labels(self) -> list[int]:
        return [self.find_root(index) for index in range(len(self._parents))]


def group_by_keys(*keys: Iterable[Hashable | None]) -> list[int]:
    """Return each image's group label, where images that share a key in any of the lists are in one group.

    Example:
        >>> group_by_keys(["a", "a", "b", "c"], [None, 1, 1, None])
        [0, 0, 0, 3]
    """
    columns = [list(column) for column in keys]
    groups = DisjointSet(len(columns[0]))
    for column in columns:
        groups.merge_by_key(column)
    return groups.get_labels()


def merge_similar_images(
    groups: DisjointSet,
    descriptors: np.ndarray,
    verify_pair: Callable[[int, int, int], bool],
    candidate_count: int,
    min_similarity: float,
) -> None:
    """Merge the images whose descriptors are similar and that `verify_pair` accepts.

    Args:
        groups: The known groups, which are updated in place.
        descriptors: Unit vectors with shape (images, orientations, length). Orientation 0 is the original.
        verify_pair: Takes two image indices and the orientation of the second image.
        candidate_count: The number of candidates for each image in one round.
        min_similarity: The minimum cosine similarity of a candidate.
    """
    image_count, orientation_count, length = descriptors.shape
    rows = descriptors.reshape(-1, length)
    rng = np.random.default_rng(0)
    tree_count = _TREE_COUNT if len(rows) > _LEAF_SIZE else 1
    leaves = [leaf for _ in range(tree_count) for leaf in _generate_leaves(rows, np.arange(len(rows)), rng)]

    rejected = set()
    is_query = np.ones(image_count, bool)
    # An image with a match is queried again outside its enlarged group, so a whole video becomes one group.
    while is_query.any():
        candidates = _find_candidate_rows(
            rows, leaves, np.array(groups.get_labels()), is_query, candidate_count, min_similarity
        )
        is_query = np.zeros(image_count, bool)
        for first, row in candidates:
            second, orientation = divmod(row, orientation_count)
            if (first, row) in rejected:
                continue
            if groups.find_root(first) == groups.find_root(second) or verify_pair(first, second, orientation):
                groups.merge_pair(first, second)
                is_query[first] = True
            else:
                rejected.add((first, row))


def _generate_leaves(descriptors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Bisect `rows` along random directions until each part has at most `_LEAF_SIZE`."""
    if len(rows) <= _LEAF_SIZE:
        yield rows
        return
    first, second = descriptors[rng.choice(rows, 2, replace=False)]
    half = len(rows) // 2
    rows = rows[np.argpartition(descriptors[rows] @ (first - second), half)]
    yield from _generate_leaves(descriptors, rows[:half], rng)
    yield from _generate_leaves(descriptors, rows[half:], rng)


def _find_candidate_rows(
    descriptors: np.ndarray,
    leaves: list[np.ndarray],
    labels: np.ndarray,
    is_query: np.ndarray,
    candidate_count: int,
    min_similarity: float,
) -> list[tuple[int, int]]:
    """Return (image index, row) for each query's most similar rows that share a leaf with it, but not a group."""
    orientation_count = len(descriptors) // len(is_query)
    kept_scores = np.full((len(is_query), candidate_count), min_similarity, np.float32)
    kept_rows = np.full(kept_scores.shape, -1)
    for leaf in leaves:
        image_indices = leaf // orientation_count
        queries = image_indices[is_query[image_indices] & (leaf % orientation_count == 0)]
        query_range = np.arange(len(queries))
        similarity = descriptors[queries * orientation_count] @ descriptors[leaf].T
        similarity[labels[queries, None] == labels[image_indices]] = 0
        for _ in range(candidate_count):
            best = similarity.argmax(1)
            scores = similarity[query_range, best]
            similarity[query_range, best] = 0
            weakest = kept_scores[queries].argmin(1)
            is_new = (kept_rows[queries] != leaf[best, None]).all(1)
            is_better = is_new & (scores > kept_scores[queries, weakest])
            kept_scores[queries[is_better], weakest[is_better]] = scores[is_better]
            kept_rows[queries[is_better], weakest[is_better]] = leaf[best[is_better]]
    return [
        (image_index, row)
        for image_index, candidate_rows in enumerate(kept_rows.tolist())
        for row in candidate_rows
        if row >= 0
    ]
