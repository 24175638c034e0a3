"""Load the images under review, as JPEGs for the page and as still images for training."""

import hashlib
import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.tracking import get_frame_path
from sa_yolo.io.images import decode_image, read_header, save_image
from sa_yolo.io.video import read_frame
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.identity import ImageResolver
from sa_yolo.storage.review_records import ImageKey

STILLS_DIRECTORY = "checked-frames"
MAX_JPEG_SIDE = 1600  # the page requests a smaller region when it zooms in
_MAX_CACHED_PIXELS = 100_000_000  # the latest image is cached regardless of its size
_MAX_NAME_LENGTH = 40


class ReviewImageLoader:
    """Decodes one image at a time, with an LRU cache. Thread-safe.

    Args:
        directory: The results directory.
        resolver: Finds each image's file.
    """

    def __init__(self, directory: Path, resolver: ImageResolver) -> None:
        self._resolver = resolver
        self._directory = directory
        self._lock = threading.Lock()
        self._cache: dict[ImageKey, np.ndarray] = {}  # least recently used first

    def encode_jpeg(self, image: ReviewImage, region: tuple[int, int, int, int]) -> bytes:
        """Encode an xyxy `region` of the image as JPEG, downscaled to at most `MAX_JPEG_SIDE`."""
        left, top, right, bottom = region
        pixels = self.load_pixels(image)[top:bottom, left:right]
        scale_divisor = math.ceil(max(pixels.shape[:2]) / MAX_JPEG_SIDE)
        if min(pixels.shape[:2]) >= scale_divisor > 1:  # INTER_AREA is several times faster for an integer factor
            pixels = cv2.resize(pixels, None, fx=1 / scale_divisor, fy=1 / scale_divisor, interpolation=cv2.INTER_AREA)
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=90, subsampling=0)
        return encoded.getvalue()

    def load_pixels(self, image: ReviewImage) -> np.ndarray:
        """Return uint8 RGB (H, W, 3). Raise UserError if the image is unreadable or its size has changed."""
        with self._lock:
            pixels = self._cache.pop(image.key, None)
            if pixels is None:
                pixels = self._decode_and_validate(image)
            self._cache[image.key] = pixels
            for image_key in list(self._cache)[:-1]:
                if sum(cached.size for cached in self._cache.values()) > 3 * _MAX_CACHED_PIXELS:
                    del self._cache[image_key]
            return pixels

    def ensure_training_file(self, image: ReviewImage) -> Path:
        """Return the image's file. A video frame or a page is first saved as a still in the results directory."""
        if image.key.has_own_file:
            self.load_pixels(image)  # raises for an image that the page cannot have displayed
            return self.find_file(image)
        path = self._get_still_path(image)
        if not path.exists():
            still = Image.fromarray(self.load_pixels(image))
            path.parent.mkdir(parents=True, exist_ok=True)
            save_image(still, path, quality=95, subsampling=0)
        return path

    def find_file(self, image: ReviewImage) -> Path:
        """Return the file that contains the image now. Raise UserError if there is none."""
        with _name_image_in_errors(image):
            return self._resolver.find_file(image)

    def _get_still_path(self, image: ReviewImage) -> Path:
        source, frame, page = image.key
        name = Path(source).stem.lstrip(".").replace(":", "_")[:_MAX_NAME_LENGTH]
        digest = hashlib.sha256(os.fsencode(source + (image.content_id or ""))).hexdigest()[:8]
        return self._directory / STILLS_DIRECTORY / f"{name}-{digest}" / f"{name}_{page or frame or 0:06}.jpg"

    def _decode_and_validate(self, image: ReviewImage) -> np.ndarray:
        with _name_image_in_errors(image):
            pixels = self._read_pixels(image)
        if pixels.shape[:2] != (image.height, image.width):
            raise UserError(
                f"{image.title} is {pixels.shape[1]}x{pixels.shape[0]} pixels, expected {image.width}x{image.height}. "
                "Restore the original file."
            )
        return pixels

    def _read_pixels(self, image: ReviewImage) -> np.ndarray:
        source, frame, page = image.key
        if not image.key.has_own_file and self._get_still_path(image).exists():
            return decode_image(self._get_still_path(image))
        if frame is not None and get_frame_path(self._directory, source, frame).exists():
            return decode_image(get_frame_path(self._directory, source, frame))
        file = self._resolver.find_file(image)
        if frame is not None:
            return read_frame(str(file), frame, image.seconds or 0.0)
        read_header(file)  # raises for an annotated image
        return decode_image(file, page=page)


@contextmanager
def _name_image_in_errors(image: ReviewImage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{image.title}: {str(error).removesuffix('.')}.") from None
