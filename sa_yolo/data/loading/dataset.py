"""Torch datasets and the epoch sampler. A sample depends only on the seed, epoch and index, and not on the worker."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.letterbox import Letterbox, batch_by_input_size
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading.augmentation import Augmenter, ImageSample
from sa_yolo.data.loading.crops import TileCropper
from sa_yolo.data.loading.geometry import get_training_instances, transform_instances, transpose_instances
from sa_yolo.data.loading.mask_targets import create_mask_targets
from sa_yolo.losses.ignored_regions import PADDING_LABEL, encode_region_labels
from sa_yolo.losses.terms import Progress, Targets

_MOSAIC_IMAGE_COUNT = 4


class DetectionBatch(NamedTuple):
    """Input images and their boxes, padded to the largest box count in the batch."""

    images: Tensor  # (batch, 3, height, width) uint8 RGB
    boxes: Tensor  # (batch, max boxes, 4)
    labels: Tensor  # (batch, max boxes); -1 is padding, and lower values are ignored regions (see `ignored_regions`)
    indices: Tensor  # (batch,) each image's index in its split
    masks: Tensor | None = None  # to train a mask head: (batch, max boxes, grid points); see `compute_mask_losses`

    def get_targets(self, progress: Progress) -> Targets:
        return Targets(self.boxes, self.labels, progress, self.masks)


class SampleKey(NamedTuple):
    """Identifies one training sample."""

    image_index: int
    epoch: int
    repeat_index: int = 0  # distinguishes the samples of an image that occurs more than once in an epoch
    mosaic_indices: tuple[int, ...] = ()  # a mosaic's other images, if the sampler selects them


class EvaluationDataset(Dataset[tuple[int, ImageSample]]):
    """Letterboxed images without augmentation."""

    has_masks = False

    def __init__(self, images: Sequence[LabelledImage], letterboxes: Sequence[Letterbox], cache: ImageCache) -> None:
        self.images = images
        self.letterboxes = letterboxes
        self.cache = cache
        self.max_image_bytes = 3 * max((math.prod(letterbox.input_size) for letterbox in letterboxes), default=0)

    def __getitem__(self, index: int) -> tuple[int, ImageSample]:
        image = self.images[index]
        letterbox = self.letterboxes[index]
        instances = transform_instances(
            get_training_instances(image), letterbox.scale_factors[:2], np.array(letterbox.offset)
        )
        return index, ImageSample(letterbox.create_input(self.cache.load_image(image)), instances)


class TrainingDataset(Dataset[tuple[int, ImageSample]]):
    """Augmented images, indexed by the `SampleKey`s of an `EpochSampler`.

    Args:
        images: The training images.
        cache: Holds them at the image size.
        augmenter: Builds a sample from one image or four.
        seed: The run's seed.
        epochs: The length of the run, which determines when mosaic augmentation stops.
        tile_size: If provided, most images are replaced by a random tile with this side, in their own pixels.
        has_masks: Whether batches have mask targets.
    """

    def __init__(
        self,
        images: Sequence[LabelledImage],
        cache: ImageCache,
        augmenter: Augmenter,
        seed: int,
        epochs: int,
        tile_size: int | None = None,
        has_masks: bool = False,
    ) -> None:
        self.images = images
        self.cache = cache
        self.augmenter = augmenter
        self.seed = seed
        self.has_masks = has_masks
        self.max_image_bytes = 3 * math.prod(augmenter.size)
        self.cropper = TileCropper(cache, tile_size) if tile_size else None
        self.mosaic_epochs = epochs - min(augmenter.settings.plain_epochs, epochs // 5)

    def __getitem__(self, key: SampleKey) -> tuple[int, ImageSample]:
        rng = np.random.default_rng(
            [self.seed, 1 + key.repeat_index, key.image_index, key.epoch]
        )  # stream 0 is the sampler's
        indices = [key.image_index]
        if key.epoch < self.mosaic_epochs and rng.random() < self.augmenter.settings.mosaic:
            indices += key.mosaic_indices or rng.integers(len(self.images), size=_MOSAIC_IMAGE_COUNT - 1).tolist()
            rng.shuffle(indices)
        samples = [self._load_tile_or_image(self.images[index], rng) for index in indices]
        samples = [self._transpose_randomly(sample, rng) for sample in samples]
        return key.image_index, self.augmenter(samples, rng)

    def _transpose_randomly(self, sample: ImageSample, rng: np.random.Generator) -> ImageSample:
        probability = self.augmenter.settings.turn
        if not probability or rng.random() >= probability:  # 0 consumes no random number, so older runs resume exactly
            return sample
        return ImageSample(cv2.transpose(sample.pixels), transpose_instances(sample.instances))

    def _load_tile_or_image(self, image: LabelledImage, rng: np.random.Generator) -> ImageSample:
        tile = self.cropper.sample_tile(image, rng) if self.cropper else None
        if tile is not None:
            return tile
        scale = Letterbox(image.width, image.height, self.cache.size).scale_factors[:2]
        return ImageSample(self.cache.load_image(image), transform_instances(get_training_instances(image), scale))


class EpochSampler(Sampler[SampleKey]):
    """One process's shard of a shuffled epoch. Each key carries the epoch, so that it reaches persistent workers.

    Args:
        image_count: The number of training images.
        seed: The run's seed.
        epoch: The first epoch.
        rank: This process's rank.
        world_size: The number of processes.
        repeats: The number of passes over the images in one epoch.
    """

    def __init__(self, image_count: int, seed: int, epoch: int, rank: int, world_size: int, repeats: int = 1) -> None:
        self.image_count = image_count
        self.seed = seed
        self.epoch = epoch
        self.rank = rank
        self.world_size = world_size
        self.repeats = repeats
        self.compute_weights: Callable[[], np.ndarray] | None = (
            None  # returns each image's probability, at the start of an epoch
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.image_count * self.repeats / self.world_size)

    def __iter__(self) -> Iterator[SampleKey]:
        return iter(self.list_keys(self.epoch))

    def list_keys(self, epoch: int) -> list[SampleKey]:
        """Return this process's keys for `epoch`."""
        rng = np.random.default_rng([self.seed, 0, epoch])
        total = len(self) * self.world_size
        if self.compute_weights is not None:
            mosaics = rng.choice(self.image_count, (total, _MOSAIC_IMAGE_COUNT), p=self.compute_weights()).tolist()
            keys = [
                SampleKey(image_index, epoch, repeat_index, tuple(mosaic_indices))
                for repeat_index, (image_index, *mosaic_indices) in enumerate(mosaics)
            ]
        else:
            keys = []
            for repeat_index in range(self.repeats):
                keys += [
                    SampleKey(image_index, epoch, repeat_index)
                    for image_index in rng.permutation(self.image_count).tolist()
                ]
        # Wrap around, so that every process gets the same number of keys.
        return [keys[index % len(keys)] for index in range(self.rank, total, self.world_size)]


