"""Data leakage detection: match a dataset's images against the provenance records of earlier models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.image_scan import ImageScan
from sa_yolo.data.curation.perceptual_hash import (
    MIN_MATCH_SIMILARITY,
    compute_hashes,
    find_identical_hashes,
    find_nearest_hashes,
)
from sa_yolo.data.curation.provenance import (
    USAGE_BY_SPLIT,
    USAGES,
    ImageUsage,
    ProvenanceRecord,
    SplitRecord,
    UsageIndex,
    compute_file_digest,
    create_entries,
)
from sa_yolo.data.detection_dataset import DetectionDataset

UsageByPath = dict[Path, ImageUsage]
_REDUNDANT_SIMILARITY = 0.85  # hashes this similar match the same images, so a record needs only one of them


@dataclass(frozen=True)
class ProvenanceMatch:
    """The result of `match_provenance`."""

    images: list[LabelledImage]  # the dataset's images, followed by the scan's extra images
    entries: np.ndarray  # one for each image
    signatures: list[bytes]  # one for each image
    records: list[UsageIndex]  # one for each earlier model
    usages: UsageByPath  # the highest usage of each image, or of a near-duplicate, by any of those models

    def build_record(self, usages: Mapping[Path, ImageUsage], own_images: Sequence[LabelledImage]) -> UsageIndex:
        """Return the record of a new model, which inherits those of all earlier models.

        Args:
            usages: The new model's usage of each image.
            own_images: The images of the new model's labelled dataset.
        """
        record = UsageIndex()
        known_hashes = self.entries["fingerprint"][self.create_mask(self.usages)]
        for earlier in self.records:
            record.inherit_entries(earlier)
        for usage in USAGES:  # an image that gets a new entry does not need its inherited one
            _, similarities = find_nearest_hashes(record.entries[usage]["fingerprint"], known_hashes)
            record.entries[usage] = record.entries[usage][similarities < _REDUNDANT_SIMILARITY]
        if any(record.files.values()):
            digests = {_compute_image_digest(image) for image in self.images}
            record.files = {usage: files - digests for usage, files in record.files.items()}

        entries = self.entries.copy()
        entries["is_own"] = self.create_mask({image.path: True for image in own_images})
        new_usages = np.array([max(usages[image.path], self.usages[image.path]) for image in self.images])
        for usage in USAGES:
            replace(self, entries=entries).add_images(record, usage, new_usages == usage)
        return record

    def add_images(self, record: UsageIndex, usage: ImageUsage, mask: np.ndarray) -> None:
        """Add the images that `mask` (images,) selects to `record`."""
        record.add_entries(usage, self.entries[mask])
        if usage == ImageUsage.HELD_OUT:  # a crop of a held-out image is no data leakage
            return
        if all(earlier.signatures[usage] for earlier in self.records):  # known images then have one already
            mask = mask & np.array([self.usages[image.path] < usage for image in self.images], bool)
        record.signatures[usage].update(compress(self.signatures, mask))

    def collect_signatures(self, min_usage: ImageUsage) -> set[bytes]:
        """Return the crop signatures of the images that any earlier model used at `min_usage` or higher."""
        usages = [usage for usage in USAGES if usage >= min_usage]
        return {signature for record in self.records for usage in usages for signature in record.signatures[usage]}

    def create_mask(self, selection: Mapping[Path, int]) -> np.ndarray:
        """Return a boolean mask (images,) of those whose value in `selection` is truthy."""
        return np.array([bool(selection.get(image.path)) for image in self.images], bool)


def match_provenance(scan: ImageScan, provenance_records: Sequence[ProvenanceRecord]) -> ProvenanceMatch:
    """Find how the models of `provenance_records` used each scanned image, or a near-duplicate of it."""
    dataset = scan.dataset
    images = dataset.images + scan.extra_images
    hashes = compute_hashes([scan.thumbnails[image.path] for image in images])
    records = [UsageIndex.from_provenance(earlier) for earlier in provenance_records]
    usages = np.zeros(len(images), int)
    for earlier, record in zip(provenance_records, records, strict=True):
        usages_by_name = {} if record.has_own_images else _match_by_name(dataset, earlier.split)
        usages = np.maximum(usages, _match_by_hash(hashes, record))
        usages = np.maximum(usages, _match_by_file(images, record, usages_by_name))
    usages_by_path = {image.path: ImageUsage(usage) for image, usage in zip(images, usages.tolist(), strict=True)}
    entries = create_entries(images, hashes, dataset.class_names)
    signatures = [scan.signatures[image.path].tobytes() for image in images]
    return ProvenanceMatch(images, entries, signatures, records, propagate_to_duplicates(usages_by_path, scan))


def propagate_to_duplicates(usages: Mapping[Path, ImageUsage], scan: ImageScan) -> UsageByPath:
    """Return, for each scanned image, the highest usage in its near-duplicate group."""
    highest: dict[int, ImageUsage] = {}
    for path, usage in usages.items():
        group = scan.duplicate_groups[path]
        highest[group] = max(usage, highest.get(group, ImageUsage.NONE))
    return {path: highest.get(group, ImageUsage.NONE) for path, group in scan.duplicate_groups.items()}


def _match_by_hash(hashes: np.ndarray, record: UsageIndex) -> np.ndarray:
    own_hashes = {usage: entries["fingerprint"][entries["is_own"]] for usage, entries in record.entries.items()}
    usages = np.zeros(len(hashes), int)
    for usage in sorted(USAGES):
        usages[find_identical_hashes(hashes, own_hashes[usage]) >= 0] = usage
    # The run compared its own images by their pixels, which is more reliable than a hash, so keep its result.
    is_changed_or_new = usages == ImageUsage.NONE

    for usage in USAGES:
        entries = record.entries[usage]
        inherited_hashes = entries["fingerprint"][~entries["is_own"]]
        for references, is_searched in (
            (own_hashes[usage], is_changed_or_new & (usages < usage)),
            (inherited_hashes, usages < usage),
        ):
            _, similarities = find_nearest_hashes(hashes[is_searched], references)
            usages[np.flatnonzero(is_searched)[similarities >= MIN_MATCH_SIMILARITY]] = usage
    return usages


def _match_by_file(
    images: Sequence[LabelledImage], record: UsageIndex, usages_by_name: UsageByPath
) -> list[ImageUsage]:
    """Match by what older checkpoints stored: the path in the dataset, or else the file's name and size."""
    usage_by_digest = {digest: usage for usage in sorted(USAGES) for digest in record.files[usage]}
    if not usage_by_digest:
        return [ImageUsage.NONE] * len(images)
    return [
        usages_by_name.get(image.path) or usage_by_digest.get(_compute_image_digest(image), ImageUsage.NONE)
        for image in images
    ]


def _compute_image_digest(image: LabelledImage) -> bytes:
    return compute_file_digest(image.path.name, image.path.stat().st_size)


def _match_by_name(dataset: DetectionDataset, split: SplitRecord) -> UsageByPath:
    """Match by name alone, since editing changes a file's size, but only if `dataset` is evidently the recorded one."""
    recorded: dict[str, tuple[ImageUsage, int]] = {}
    for split_name, usage in reversed(USAGE_BY_SPLIT.items()):
        recorded |= {name: (usage, size) for name, size in split.get(split_name, {}).items()}
    names = {image.path: dataset.get_image_name(image) for image in dataset.images}
    named = {path: recorded[name] for path, name in names.items() if name in recorded}
    has_unchanged_file = any(path.stat().st_size == size for path, (_, size) in named.items())
    if has_unchanged_file or len(named) > len(recorded) / 2:
        return {path: usage for path, (usage, _) in named.items()}
    return {}
