"""An image that is aligned with its view, from which patches are sampled in the view's coordinates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.core.boxes import compute_pairwise_ioa
from sa_yolo.inspection.registration.alignment import Alignment
from sa_yolo.inspection.registration.features import downscale_image

PREVIEW_SIDE = 640  # of the copies that later images are compared with
BOX_SIDE = 40  # a box's width and height in a patch
PATCH_SIDE = 2 * BOX_SIDE
SEARCH_RADIUS = 9  # the margin around a patch, within which a comparison corrects the alignment
_MIN_BOX_SIDE = 10  # pixels
_MAX_SAMPLING_STEP = 1.5  # in pixels of a pyramid level; a larger step would alias
_MAX_MONOCHROME_CHROMA = 2.0
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 88)


class Lighting(NamedTuple):
    brightness: float  # the image's median
    is_monochrome: bool  # as under infrared light

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "Lighting":
        coarse = downscale_image(pixels, 80)
        chroma = float(np.median(np.ptp(coarse, axis=2)))
        return cls(float(np.median(coarse)), chroma <= _MAX_MONOCHROME_CHROMA)


class Patch(NamedTuple):
    """A box at `BOX_SIDE`, with its surroundings and a margin of `SEARCH_RADIUS`."""

    pixels: np.ndarray
    lighting: Lighting


class AlignedFrame:
    """RGB `pixels` at any scale, with the homography `to_view` from those pixels to the view's."""

    def __init__(self, pixels: np.ndarray, to_view: np.ndarray, lighting: Lighting) -> None:
        self.to_view = to_view
        self.lighting = lighting
        self._levels = [pixels]

    def sample_patch(self, box: Sequence[float]) -> Patch:
        steps = np.maximum(np.subtract(box[2:], box[:2]), _MIN_BOX_SIDE) / BOX_SIDE
        side = PATCH_SIDE + 2 * SEARCH_RADIUS
        patch_to_view = np.diag([*steps, 1])
        patch_to_view[:2, 2] = np.add(box[:2], box[2:]) / 2 - steps * (side - 1) / 2
        matrix = np.linalg.inv(self.to_view) @ patch_to_view
        step = Alignment(matrix).project_point(np.full(2, side / 2)).scale
        level_index = max(math.ceil(math.log2(max(step, 1e-6) / _MAX_SAMPLING_STEP)), 0)
        while len(self._levels) <= level_index:
            self._levels.append(cv2.pyrDown(self._levels[-1]))
        factor = 0.5**level_index
        to_level = np.array([[factor, 0, -factor / 2], [0, factor, -factor / 2], [0, 0, 1]])
        pixels = cv2.warpPerspective(
            self._levels[level_index],
            to_level @ matrix,
            (side, side),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return Patch(pixels, self.lighting)

    def compute_visible_fraction(self, box: Sequence[float]) -> float:
        (in_image,) = project_boxes([box], np.linalg.inv(self.to_view))
        height, width = self._levels[0].shape[:2]
        return float(compute_pairwise_ioa(in_image[None], np.array([[0, 0, width, height]]))[0, 0])


def project_boxes(boxes: Sequence[Sequence[float]], homography: np.ndarray) -> np.ndarray:
    """Return (n, 4) boxes. Their centres and sizes are mapped, so that a small rotation does not enlarge them."""
    projected = []
    for box in boxes:
        projection = Alignment(homography).project_point(np.add(box[:2], box[2:]) / 2)
        half_size = np.subtract(box[2:], box[:2]) * projection.scale / 2
        projected.append([*(projection.position - half_size), *(projection.position + half_size)])
    return np.reshape(projected, (-1, 4))


def encode_jpeg(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), _JPEG_OPTIONS)[1].tobytes()


def decode_jpeg(content: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert pixels is not None
    return pixels