def compute_image_weights(images: Sequence[LabelledImage], class_scores: Sequence[float]) -> np.ndarray:
    """Return each image's sampling probability, by YOLOv5's rule.

    A box's weight is (1 - AP)^2 of its class, divided by the class's box count. An image's is the sum over its boxes.
    """
    labels = [image.instances.labels[~image.instances.ignored] for image in images]
    counts = np.bincount(np.concatenate(labels), minlength=len(class_scores))
    shortfalls = 1 - np.array(class_scores) if class_scores else np.ones(len(counts))
    class_weights = np.maximum(shortfalls**2, 1e-6) / np.maximum(counts, 1)  # never all zero
    weights = np.array([class_weights[image_labels].sum() for image_labels in labels])
    return weights / weights.sum()


def shard_evaluation_batches(
    letterboxes: Sequence[Letterbox], batch_size: int, rank: int, world_size: int
) -> list[list[int]]:
    """Return one process's shard of the single-process batches, with repeats that make the shards equally long."""
    batches = batch_by_input_size(letterboxes, batch_size)
    total = math.ceil(len(batches) / world_size) * world_size
    return [batches[index % len(batches)] for index in range(rank, total, world_size)]


def collate_batch(items: Sequence[tuple[int, ImageSample]], has_masks: bool = False) -> DetectionBatch:
    """Stack the items of either dataset into a batch."""
    images = torch.from_numpy(np.stack([sample.pixels for _, sample in items])).permute(0, 3, 1, 2)
    return DetectionBatch(images, *map(torch.from_numpy, collate_targets(items, has_masks)))


def collate_targets(items: Sequence[tuple[int, ImageSample]], has_masks: bool) -> list[np.ndarray]:
    """Return the fields of a `DetectionBatch` that follow `images`."""
    indices, samples = zip(*items, strict=True)
    max_box_count = max(1, *(len(sample.instances) for sample in samples))
    boxes = np.zeros((len(samples), max_box_count, 4), np.float32)
    labels = np.full((len(samples), max_box_count), PADDING_LABEL, np.int64)
    for row, (_, instances) in enumerate(samples):
        boxes[row, : len(instances)] = instances.boxes
        labels[row, : len(instances)] = np.where(
            instances.ignored, encode_region_labels(instances.labels), instances.labels
        )
    masks = [create_mask_targets(samples, max_box_count)] if has_masks else []
    return [boxes, labels, np.array(indices, np.int64), *masks]
