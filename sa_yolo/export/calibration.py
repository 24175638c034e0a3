"""The calibration data on which INT8 quantization measures activation ranges."""

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.letterbox import batch_by_input_size
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.core.progress import track_progress
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading.crops import TileCropper

CALIBRATION_IMAGE_COUNT = 300


def sample_calibration_images(dataset: DetectionDataset | None) -> list[LabelledImage]:
    """Return a deterministic sample of the training images."""
    if dataset is None or not dataset.splits["train"]:
        raise UserError("--int8 calibrates on training images. Pass --data a dataset with train and val splits.")
    images = dataset.splits["train"]
    return [images[index] for index in np.random.default_rng(0).permutation(len(images))[:CALIBRATION_IMAGE_COUNT]]


def load_calibration_batches(
    dataset: DetectionDataset | None, metadata: ModelMetadata, batch_size: int
) -> list[np.ndarray]:
    """Return the calibration images as full uint8 (batch, height, width, 3) batches of network inputs."""
    images = sample_calibration_images(dataset)
    cache = ImageCache(metadata.image_size)
    cropper = (
        TileCropper(cache, metadata.tile_size) if metadata.tile_size else None
    )  # a tiled model's inputs are mostly tiles
    rng = np.random.default_rng(0)

    letterboxes, inputs = [], []
    for image in track_progress(images, "Loading calibration images"):
        crop = cropper.sample_tile(image, rng) if cropper else None
        if crop is None:
            letterbox = metadata.create_letterbox(image.width, image.height)
            inputs.append(letterbox.create_input(cache.load_image(image)))
        else:
            letterbox = metadata.create_letterbox(crop.pixels.shape[1], crop.pixels.shape[0])
            inputs.append(letterbox.create_input(crop.pixels))
        letterboxes.append(letterbox)
    full_batches = [np.resize(indices, batch_size) for indices in batch_by_input_size(letterboxes, batch_size)]
    return [np.stack([inputs[index] for index in indices]) for indices in full_batches]
