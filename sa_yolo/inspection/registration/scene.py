"""The data that registers an image with another, and its serialized form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
import safetensors
import safetensors.numpy

from sa_yolo.inspection.registration.features import Features, downscale_image, extract_features, get_feature_side
from sa_yolo.inspection.registration.patches import compute_patch_scale, extract_patches
from sa_yolo.storage.review_records import Box

THUMBNAIL_SIDE = 128
_FORMAT_VERSION = 1  # increment it whenever the features, the thumbnail or the patches change


@dataclass(eq=False, slots=True)
class Scene:
    """An image's thumbnail, features and patches. Coordinates are in pixels of the `width` by `height` original."""

    width: int
    height: int
    thumbnail: np.ndarray  # grayscale
    patches: dict[Box, bytes]
    features: Features | None = None  # None until they are needed

    @property
    def long_side(self) -> int:
        return max(self.width, self.height)

    @property
    def to_thumbnail(self) -> np.ndarray:
        """The (3, 3) transform from image coordinates to the thumbnail's pixel indices."""
        height, width = self.thumbnail.shape
        return np.array([[width / self.width, 0, -0.5], [0, height / self.height, -0.5], [0, 0, 1]])

    def add_features(self, pixels: np.ndarray) -> None:
        """Set `features` from the RGB image at any scale."""
        self.features = extract_features(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), self.width, self.height)

    def serialize(self) -> bytes:
        arrays = {
            "header": np.array([_FORMAT_VERSION, self.width, self.height], np.int64),
            "thumbnail": self.thumbnail,
            "boxes": np.array(list(self.patches), np.float64).reshape(-1, 4),
            "patch_ends": np.cumsum([len(jpeg) for jpeg in self.patches.values()], dtype=np.int64),
            "patches": np.frombuffer(b"".join(self.patches.values()), np.uint8),
        }
        return safetensors.numpy.save(arrays | (self.features._asdict() if self.features else {}))


def compute_required_side(width: int, height: int, boxes: Iterable[Box]) -> int:
    """Return the long side at which an image has all the detail that its scene retains."""
    long_side = max(width, height)
    patch_side = math.ceil(max(map(compute_patch_scale, boxes), default=0) * long_side)
    return min(max(get_feature_side(width, height), patch_side), long_side)


def extract_scene(pixels: np.ndarray, width: int, height: int, boxes: Iterable[Box]) -> Scene:
    """Return the scene, without features, of an RGB image at any scale."""
    thumbnail = downscale_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), THUMBNAIL_SIDE)
    return Scene(width, height, thumbnail, extract_patches(pixels, width, height, boxes))


def deserialize_scene(content: bytes, width: int, height: int) -> Scene | None:
    """Return the scene, or None if `content` is corrupt, has another version, or is of an image of another size."""
    try:
        arrays = safetensors.numpy.load(content)
        if arrays["header"].tolist() != [_FORMAT_VERSION, width, height]:
            return None
        jpegs = np.split(arrays["patches"], arrays["patch_ends"])
        patches = {tuple(box): jpeg.tobytes() for box, jpeg in zip(arrays["boxes"].tolist(), jpegs, strict=False)}
        features = Features(*(arrays[name] for name in Features._fields)) if "descriptors" in arrays else None
        return Scene(width, height, arrays["thumbnail"], patches, features)
    except (safetensors.SafetensorError, KeyError):
        return None
