"""Data leakage between images that are not near-duplicates: cropped copies, and neighbouring frames of a sequence.

Only direct pairs count. A chain of them would exclude a whole flight for touching train at one end.
"""

import math

import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.crop_signature import MIN_CROP_SIMILARITY, SIGNATURE_BYTES, find_crop_sources
from sa_yolo.data.curation.image_scan import ImageScan, SplitLeak
from sa_yolo.data.curation.sequences import BURST_SECONDS, get_natural_sort_key, has_overlap, list_timestamps
from sa_yolo.data.detection_dataset import SPLITS
from sa_yolo.io.camera import read_capture_metadata
from sa_yolo.io.directory import infer_split

_MAX_NAME_DISTANCE = 3  # in sorted order, between frames that are compared
_MIN_CANDIDATE_SIMILARITY = 0.2  # of a crop signature, for the images to be compared


def find_overlap_leaks(scan: ImageScan, split: str) -> list[SplitLeak]:
    """Return each image of `split` that overlaps an image of an earlier split, and has no near-duplicate there."""
    splits = scan.dataset.splits
    earlier_splits = {image: name for name in reversed(SPLITS[: SPLITS.index(split)]) for image in splits[name]}
    references = list(earlier_splits)
    reference_groups = {scan.duplicate_groups[image.path] for image in references}
    queries = [image for image in splits[split] if scan.duplicate_groups[image.path] not in reference_groups]
    if not references or not queries:
        return []

    indices, similarities = find_crop_sources(
        [scan.thumbnails[image.path] for image in queries],
        np.stack([scan.signatures[image.path] for image in references]),
    )
    time_neighbours = _find_time_neighbours(queries, references)
    name_neighbours = _find_name_neighbours(queries, references)

    def find_match(image: LabelledImage, source: LabelledImage, similarity: float) -> tuple[LabelledImage, str] | None:
        if similarity >= MIN_CROP_SIMILARITY:
            return source, "which it is a crop or a consecutive frame of"
        if image in time_neighbours:
            return time_neighbours[image], f"taken within {BURST_SECONDS} s of it in one sequence"
        candidates = name_neighbours[image] + ([source] if similarity >= _MIN_CANDIDATE_SIMILARITY else [])
        for candidate in dict.fromkeys(candidates):
            if has_overlap(scan.thumbnails[image.path], scan.thumbnails[candidate.path]):
                return candidate, "an overlapping frame of its sequence"
        return None

    leaks_by_group: dict[int, SplitLeak] = {}
    for image, index, similarity in zip(queries, indices.tolist(), similarities.tolist(), strict=True):
        group = scan.duplicate_groups[image.path]
        if group not in leaks_by_group and (match := find_match(image, references[index], similarity)):
            leaks_by_group[group] = SplitLeak(image, split, match[0], earlier_splits[match[0]], match[1])
    return [
        leaks_by_group[group]._replace(image=image)
        for image in queries
        if (group := scan.duplicate_groups[image.path]) in leaks_by_group
    ]


def find_recorded_crops(scan: ImageScan, split: str, signatures: set[bytes]) -> list[LabelledImage]:
    """Return the images of `split` that were cropped from an image with one of a provenance record's `signatures`.

    The signatures of the scan's earlier splits are skipped, because `find_overlap_leaks` searches them.
    """
    earlier_images = [image for name in SPLITS[: SPLITS.index(split)] for image in scan.dataset.splits[name]]
    remaining = sorted(signatures - {scan.signatures[image.path].tobytes() for image in earlier_images})
    images = scan.dataset.splits[split]
    _, similarities = find_crop_sources(
        [scan.thumbnails[image.path] for image in images],
        np.frombuffer(b"".join(remaining), np.uint8).reshape(-1, SIGNATURE_BYTES),
    )
    return [image for image, similarity in zip(images, similarities, strict=True) if similarity >= MIN_CROP_SIMILARITY]


def _find_time_neighbours(
    queries: list[LabelledImage], references: list[LabelledImage]
) -> dict[LabelledImage, LabelledImage]:
    """Return the reference that is nearest in capture time, for each query that has one within `BURST_SECONDS`."""
    captures = [read_capture_metadata(image.path) for image in queries]
    if all(capture.time is None for capture in captures):
        return {}
    timestamps = list_timestamps(captures + [read_capture_metadata(image.path) for image in references])
    reference_times = np.array(timestamps[len(queries) :])
    neighbours = {}
    for image, timestamp in zip(queries, timestamps, strict=False):
        if math.isfinite(timestamp):
            gaps = np.abs(reference_times - timestamp)
            if gaps.min() <= BURST_SECONDS:
                neighbours[image] = references[gaps.argmin()]
    return neighbours


def _find_name_neighbours(
    queries: list[LabelledImage], references: list[LabelledImage]
) -> dict[LabelledImage, list[LabelledImage]]:
    """Return each query's preceding and following reference, sorted by path without the splits' directories."""

    def get_sort_key(image: LabelledImage) -> str:
        directories = [name for name in image.path.parts[:-1] if infer_split(name) is None]
        return get_natural_sort_key("/".join([*directories, image.path.name]))

    ordered = sorted(queries + references, key=get_sort_key)
    neighbours: dict[LabelledImage, list[LabelledImage]] = {image: [] for image in queries}
    for index, image in enumerate(ordered):
        if image in neighbours:
            preceding = ordered[max(0, index - _MAX_NAME_DISTANCE) : index][::-1]
            for side in (preceding, ordered[index + 1 : index + 1 + _MAX_NAME_DISTANCE]):
                neighbours[image] += [other for other in side if other not in neighbours][:1]
    return neighbours
