"""Grouped, stratified assignment of images to train, val and test. Near-duplicates and sequences stay together.

`split`, studies and `fit` all use `assign_splits`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.groups import group_by_keys
from sa_yolo.data.curation.image_scan import ImageScan
from sa_yolo.data.curation.sequences import NEARBY_METRES, SequenceGroups, find_sequences
from sa_yolo.data.curation.stratification import compute_split_sizes, stratify_images
from sa_yolo.data.curation.tags import FROM_DIRECTORIES, read_tags
from sa_yolo.data.detection_dataset import SPLITS, DetectionDataset

SplitByPath = dict[Path, str]  # the split of each image
_MIN_TARGET_FRACTION = 1 / 3  # a sequence is cut if a split would otherwise be under this fraction of its target


class SplitAssignment(NamedTuple):
    assignments: SplitByPath
    groups: list[int]  # each image's group label
    messages: list[str]


class DatasetSplit(NamedTuple):
    """A dataset in new splits."""

    dataset: DetectionDataset
    scenarios: dict[Path, str]
    summary: str  # describes the groups
    warnings: list[str]  # about related images that could not be kept together


def split_dataset(
    scan: ImageScan,
    ratios: Sequence[float] = (8, 1, 1),
    seed: int = 0,
    scenarios: str | Mapping[Path, str] = FROM_DIRECTORIES,
    groups: str | None = None,
    sequences: bool = True,
) -> DatasetSplit:
    """Pool all of a dataset's images, and split them.

    Args:
        scan: The scanned dataset.
        ratios: The ratios of train, val and test.
        seed: The random seed.
        scenarios: The tags to stratify by: `folders`, FILE.csv, FILE.csv:COLUMN, or a tag for each image's path.
        groups: The tags that must stay in one split: `folders`, FILE.csv or FILE.csv:COLUMN.
        sequences: Whether bursts, video frames and images from one location stay together, as near-duplicates do.
    """
    dataset = scan.dataset
    images = dataset.images
    if isinstance(scenarios, str):
        scenarios = read_scenarios(dataset, scenarios)
    named_groups = _read_named_groups(dataset, groups) if groups else None
    result = assign_splits(
        scan, images, ratios, seed, scenarios=scenarios, named_groups=named_groups, sequences=sequences
    )
    resplit = apply_assignments(dataset, result.assignments)

    sizes = [size for size in Counter(result.groups).values() if size > 1]
    summary = f"{sum(sizes)} images are in {len(sizes)} groups that were kept whole."
    target_sizes = compute_split_sizes(len(images), ratios).tolist()
    if target_sizes != [len(resplit.splits[split]) for split in SPLITS]:
        summary += f" Those groups (the largest has {max(sizes)} images) do not fit the exact sizes {target_sizes}."
    return DatasetSplit(resplit, dict(scenarios), summary, result.messages)


def assign_splits(
    scan: ImageScan,
    images: Sequence[LabelledImage],
    ratios: Sequence[float],
    seed: int,
    *,
    fixed_assignments: Mapping[Path, str] | None = None,
    scenarios: Mapping[Path, str] | None = None,
    named_groups: Sequence[str] | None = None,
    sequences: bool = True,
) -> SplitAssignment:
    """Assign a split to each of `images`.

    Args:
        scan: The scan that contains `images`.
        images: The images to assign.
        ratios: The ratios of train, val and test.
        seed: The random seed.
        fixed_assignments: Images that keep their split. The rest of each one's group joins it, and the remaining
            images make up the ratios.
        scenarios: The tags to stratify by.
        named_groups: For each image, a tag that must stay in one split.
        sequences: Whether sequences stay together, as far as the ratios allow.

    Raises:
        UserError: If there are too few groups to fill the splits, and no `fixed_assignments`.
    """
    fixed_assignments = fixed_assignments or {}
    requested_paths = {image.path for image in images}
    if requested_paths <= fixed_assignments.keys():
        return SplitAssignment(
            {image.path: fixed_assignments[image.path] for image in images}, list(range(len(images))), []
        )
    all_images = scan.dataset.images + scan.extra_images
    members = [
        *images,
        *(image for image in all_images if image.path in fixed_assignments and image.path not in requested_paths),
    ]
    duplicate_groups = [scan.duplicate_groups[image.path] for image in members]
    inseparable = group_by_keys(duplicate_groups, named_groups) if named_groups else group_by_keys(duplicate_groups)
    targets = compute_split_sizes(len(images), ratios)

    groupings: Iterator[tuple[list[int], list[str]]] = iter([(inseparable, [])])
    if sequences:
        sequence_groups = find_sequences(members, [scan.thumbnails[image.path] for image in members], duplicate_groups)
        groupings = _generate_groupings(inseparable, sequence_groups, segment_size=int(targets[targets > 0].min()))
    attempts = []
    for groups, messages in groupings:
        assignments = _propagate_assignments(members, groups, fixed_assignments)
        assignments = {image.path: assignments[image.path] for image in images if image.path in assignments}
        assignments |= _assign_remaining(images, groups, assignments, scenarios or {}, targets, seed)
        result = SplitAssignment(assignments, groups[: len(images)], messages)
        sizes = _count_split_sizes(assignments)
        if (sizes >= _MIN_TARGET_FRACTION * targets).all() and _fills_every_split(sizes, ratios):
            return result
        attempts.append(result)

    # No grouping approximates the ratios, so prefer the one that keeps the most images together.
    filled = [result for result in attempts if _fills_every_split(_count_split_sizes(result.assignments), ratios)]
    if not filled and not fixed_assignments:
        raise UserError(
            f"{len(images)} images cannot fill {np.count_nonzero(ratios)} splits: they form only "
            f"{len(set(inseparable))} group(s) of duplicates or of one named group. Add other images, or put them "
            "into train and val directories yourself."
        )
    return (filled or attempts)[0]


def apply_assignments(dataset: DetectionDataset, assignments: Mapping[Path, str]) -> DetectionDataset:
    """Return `dataset` with `assignments` applied. All other images keep their splits."""
    all_assignments = get_assignments(dataset) | dict(assignments)
    splits = {split: [image for image in dataset.images if all_assignments[image.path] == split] for split in SPLITS}
    return replace(dataset, splits=splits)


def get_assignments(dataset: DetectionDataset) -> SplitByPath:
    """Return each image's split. An image that is in two splits gets the earlier one."""
    return {image.path: split for split in reversed(SPLITS) for image in dataset.splits[split]}


