"""A disk cache of images resized to the training size, so that each image is decoded once."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.progress import track_progress
from sa_yolo.io.files import get_cache_directory, open_atomic
from sa_yolo.io.images import UnreadableImageError, decode_image
from sa_yolo.system.process import count_usable_cores

MAX_CACHE_BYTES = 20 * 2**30
_MAX_PRELOAD_BYTES = 2**29
_RESIZE_VERSION = 3  # increment when the pixels change, so that older entries miss and are eventually evicted
_MAX_THREADS = 16
_MAX_CONCURRENT_PIXELS = 400_000_000  # the limit on pixels that all threads decode at once


class ImageCache:
    """A cache keyed by each image's path, file size and timestamps, so that a modified image is a cache miss.

    Args:
        size: The length, in pixels, to which each image's long side is resized.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.directory = get_cache_directory("frames-v1")
        self._preloaded: dict[Path, np.ndarray] = {}

    def preload_images(self, images: Sequence[LabelledImage]) -> None:
        """Keep the existing entries of `images` in memory, up to a size limit. Forked workers share that memory."""
        byte_count = sum(pixels.nbytes for pixels in self._preloaded.values())
        for image in images:
            if byte_count >= _MAX_PRELOAD_BYTES:
                return
            if image.path not in self._preloaded and (pixels := self._read_entry(image)) is not None:
                pixels.flags.writeable = False
                self._preloaded[image.path] = pixels
                byte_count += pixels.nbytes

    def load_image(self, image: LabelledImage) -> np.ndarray:
        """Return uint8 RGB pixels of shape (height, width, 3), with long side `size`. Read-only if preloaded."""
        pixels = self._preloaded[image.path] if image.path in self._preloaded else self._read_entry(image)
        if pixels is not None:
            return pixels
        letterbox = Letterbox(image.width, image.height, self.size)
        entry_path = self.get_entry_path(image)
        pixels = letterbox.resize(decode_image(image.path, self.size))
        with suppress(OSError), open_atomic(entry_path, durable=False) as file:  # a failed write only costs time
            file.write(pixels.tobytes())
        return pixels

    def _read_entry(self, image: LabelledImage) -> np.ndarray | None:
        width, height = Letterbox(image.width, image.height, self.size).scaled_size
        with suppress(OSError, ValueError):  # missing, or truncated by a power failure
            return np.fromfile(self.get_entry_path(image), np.uint8).reshape(height, width, 3)
        return None

    def evict_entries(self, images_to_keep: Sequence[LabelledImage]) -> None:
        """Delete the oldest entries, except those of `images_to_keep`, while the cache exceeds `MAX_CACHE_BYTES`."""
        with suppress(FileNotFoundError):  # another process is evicting concurrently
            entries = [
                (entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(self.directory)
            ]
            excess_bytes = sum(size for _, size, _ in entries) - MAX_CACHE_BYTES
            if excess_bytes <= 0:
                return
            kept_names = {self.get_entry_path(image).name for image in images_to_keep}
            for _, size, path in sorted(entries):
                name_without_suffix = os.path.basename(path).partition("-")[0]
                if excess_bytes > 0 and name_without_suffix not in kept_names:
                    os.unlink(path)
                    excess_bytes -= size

    def get_entry_path(self, image: LabelledImage, suffix: str = "") -> Path:
        """Return the path of the image's entry. Its other cached files use a `suffix` that starts with a hyphen."""
        file_stat = image.path.stat()
        key = (
            os.fsencode(image.path),
            file_stat.st_size,
            file_stat.st_mtime_ns,
            file_stat.st_ctime_ns,
            self.size,
            _RESIZE_VERSION,
        )
        return self.directory / (hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest() + suffix)


def map_images[Result](
    function: Callable[[LabelledImage], Result], images: Sequence[LabelledImage], description: str
) -> list[Result | UnreadableImageError]:
    """Call `function`, which decodes an image, for each of `images` in a thread pool.

    Args:
        function: Called from several threads.
        images: The images to process.
        description: The label of the progress report.

    Returns:
        The results in input order, with the exception in place of each image that cannot be decoded.
    """

    def try_call(image: LabelledImage) -> Result | UnreadableImageError:
        try:
            return function(image)
        except UnreadableImageError as error:
            return error

    max_pixel_count = max((image.width * image.height for image in images), default=1)
    thread_count = min(count_usable_cores(), _MAX_THREADS, _MAX_CONCURRENT_PIXELS // max_pixel_count)
    pool = ThreadPoolExecutor(max(1, thread_count))
    try:
        return list(track_progress(pool.map(try_call, images), description, len(images)))
    finally:
        pool.shutdown(cancel_futures=True)
