"""Concatenate datasets, matching their classes by name."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.detection_dataset import SPLITS, DatasetPart, DetectionDataset


def parse_renames(arguments: Iterable[str]) -> dict[str, str]:
    """Parse the repeated `--data.rename OLD=NEW` arguments into the `rename` mapping of `read_dataset`.

    Example:
        >>> parse_renames(["Broken=broken", "tower="])
        {'Broken': 'broken', 'tower': ''}
    """
    renames: dict[str, str] = {}
    for argument in arguments:
        old_name, separator, new_name = argument.rpartition("=")
        if not separator or not old_name.strip():
            raise UserError(f"--data.rename {argument}: write OLD=NEW to rename or merge a class, or OLD= to drop it.")
        if renames.setdefault(old_name, new_name) != new_name:
            raise UserError(
                f"--data.rename gives {old_name!r} two new names, {renames[old_name]!r} and {new_name!r}. Keep one."
            )
    return renames


def rename_classes(datasets: Sequence[DetectionDataset], rename: Mapping[str, str]) -> list[DetectionDataset]:
    """Apply `rename` to every dataset. An old name that no dataset has is rejected as a typo."""
    new_names = {_normalize_name(old_name): _normalize_name(new_name) for old_name, new_name in rename.items()}
    known_names = _collect_class_names(datasets)
    for old_name in new_names:
        if old_name not in known_names:
            close_matches = difflib.get_close_matches(old_name, known_names, 1)
            hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"The classes are {known_names}."
            raise UserError(f"--data.rename: the dataset has no class {old_name!r}. {hint}")
    renamed = [dataset.rename_classes(new_names) for dataset in datasets]
    if known_names and not _collect_class_names(renamed):
        raise UserError(f"--data.rename drops every class of {known_names}. Keep at least one.")
    return renamed


def concatenate_datasets(datasets: Sequence[DetectionDataset], background_flags: Sequence[bool]) -> DetectionDataset:
    """Return one dataset with the images, splits and problems of all `datasets`.

    Args:
        datasets: Two or more datasets.
        background_flags: For each dataset, whether its files name no class at all. Such a dataset shows defect-free
            equipment, so it is background for every class. In any other dataset, a class that it does not name is
            unlabelled.
    """
    class_names = _collect_class_names(datasets)
    names = _make_unique_names([dataset.root for dataset in datasets])
    parts, problems = [], []
    images: dict[Path, LabelledImage] = {}
    splits_by_path: dict[Path, list[str]] = {}
    for dataset, is_background in zip(datasets, background_flags, strict=True):
        name = names[dataset.root]
        missing_labels = [
            label for label, class_name in enumerate(class_names) if class_name not in dataset.class_names
        ]
        unlabelled = () if is_background else tuple(missing_labels)
        for image in dataset.remap_classes(class_names).images:
            # COCO ids are valid only within their source file.
            image = replace(image, unlabelled_classes=unlabelled, image_id=None, category_ids=None)
            if image.path in images:
                image = _merge_annotations(images[image.path], image, class_names)
            images[image.path] = image
        for path, splits in _index_splits_by_path(dataset).items():
            # An image that either dataset holds out stays held out.
            splits_by_path[path] = max(
                splits_by_path.get(path, splits), splits, key=lambda split_names: SPLITS.index(split_names[-1])
            )
        paths = frozenset(image.path for image in dataset.images)
        parts.append(
            DatasetPart(name, dataset.root, dataset.origin, dataset.format, paths, bool(dataset.splits["val"]))
        )
        problems += [problem.prefix_path(name) for problem in dataset.problems]
    images_by_split = {
        split: [image for path, image in images.items() if split in splits_by_path[path]] for split in SPLITS
    }
    return replace(datasets[0], class_names=class_names, splits=images_by_split, problems=problems, parts=tuple(parts))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _collect_class_names(datasets: Sequence[DetectionDataset]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.class_names))


def _index_splits_by_path(dataset: DetectionDataset) -> dict[Path, list[str]]:
    splits: dict[Path, list[str]] = {}
    for split in SPLITS:
        for image in dataset.splits[split]:
            splits.setdefault(image.path, []).append(split)
    return splits


def _make_unique_names(roots: list[Path]) -> dict[Path, str]:
    """Name each root by its shortest unique path suffix. The result is independent of the order of `roots`."""
    names = {}
    for root in roots:
        other_roots = [other_root for other_root in roots if other_root != root]
        length = 1
        while any(other_root.parts[-length:] == root.parts[-length:] for other_root in other_roots):
            length += 1
        names[root] = "-".join(part.strip("/\\:") for part in root.parts[-length:])
    if len(set(names.values())) < len(names):
        raise UserError(f"The directories {', '.join(map(str, names))} give the same dataset name. Rename one.")
    return names


def _merge_annotations(first: LabelledImage, second: LabelledImage, class_names: list[str]) -> LabelledImage:
    """Merge two datasets' annotations of one image. They must agree on every class that both label."""
    for label, name in enumerate(class_names):
        if label in first.unlabelled_classes or label in second.unlabelled_classes:
            continue
        if _get_class_boxes(first, label) != _get_class_boxes(second, label):
            raise UserError(f"Two datasets label {name!r} differently in {first.path}. Pass only one of them.")
    is_new = [label in first.unlabelled_classes for label in second.instances.labels.tolist()]
    added = second.instances.select(np.array(is_new, bool))
    unlabelled = tuple(label for label in first.unlabelled_classes if label in second.unlabelled_classes)
    instances = Instances.concatenate([_adopt_masks(first.instances, second.instances), added])
    return replace(first, instances=instances, unlabelled_classes=unlabelled)


def _adopt_masks(instances: Instances, others: Instances) -> Instances:
    """Give each instance without a mask that of the instance in `others` with the same class and rounded box."""

    def list_keys(source: Instances) -> list[tuple[float, ...]]:
        return list(map(tuple, np.column_stack([source.labels, source.boxes.round()]).tolist()))

    donors = others.select(others.has_masks)
    polygons_by_key = dict(zip(list_keys(donors), donors.polygons, strict=True))
    polygons, oriented = instances.polygons.copy(), instances.oriented.copy()
    for row, (key, has_mask) in enumerate(zip(list_keys(instances), instances.has_masks, strict=True)):
        if not has_mask and key in polygons_by_key:
            polygons[row], oriented[row] = polygons_by_key[key], False
    return replace(instances, polygons=polygons, oriented=oriented)


def _get_class_boxes(image: LabelledImage, label: int) -> list[list[float]]:
    return sorted(image.instances.boxes[image.instances.labels == label].round().tolist())