def read_scenarios(dataset: DetectionDataset, source: str = FROM_DIRECTORIES) -> dict[Path, str]:
    tags = read_tags(dataset, source, "scenario")
    return {image.path: tag for image, tag in zip(dataset.images, tags, strict=True)}


def _read_named_groups(dataset: DetectionDataset, source: str) -> list[str]:
    tags = read_tags(dataset, source, "group")
    missing = [dataset.get_image_name(image) for image, tag in zip(dataset.images, tags, strict=True) if not tag]
    if missing:
        raise UserError(
            f"--groups {source} gives no group for {len(missing)} image(s), such as {missing[0]}, "
            "and they could leak. Give every image a group."
        )
    return tags


def _generate_groupings(
    inseparable: list[int], sequence_groups: SequenceGroups, segment_size: int
) -> Iterator[tuple[list[int], list[str]]]:
    """Yield groupings from the coarsest, which has the least data leakage, to the finest, each with its warnings."""
    scenes = group_by_keys(inseparable, sequence_groups.by_appearance)
    bursts = group_by_keys(scenes, sequence_groups.by_time)
    locations = group_by_keys(bursts, sequence_groups.by_location)
    yield locations, []

    messages = []
    if locations != bursts:
        messages.append(
            f"Images within about {NEARBY_METRES} m of each other chain into groups too large to split, so positions "
            "were not used. Val and test may show the same locations as train."
        )
        yield bursts, messages

    longest, length = Counter(bursts).most_common(1)[0]
    ordered_indices = [index for index in sequence_groups.order if bursts[index] == longest]
    cut_warning = (
        f"{length} of the images form one unbroken sequence, so it was cut into segments of about {segment_size} in "
        "the order of their times and names. Images on both sides of a cut show the same objects, so scores will be "
        "somewhat too high. Add images of other scenes to avoid that."
    )
    for units in (scenes, inseparable):
        groups = _cut_sequence(bursts, ordered_indices, units, segment_size)
        if groups != bursts:
            yield groups, [*messages, cut_warning]


def _cut_sequence(groups: list[int], ordered_indices: list[int], units: list[int], segment_size: int) -> list[int]:
    """Regroup `ordered_indices` into segments of about `segment_size` images. The images of a unit stay together."""
    unit_sizes = Counter(units[index] for index in ordered_indices)
    segment_by_unit = {}
    offset = 0
    for unit, size in unit_sizes.items():
        segment_by_unit[unit] = offset // segment_size
        offset += size
    labels = list(groups)
    for index in ordered_indices:
        labels[index] = len(groups) + segment_by_unit[units[index]]
    return group_by_keys(labels)


def _propagate_assignments(
    images: Sequence[LabelledImage], groups: list[int], fixed_assignments: Mapping[Path, str]
) -> SplitByPath:
    """Extend `fixed_assignments` to their groups. In a group with two fixed splits, other images get the earlier."""
    split_by_group: dict[int, str] = {}
    for image, group in zip(images, groups, strict=True):
        if image.path in fixed_assignments:
            split_name = fixed_assignments[image.path]
            split_by_group[group] = min(split_name, split_by_group.get(group, split_name), key=SPLITS.index)
    pairs = zip(images, groups, strict=True)
    return {image.path: split_by_group[group] for image, group in pairs if group in split_by_group} | dict(
        fixed_assignments
    )


def _assign_remaining(
    images: Sequence[LabelledImage],
    groups: list[int],
    assignments: SplitByPath,
    scenarios: Mapping[Path, str],
    targets: np.ndarray,
    seed: int,
) -> SplitByPath:
    """Assign the unassigned images to the splits that are below their `targets`."""
    free = [index for index, image in enumerate(images) if image.path not in assignments]
    if not free:
        return {}
    free_images = [images[index] for index in free]
    free_groups = [groups[index] for index in free]
    sizes = _count_split_sizes(assignments)
    shortfalls = np.maximum(targets - sizes, 0)
    # With fewer groups than splits, empty splits have priority, and then train.
    splits_by_priority = sorted(np.flatnonzero(shortfalls), key=lambda split: sizes[split] > 0)
    shortfalls[splits_by_priority[len(set(free_groups)) :]] = 0

    tags = [scenarios.get(image.path, "") for image in free_images]
    parts = stratify_images(free_images, free_groups, tags, shortfalls.tolist(), seed)
    return {image.path: split for split, part in zip(SPLITS, parts, strict=True) for image in part}


def _count_split_sizes(assignments: SplitByPath) -> np.ndarray:
    counts = Counter(assignments.values())
    return np.array([counts[split] for split in SPLITS])


def _fills_every_split(sizes: np.ndarray, ratios: Sequence[float]) -> bool:
    return all(size > 0 for size, ratio in zip(sizes, ratios, strict=True) if ratio > 0)
