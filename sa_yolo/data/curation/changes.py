"""Compare a dataset with a model's provenance record, to find removed images and changed labels."""

import math
from typing import NamedTuple

import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.leakage import ProvenanceMatch
from sa_yolo.data.curation.perceptual_hash import MIN_MATCH_SIMILARITY, find_nearest_hashes
from sa_yolo.data.curation.provenance import USAGE_BY_SPLIT, SplitRecord, compute_file_digest
from sa_yolo.data.detection_dataset import DetectionDataset

_MAX_EXAMPLE_COUNT = 3
_LABEL_FIELDS = ["classes", "extent", "offset"]
_MIN_LABEL_CHANGE = 0.005  # as a fraction of an image's side


class _SplitTally(NamedTuple):
    recorded_count: int
    found_count: int


def describe_dataset_changes(provenance: ProvenanceMatch, dataset: DetectionDataset, split: SplitRecord) -> list[str]:
    """Return messages about the first model's own images that are missing from `dataset` or were relabelled.

    Args:
        provenance: The result of `match_provenance` for `dataset`.
        dataset: The dataset in its current state.
        split: The file names and sizes in the model's checkpoint, for a model that stores no perceptual hashes.
    """
    known_usages = {image.path: provenance.usages[image.path] for image in dataset.images}
    if not any(known_usages.values()):  # an unrelated dataset
        return []
    if provenance.records[0].has_own_images:
        tallies, relabelled = _compare_by_hash(provenance, provenance.create_mask(known_usages))
    else:
        tallies, relabelled = _compare_by_name(dataset, split), []

    has_train = tallies["train"].found_count > 0
    missing = [
        f"{recorded_count - found_count} of its {recorded_count} {name} images"
        for name, (recorded_count, found_count) in tallies.items()
        if found_count < recorded_count
        and (has_train or found_count)  # a directory of only the test images is not incomplete
    ]
    messages = []
    if missing:
        messages.append(f"Images that the model recorded are missing from this dataset: {', '.join(missing)}.")
    if relabelled:
        names = sorted({dataset.get_image_name(image) for image in relabelled})
        examples = ", ".join(names[:_MAX_EXAMPLE_COUNT])
        messages.append(f"{len(names)} image(s) were relabelled since the model recorded them, such as {examples}.")
    return messages


def _compare_by_hash(
    provenance: ProvenanceMatch, is_known: np.ndarray
) -> tuple[dict[str, _SplitTally], list[LabelledImage]]:
    images = [provenance.images[index] for index in np.flatnonzero(is_known)]
    present = provenance.entries[is_known]
    present_keys = set(_list_entry_keys(present))
    tallies = {}
    relabelled = []
    for name, usage in USAGE_BY_SPLIT.items():
        entries = provenance.records[0].entries[usage]
        recorded_entries = entries[entries["is_own"]]
        # Duplicates may have different labels, so skip every entry that some image matches exactly.
        unmatched = recorded_entries[
            np.array([key not in present_keys for key in _list_entry_keys(recorded_entries)], bool)
        ]
        indices, similarities = find_nearest_hashes(unmatched["fingerprint"], present["fingerprint"])
        is_found = similarities >= MIN_MATCH_SIMILARITY
        tallies[name] = _SplitTally(len(recorded_entries), len(recorded_entries) - int(np.count_nonzero(~is_found)))
        for recorded_entry, index in zip(unmatched[is_found], indices[is_found], strict=True):
            if _is_relabelled(recorded_entry, present[index], images[index]):
                relabelled.append(images[index])
    return tallies, relabelled


def _list_entry_keys(entries: np.ndarray) -> list[tuple[bytes, tuple[float, ...]]]:
    hashes = [image_hash.tobytes() for image_hash in entries["fingerprint"]]
    return list(zip(hashes, entries[_LABEL_FIELDS].tolist(), strict=True))


def _is_relabelled(recorded_entry: np.void, current_entry: np.void, image: LabelledImage) -> bool:
    rounding = 1.5 * math.sqrt(len(image.instances)) / min(image.width, image.height)  # from integer corners
    change = max(abs(recorded_entry[field] - current_entry[field]) for field in ("extent", "offset"))
    return bool(recorded_entry["classes"] != current_entry["classes"] or change > max(rounding, _MIN_LABEL_CHANGE))


def _compare_by_name(dataset: DetectionDataset, split: SplitRecord) -> dict[str, _SplitTally]:
    names = {dataset.get_image_name(image) for image in dataset.images}
    file_digests = {compute_file_digest(image.path.name, image.path.stat().st_size) for image in dataset.images}
    tallies = {}
    for split_name in USAGE_BY_SPLIT:
        # Names outside the dataset's directory belong to negative images.
        sizes = {name: size for name, size in split.get(split_name, {}).items() if not name.startswith("../")}
        found_count = sum(
            name in names or compute_file_digest(name, size) in file_digests for name, size in sizes.items()
        )
        tallies[split_name] = _SplitTally(len(sizes), found_count)
    return tallies
