"""Resolve the data settings against a dataset and a model, into a value that is not mutated afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

import numpy as np
import torch

from sa_yolo.config.settings import Augmentation, DataSettings, ensure_list
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox, Padding
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.data.curation.preparation import PreparedDataset, RunPurpose, prepare_dataset
from sa_yolo.data.curation.provenance import ProvenanceRecord
from sa_yolo.data.detection_dataset import DetectionDataset, LabelFormat
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import heuristics
from sa_yolo.data.loading.colour_dependence import COLOUR_TRANSFORMS, find_colour_dependent_classes
from sa_yolo.data.synthetic import get_cached_scenes

MIN_POLYGON_COUNT = 10  # of a class, unless half of its instances have one
_MIN_SCENE_COUNT = 3  # one for each split


@dataclass(frozen=True)
class DataSource:
    """A dataset as it was read, with the requested settings and the seed for splitting and sampling."""

    settings: DataSettings
    dataset: DetectionDataset
    seed: int

    @property
    def input_directories(self) -> list[Path]:
        """The directories that are read, and so must not be written to."""
        extra_directories = [*ensure_list(self.settings.negatives), *ensure_list(self.settings.unlabelled)]
        return [*self.dataset.roots, *map(Path, extra_directories)]


@dataclass(frozen=True)
class ResolvedData:
    """The splits and the input geometry for one model and one purpose."""

    source: DataSource
    settings: DataSettings  # `source.settings`, with the values that the dataset and the model determine
    prepared: PreparedDataset
    cache: ImageCache
    notes: tuple[str, ...]  # messages for the user
    has_masks: bool = False  # whether training batches have mask targets

    @property
    def image_size(self) -> int:
        return cast(int, self.settings.image_size)

    @property
    def padding(self) -> Padding:
        return self.settings.padding or "square"

    @property
    def tile_size(self) -> int | None:
        return self.settings.tile_size

    @property
    def is_synthetic(self) -> bool:
        return self.settings.path is None

    @property
    def class_names(self) -> list[str]:
        return self.prepared.source.class_names

    def get_images(self, split: str) -> list[LabelledImage]:
        return self.prepared.source.splits[split]

    def list_epoch_images(self) -> list[LabelledImage]:
        """Return the training images, each as often as one pass samples it."""
        images = self.get_images("train")
        parts = self.prepared.source.parts
        if not (parts and self.settings.balance_sets):
            return images
        images_by_part = [[image for image in images if image.path in part.paths] for part in parts]
        negatives = [image for image in images if not any(image.path in part.paths for part in parts)]
        return heuristics.balance_datasets(images_by_part) + negatives

    def build_letterbox(self, image: LabelledImage) -> Letterbox:
        return Letterbox(image.width, image.height, self.image_size, self.padding)

    def list_box_only_classes(self) -> list[str]:
        """Return the classes with too few training polygons to learn masks from. A stray polygon is not enough."""
        instances = Instances.concatenate([image.instances for image in self.get_images("train")])
        counts, mask_counts = (
            np.bincount(instances.labels[selection], minlength=len(self.class_names))
            for selection in (~instances.ignored, instances.has_masks)
        )
        required_counts = np.clip(counts / 2, 1, MIN_POLYGON_COUNT)
        return [self.class_names[label] for label in np.flatnonzero(mask_counts < required_counts)]

    def compute_box_sizes(self) -> torch.Tensor:
        """Return the widths and heights of the training boxes, in input pixels."""
        return torch.from_numpy(heuristics.compute_box_sizes(self.get_images("train"), self.image_size, self.tile_size))


def read_configured_dataset(settings: DataSettings) -> DetectionDataset:
    """Read the dataset at `settings.path`, or generate `settings.synthetic_scenes` scenes."""
    if settings.path is not None:
        if settings.format not in (None, *get_args(LabelFormat)):
            raise UserError(
                f"data.format cannot be {settings.format!r}. Choose from {', '.join(get_args(LabelFormat))}."
            )
        return read_dataset(
            settings.path, cast(LabelFormat | None, settings.format), settings.rename, settings.via_negatives
        )
    if (settings.synthetic_scenes or 0) < _MIN_SCENE_COUNT:
        raise UserError("Give the dataset directory, as DATA or as --data.path. Or try `sa-yolo demo`.")
    return read_dataset(get_cached_scenes(settings.synthetic_scenes or 0))


def read_data_source(settings: DataSettings, seed: int, allows_unknown_renames: bool = False) -> DataSource:
    """Read the dataset. `allows_unknown_renames` is for a trained model, whose renames may name absent classes."""
    if allows_unknown_renames and settings.rename:
        return DataSource(
            settings, read_configured_dataset(replace(settings, rename=None)).rename_classes(settings.rename), seed
        )
    return DataSource(settings, read_configured_dataset(settings), seed)


def resolve_data(
    source: DataSource,
    purpose: RunPurpose,
    metadata: ModelMetadata | None = None,
    provenance: Sequence[ProvenanceRecord] = (),
    *,
    resumes: bool = False,
    init_metadata: ModelMetadata | None = None,
) -> ResolvedData:
    """Determine the input geometry and the splits.

    Args:
        source: The dataset and the requested settings.
        purpose: What the data is used for.
        metadata: That of the trained model to resume or evaluate. Its classes and input geometry are adopted.
        provenance: The provenance record of that model, and then of any model that initializes or teaches it.
        resumes: Whether a run is resumed, and so keeps its val and test splits.
        init_metadata: That of the model that a new one is fine-tuned from. Its input geometry is the default.
    """
    settings, dataset = source.settings, source.dataset
    notes: list[str] = []
    if metadata is None:
        requested = (settings.image_size, settings.tile, settings.tile_size)
        if init_metadata is not None and requested == (None, None, None):  # its weights fit objects at this scale
            requested = (init_metadata.image_size, None, init_metadata.tile_size)
        images = dataset.splits["train"] or dataset.images
        image_size, tile_size, message = heuristics.choose_resolution(images, dataset.class_names, *requested)
        notes += ensure_list(message)
    else:
        dataset = dataset.remap_classes(metadata.class_names)
        image_size = settings.image_size or metadata.image_size
        tile_size = settings.tile_size or metadata.resolve_tile_size(settings.tile, None)
        settings = replace(settings, padding=settings.padding or metadata.padding)
        if purpose == "test":  # the other purposes fit the thresholds again
            notes += ensure_list(metadata.get_tiling_warning(tile_size))
    settings = replace(settings, image_size=image_size, tile=tile_size is not None, tile_size=tile_size)
    cache = ImageCache(image_size)
    prepared = prepare_dataset(
        dataset,
        cache,
        purpose,
        provenance,
        resumes=resumes,
        seed=source.seed,
        ratios=settings.split_ratios,
        negatives=Path(settings.negatives) if settings.negatives else None,
        keep_leaks=settings.keep_leaks,
        keep_overlaps=settings.keep_overlaps,
    )
    notes += prepared.messages
    if purpose == "fit":
        augmentation, message = _resolve_colour_transforms(settings.augmentation, prepared.source, cache)
        settings = replace(settings, augmentation=augmentation)
        notes += ensure_list(message)
    if settings.path is None:
        notes.append("These scenes are synthetic. Scores on them say nothing about real images.")
    return ResolvedData(source, settings, prepared, cache, tuple(notes))


def _resolve_colour_transforms(
    augmentation: Augmentation, dataset: DetectionDataset, cache: ImageCache
) -> tuple[Augmentation, str | None]:
    """Return `augmentation` with `keep_colours` resolved and applied to its transforms, and a message for the user."""
    kept = [entry for entry in augmentation.transforms if entry.get("name") not in COLOUR_TRANSFORMS]
    if augmentation.keep_colours is False or kept == augmentation.transforms:
        return augmentation, None
    message = None
    if augmentation.keep_colours is None:
        labels = find_colour_dependent_classes(dataset.splits["train"], cache.load_image)
        if labels is None:
            return replace(augmentation, keep_colours=False), None
        first, second = (dataset.class_names[label] for label in labels)
        message = (
            f"Mainly colour separates {first!r} from {second!r}, so {' and '.join(COLOUR_TRANSFORMS)} are not applied. "
            "To apply them, give --data.augmentation.keep_colours false."
        )
    return replace(augmentation, keep_colours=True, transforms=kept), message
