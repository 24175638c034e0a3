"""Training augmentation: mosaic, scale and translation in one resampling, followed by the user's albumentations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.config.settings import Augmentation
from sa_yolo.core.instances import Instances
from sa_yolo.core.letterbox import PADDING_VALUE
from sa_yolo.data.loading.geometry import clip_instances, transform_instances
from sa_yolo.data.loading.transforms import TransformPipeline


class ImageSample(NamedTuple):
    """An image's pixels, uint8 RGB with shape (height, width, 3), and its instances."""

    pixels: np.ndarray
    instances: Instances

    @property
    def size(self) -> np.ndarray:
        """The width and the height."""
        return np.array(self.pixels.shape[1::-1])


class _MosaicPlacement(NamedTuple):
    window: tuple[int, int, int, int]  # the region of the canvas that the image may cover
    corner: np.ndarray  # the image's top left, relative to the window's
    scale: float


class Augmenter:
    """Builds augmented training images from samples that are already at the image size.

    Args:
        settings: The augmentation settings.
        size: The output's width and height, or the side of a square. With `settings.square`, or a transform that may
            change the shape, the output is a square of the longer side. The attribute `size` is the effective size.

    Example:
        >>> sample = ImageSample(np.zeros((360, 640, 3), np.uint8), Instances.create_empty())
        >>> Augmenter(Augmentation(), (640, 384))([sample] * 4, np.random.default_rng(0)).pixels.shape
        (384, 640, 3)
    """

    def __init__(self, settings: Augmentation, size: int | tuple[int, int]) -> None:
        self.settings = settings
        self.transforms = TransformPipeline(settings.transforms)
        self.size = (size, size) if isinstance(size, int) else size
        # Only a square can be rotated by 90 degrees without stretching, and a user's crop assumes one.
        if settings.square or not self.transforms.keeps_shape:
            self.size = (max(self.size), max(self.size))
        self.transforms.validate_input_size(*self.size)

    def __call__(self, samples: Sequence[ImageSample], rng: np.random.Generator) -> ImageSample:
        """Return one augmented sample from one input, or a mosaic of four. `rng` is the only source of randomness."""
        if len(samples) == 1:
            placements = self._layout_single(samples[0], rng)
        elif self.settings.focus:
            placements = self._layout_focused_mosaic(samples, rng)
        else:
            placements = self._layout_plain_mosaic(samples, rng)

        width, height = self.size
        canvas = np.full((height, width, 3), PADDING_VALUE, np.uint8)
        parts = [
            _place_sample(canvas, sample, placement) for sample, placement in zip(samples, placements, strict=True)
        ]
        return ImageSample(*self.transforms(canvas, Instances.concatenate(parts), rng))

    def _layout_single(self, sample: ImageSample, rng: np.random.Generator) -> Iterator[_MosaicPlacement]:
        """Place one image near the centre."""
        scale = self._sample_scale(rng)
        centre = self._sample_centre(rng)
        excess = np.maximum(sample.size - self.size, 0)
        if excess.any():  # a portrait image among landscape ones keeps its scale, at a random offset
            centre += scale * excess * rng.uniform(-0.5, 0.5, 2)
        yield _MosaicPlacement((0, 0, *self.size), centre - scale * sample.size / 2, scale)

    def _layout_plain_mosaic(
        self, samples: Sequence[ImageSample], rng: np.random.Generator
    ) -> Iterator[_MosaicPlacement]:
        """Place four images at one scale so that their corners meet at a point, as in YOLOv5."""
        scale = self._sample_scale(rng)
        mosaic_centre = self._sample_centre(rng)
        mosaic_centre += scale * np.array(self.size) * rng.uniform(-0.5, 0.5, 2)
        anchor_corners = [(1, 1), (0, 1), (1, 0), (0, 0)]  # as fractions of an image's width and height
        for sample, anchor in zip(samples, anchor_corners, strict=True):
            yield _MosaicPlacement((0, 0, *self.size), mosaic_centre - scale * sample.size * anchor, scale)

    def _layout_focused_mosaic(
        self, samples: Sequence[ImageSample], rng: np.random.Generator
    ) -> Iterator[_MosaicPlacement]:
        """Fill each quadrant with its image as far as possible, with one of its instances at a random position."""
        width, height = self.size
        x, y = (self.size * rng.uniform(0.3, 0.7, 2)).astype(int).tolist()
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        for sample, window in zip(samples, windows, strict=True):
            scale = self._sample_scale(rng)
            window_size = np.subtract(window[2:], window[:2])
            target_boxes = sample.instances.boxes[~sample.instances.ignored] * scale
            yield _MosaicPlacement(
                window, -sample_window_origin(window_size, scale * sample.size, target_boxes, rng), scale
            )

    def _sample_scale(self, rng: np.random.Generator) -> float:
        return rng.uniform(1 - self.settings.scale, 1 + self.settings.scale)

    def _sample_centre(self, rng: np.random.Generator) -> np.ndarray:
        return self.size * (0.5 + rng.uniform(-self.settings.shift, self.settings.shift, 2))


def sample_window_origin(
    window_size: np.ndarray, image_size: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a random top-left corner (2,) of a window that contains one of `boxes` (N, 4), if there are any."""
    slack = image_size - window_size  # negative along an axis where the window is larger than the image
    if not len(boxes):
        return slack * rng.random(2)
    box_start, box_end = boxes[rng.integers(len(boxes))].reshape(2, 2)
    margin = window_size - (box_end - box_start)
    start = box_start - margin * rng.random(2)
    return start.clip(np.minimum(slack, 0), np.maximum(slack, 0))


def _place_sample(canvas: np.ndarray, sample: ImageSample, placement: _MosaicPlacement) -> Instances:
    """Draw `sample` on `canvas`, and return the visible parts of its instances in canvas coordinates."""
    left, top, right, bottom = placement.window
    _paste_pixels(canvas[top:bottom, left:right], sample, placement.corner, placement.scale)
    in_window = transform_instances(sample.instances, placement.scale, placement.corner)
    return transform_instances(clip_instances(in_window, right - left, bottom - top), shift=np.array([left, top]))


def _paste_pixels(window: np.ndarray, sample: ImageSample, corner: np.ndarray, scale: float) -> None:
    """Resample only the part of the image that falls inside `window`."""
    window_size = window.shape[1::-1]
    start = corner.round().clip(0, window_size).astype(int)
    end = (corner + scale * sample.size).round().clip(0, window_size).astype(int)
    if (end > start).all():
        x, y = corner - start + (scale - 1) / 2  # OpenCV measures from pixel centres, and boxes from pixel corners
        matrix = np.array([[scale, 0, x], [0, scale, y]])
        patch = cv2.warpAffine(sample.pixels, matrix, (end - start).tolist(), borderMode=cv2.BORDER_REPLICATE)
        window[start[1] : end[1], start[0] : end[0]] = patch
