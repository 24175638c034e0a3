"""Stratified group splitting: assign whole groups to splits, with exact sizes where the groups allow."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.instances import LabelledImage

_RANDOM_START_COUNT = 24
_SWAP_ROUNDS = 2000
_SWAP_CANDIDATE_COUNT = 64
_MAX_SINGLES_SWAPPED = 32
_MAX_SCENARIOS = 200  # only the most common are balanced; thousands of directories are not scenarios


def stratify_images(
    images: Sequence[LabelledImage], groups: Sequence[int], scenarios: Sequence[str], ratios: Sequence[float], seed: int
) -> list[list[LabelledImage]]:
    """Split `images` so that groups stay whole, and classes and scenarios are balanced.

    Args:
        images: The images to split.
        groups: Each image's group label.
        scenarios: Each image's scenario tag.
        ratios: The relative size of each split.
        seed: The random seed.

    Returns:
        One list of images for each ratio.

    Raises:
        ValueError: If there are fewer groups than ratios above 0.
    """
    _, membership, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < np.count_nonzero(ratios):
        raise ValueError(f"Only {len(sizes)} group(s) for the ratios {ratios}.")
    image_features = _compute_features(images, scenarios)
    features = np.zeros((len(sizes), image_features.shape[1]))
    np.add.at(features, membership, image_features)
    features = features[:, features.any(0)]
    targets = compute_split_sizes(len(images), ratios)
    expected = targets[:, None] / len(images) * features.sum(0)
    weights = 1 / np.maximum(expected, 0.25)

    def compute_excess(group_splits: np.ndarray) -> np.ndarray:
        is_in_split = group_splits == np.arange(len(targets))[:, None]
        return is_in_split @ features - expected

    def compute_cost(group_splits: np.ndarray) -> tuple[float, float]:
        size_error = np.abs(np.bincount(group_splits, sizes, len(targets)) - targets).sum()
        imbalance = (compute_excess(group_splits) ** 2 * weights).sum()
        return size_error, imbalance

    rng = np.random.default_rng(seed)
    group_splits = min((_assign_randomly(sizes, targets, rng) for _ in range(_RANDOM_START_COUNT)), key=compute_cost)
    if np.count_nonzero(targets) > 1:
        _reduce_imbalance(group_splits, sizes, features, compute_excess(group_splits), weights, rng)
    image_splits = group_splits[membership]
    return [
        [images[index] for index in np.flatnonzero(image_splits == split).tolist()] for split in range(len(targets))
    ]


def compute_split_sizes(total: int, ratios: Sequence[float]) -> np.ndarray:
    """Apportion `total` by the largest remainder method, with at least one image for every ratio above 0."""
    exact_sizes = np.array(ratios) / sum(ratios) * total
    sizes = np.floor(exact_sizes + 1e-9).astype(int)
    largest_remainder_first = np.argsort(sizes - exact_sizes, kind="stable")
    sizes[largest_remainder_first[: total - sizes.sum()]] += 1
    for split in np.flatnonzero((sizes == 0) & (exact_sizes > 0)):
        sizes[sizes.argmax()] -= 1
        sizes[split] = 1
    return sizes


def _compute_features(images: Sequence[LabelledImage], scenarios: Sequence[str]) -> np.ndarray:
    """Return the features to balance: each class's box count and presence, absence of boxes, and the scenario."""
    labels = [image.instances.labels[~image.instances.ignored] for image in images]
    class_count = 1 + max(int(image_labels.max(initial=0)) for image_labels in labels)
    boxes = np.stack([np.bincount(image_labels, minlength=class_count) for image_labels in labels])
    has_class = boxes > 0
    is_empty = ~has_class.any(1, keepdims=True)
    mean_count = boxes.sum(0) / np.maximum(has_class.sum(0), 1)
    relative_boxes = boxes / np.maximum(mean_count, 1)  # so that crowded classes do not outweigh the rest

    _, scenario_indices, counts = np.unique(scenarios, return_inverse=True, return_counts=True)
    most_common = np.argsort(-counts, kind="stable")[:_MAX_SCENARIOS]
    has_scenario = scenario_indices[:, None] == most_common
    return np.hstack([relative_boxes, has_class, is_empty, has_scenario], dtype=np.float32)


def _assign_randomly(sizes: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random split index for each group. The largest split receives the remainder."""
    *others, largest = (split for split in np.argsort(targets, kind="stable") if targets[split])
    group_splits = np.full(len(sizes), largest)
    free = rng.permutation(len(sizes))
    for filled_count, split in enumerate(others):
        remaining_count = len(others) - filled_count  # each remaining split needs at least one group
        taken = free[_solve_subset_sum(sizes[free].tolist(), int(targets[split]))]
        group_splits[taken[: len(free) - remaining_count]] = split
        free = free[group_splits[free] == largest]
    return group_splits


def _solve_subset_sum(sizes: list[int], target: int) -> list[int]:
    """Return indices into `sizes`, preferring low ones, whose sum is nonzero and as near to `target` as possible."""
    window = 4 * max(sizes) + 64
    start = 0
    while start < len(sizes) and target > window:  # far from the target, any group is acceptable
        target -= sizes[start]
        start += 1
    selected = list(range(start))

    # Bit s of entry i is set if a subset of the last i groups sums to s.
    reachable = [1]
    mask = (1 << 2 * window) - 1
    for size in reversed(sizes[start:]):
        reachable.append((reachable[-1] | (reachable[-1] << size)) & mask)

    def is_reachable(total: int) -> bool:
        return total >= 0 and bool((reachable[-1] >> total) & 1)

    min_total = 0 if selected else 1
    remainder = min(filter(is_reachable, range(min_total, 2 * window)), key=lambda total: abs(total - target))
    for index in range(start, len(sizes)):
        if not remainder:
            break
        reachable.pop()
        if is_reachable(remainder - sizes[index]):
            selected.append(index)
            remainder -= sizes[index]
    return selected


def _reduce_imbalance(
    group_splits: np.ndarray,
    sizes: np.ndarray,
    features: np.ndarray,
    excess: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Swap groups for one of equal size, or for as many single images, where that lowers the chi-squared imbalance."""
    by_size = {size: np.flatnonzero(sizes == size) for size in {1, *sizes.tolist()}}
    used_splits = np.unique(group_splits)
    for _ in range(_SWAP_ROUNDS):
        source, destination = rng.permutation(used_splits)[:2]
        size = sizes[rng.integers(len(sizes))]
        is_for_singles = size <= _MAX_SINGLES_SWAPPED and rng.random() < 0.5
        count = size if is_for_singles else 1
        of_this_size = by_size[size]
        of_other_size = by_size[size // count]
        outgoing = of_this_size[group_splits[of_this_size] == source]
        incoming = of_other_size[group_splits[of_other_size] == destination]
        if not len(outgoing) or len(incoming) < count:
            continue

        first = rng.choice(outgoing, _SWAP_CANDIDATE_COUNT)
        starts = rng.integers(len(incoming), size=(_SWAP_CANDIDATE_COUNT, 1))
        second = incoming[(starts + np.arange(count)) % len(incoming)]
        moved = features[first] - features[second].sum(1)
        source_change = (moved - 2 * excess[source]) * weights[source]
        destination_change = (moved + 2 * excess[destination]) * weights[destination]
        changes = (moved * (source_change + destination_change)).sum(1)
        best = changes.argmin()
        if changes[best] < -1e-9:
            excess[source] -= moved[best]
            excess[destination] += moved[best]
            group_splits[first[best]] = destination
            group_splits[second[best]] = source
