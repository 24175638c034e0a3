"""The OOD profile: a compact summary of a model's training images, stored in its metadata."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.sampling import select_evenly
from sa_yolo.inference.ood.descriptors import DescriptorDistribution, compute_ood_descriptor

PROFILE_VERSION = 2
MIN_PROFILE_IMAGE_COUNT = 10  # fewer images cannot estimate a distribution
_MAX_IMAGE_COUNT = 300
_FOLD_COUNT = 10


def build_ood_profile(
    train: Sequence[LabelledImage], val: Sequence[LabelledImage], load_image: Callable[[LabelledImage], np.ndarray]
) -> dict[str, Any]:
    """Build the metadata's `familiarity` entry from at most 300 images.

    Args:
        train: The training images.
        val: The validation images.
        load_image: Returns an image's RGB pixels with the long side at the model's image size, without padding.

    Returns:
        The JSON-serializable profile, which is empty if there are too few images. Complete it with `add_val_scores`.
    """
    images = select_evenly([*train, *val], _MAX_IMAGE_COUNT)
    if len(images) < MIN_PROFILE_IMAGE_COUNT:
        return {}
    descriptors = np.array([compute_ood_descriptor(load_image(image)) for image in images])
    distribution = DescriptorDistribution.fit(descriptors)
    return {
        "version": PROFILE_VERSION,
        "mean": _to_rounded_list(distribution.mean),
        "whitening": _to_rounded_list(distribution.whitening),
        "distances": _to_rounded_list(np.sort(_compute_held_out_distances(descriptors))),
        "equipment": find_equipment_classes(images),
        "equipment_scores": [],
    }


def add_val_scores(profile: dict[str, Any], detections: Sequence[Instances]) -> dict[str, Any]:
    """Return a copy of `profile` with the equipment confidence of each validation image."""
    if not profile.get("equipment"):
        return profile
    scores = [
        get_equipment_score(instances, profile["equipment"])
        for instances in select_evenly(detections, _MAX_IMAGE_COUNT)
    ]
    return profile | {"equipment_scores": _to_rounded_list(np.sort(scores))}


def get_equipment_score(detections: Instances, equipment: list[int]) -> float:
    """Return the highest score among the detections of the `equipment` classes, or 0."""
    return float(detections.scores[np.isin(detections.labels, equipment)].max(initial=0))


def _compute_held_out_distances(descriptors: np.ndarray) -> np.ndarray:
    """Return each descriptor's cross-validated distance, which estimates that of a new in-distribution image.

    Folds are contiguous, because adjacent images are often duplicates or views of one scene.
    """
    distances = []
    for fold in np.array_split(np.arange(len(descriptors)), _FOLD_COUNT):
        distribution = DescriptorDistribution.fit(np.delete(descriptors, fold, axis=0))
        distances.append(distribution.compute_distance(descriptors[fold]))
    return np.concatenate(distances)


def _to_rounded_list(values: np.ndarray) -> list[Any]:
    return values.round(4).tolist()
