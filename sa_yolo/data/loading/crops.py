"""Random training crops at the tile scale. Images are cached as JPEG blocks, so a crop decodes only those it covers."""

import math
from contextlib import suppress

import cv2
import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading.augmentation import ImageSample, sample_window_origin
from sa_yolo.data.loading.geometry import clip_instances, get_training_instances, transform_instances
from sa_yolo.io.files import open_atomic
from sa_yolo.io.images import decode_image

# All other samples are crops around an instance.
WHOLE_IMAGE_PROBABILITY = 0.2
BACKGROUND_PROBABILITY = 0.2
_BLOCK_SIDE = 256
_OFFSET_BYTES = 8
# Raw pixels would take 72 GB for 2,000 images of 12 megapixels.
_ENCODING = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


class TileCropper:
    """Crops random tiles from large images.

    Args:
        cache: Provides the image size, and the directory for the JPEG blocks.
        tile_size: A tile's side in the original image's pixels.
    """

    def __init__(self, cache: ImageCache, tile_size: int) -> None:
        self.cache = cache
        self.tile_size = tile_size

    def sample_tile(self, image: LabelledImage, rng: np.random.Generator) -> ImageSample | None:
        """Return a random tile at the image size, or None if the whole image is to be used."""
        long_side = max(image.width, image.height)
        random_value = rng.random()
        if long_side <= self.tile_size or random_value < WHOLE_IMAGE_PROBABILITY:
            return None

        # The image is stored at no higher resolution than the model's input needs.
        stored = Letterbox(image.width, image.height, round(long_side * min(1, self.cache.size / self.tile_size)))
        stored_size = np.array(stored.scaled_size)
        instances = transform_instances(get_training_instances(image), stored.scale_factors[:2])
        target_boxes = instances.boxes[~instances.ignored]
        if random_value < WHOLE_IMAGE_PROBABILITY + BACKGROUND_PROBABILITY:
            target_boxes = target_boxes[:0]

        window_size = np.minimum(stored_size, min(self.tile_size, self.cache.size))
        start = sample_window_origin(window_size, stored_size, target_boxes, rng).round().astype(int)
        pixels = _decode_window(self._load_blocks(image, stored), stored_size[0], start, window_size)
        width, height = window_size.tolist()
        instances = clip_instances(transform_instances(instances, shift=-start), width, height)
        tile = Letterbox(width, height, self.cache.size)
        return ImageSample(tile.resize(pixels), transform_instances(instances, tile.scale_factors[:2]))

    def _load_blocks(self, image: LabelledImage, stored: Letterbox) -> np.ndarray:
        """Return a byte array: the offset of each block and of the end, followed by the blocks in row-major order."""
        entry = self.cache.get_entry_path(image, f"-blocks-{stored.size}")
        width, height = stored.scaled_size
        corners = [(x, y) for y in range(0, height, _BLOCK_SIDE) for x in range(0, width, _BLOCK_SIDE)]
        with suppress(OSError, ValueError, IndexError):  # missing, or truncated by a power failure
            content = np.memmap(entry, np.uint8, "r")
            if _read_offset(content, len(corners)) == len(content):
                return content

        pixels = stored.resize(decode_image(image.path, stored.size))
        squares = (pixels[y : y + _BLOCK_SIDE, x : x + _BLOCK_SIDE] for x, y in corners)
        blocks = [cv2.imencode(".jpg", square, _ENCODING)[1] for square in squares]
        offsets = np.cumsum([_OFFSET_BYTES * (len(blocks) + 1), *map(len, blocks)], dtype=np.int64)
        encoded = np.concatenate([offsets.view(np.uint8), *blocks])
        with suppress(OSError), open_atomic(entry, durable=False) as file:  # a full disk only costs time
            file.write(encoded.tobytes())
        return encoded


def _read_offset(content: np.ndarray, block: int) -> int:
    return int(content[_OFFSET_BYTES * block :][:_OFFSET_BYTES].view(np.int64)[0])


def _decode_window(content: np.ndarray, image_width: int, start: np.ndarray, window_size: np.ndarray) -> np.ndarray:
    """Decode the blocks that a window overlaps, and return the window's pixels."""
    blocks_per_row = math.ceil(image_width / _BLOCK_SIDE)

    def decode_block(row: int, column: int) -> np.ndarray:
        block = row * blocks_per_row + column
        jpeg = content[_read_offset(content, block) : _read_offset(content, block + 1)]
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))

    first_column, first_row = start // _BLOCK_SIDE
    last_column, last_row = (start + window_size - 1) // _BLOCK_SIDE
    columns = range(first_column, last_column + 1)
    strips = [np.hstack([decode_block(row, column) for column in columns]) for row in range(first_row, last_row + 1)]
    left, top = start % _BLOCK_SIDE
    width, height = window_size
    return np.vstack(strips)[top : top + height, left : left + width]
