"""Band-pass statistics on a grid of cells. They are independent of lighting and of contrast polarity."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.inspection.registration.scene import THUMBNAIL_SIDE, Scene

TEXTURE_SIDE = 320
_CELL_SIDE = 16
_BAND_SIGMAS = (0.7, 1.5, 4, 10)  # the limits of the fine, middle and coarse bands
_CAPTION_FRACTION = 0.12  # of the height. Cameras print a clock or a name at the top or the bottom
_MIN_CONTRAST = 1.2  # of a textured cell's middle band, in gray levels at a brightness of 100
_NOISE_FACTOR = 0.6  # the same, relative to the noise below the fine band
_MIN_CELL_CORRELATION = 0.55
_MIN_RELATIVE_CONTRAST = 0.1  # below it, a cell is hidden even if it correlates
_MAX_BLACK_LEVEL = 22
_MIN_TEXTURED_FRACTION = 0.06
_MIN_TEXTURE_SPREAD = 0.35  # the fraction of the grid that the textured cells' convex hull covers


class TextureComparison(NamedTuple):
    """An image against an aligned reference.

    Args:
        agreement: The fraction of the reference's textured cells that correlate.
        retained_fraction: The fraction of those cells that are textured in the image too.
        layout_correlation: Of the coarse bands, which blur preserves.
        sharpness: The image's fine detail relative to the reference's.
    """

    agreement: float
    retained_fraction: float
    layout_correlation: float
    sharpness: float


class Texture:
    """A grayscale image at `TEXTURE_SIDE`, whose original has `size` (width, height)."""

    def __init__(self, gray: np.ndarray, size: Sequence[int]) -> None:
        self.gray = gray
        self.size = (size[0], size[1])
        self.from_original = np.diag([gray.shape[1] / size[0], gray.shape[0] / size[1], 1])

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, size: Sequence[int]) -> "Texture":
        """Build it from RGB `pixels` at any scale."""
        return cls(downscale_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), TEXTURE_SIDE), size)

    @cached_property
    def scene(self) -> Scene:
        return Scene(*self.size, downscale_image(self.gray, THUMBNAIL_SIDE), {})

    @cached_property
    def brightness(self) -> float:
        return float(self.gray.mean())

    @property
    def is_black(self) -> bool:
        return float((_remove_captions(self.gray) > _MAX_BLACK_LEVEL).mean()) < 0.01

    @cached_property
    def bands(self) -> list[np.ndarray]:
        """The noise, fine, middle and coarse bands."""
        levels: list[np.ndarray] = [self.gray.astype(np.float32)]
        for previous_sigma, sigma in zip((0, *_BAND_SIGMAS), _BAND_SIGMAS[:-1], strict=False):
            levels.append(cv2.GaussianBlur(levels[-1], (0, 0), (sigma**2 - previous_sigma**2) ** 0.5))
        levels.append(cv2.blur(levels[-1], (3 * _BAND_SIGMAS[-1] + 1,) * 2))  # a wide Gaussian is slow
        return [finer - coarser for finer, coarser in pairwise(levels)]

    @cached_property
    def contrasts(self) -> list[np.ndarray]:
        """Each band's root mean square in each cell."""
        return [np.sqrt(_average_cells(band * band)) + 1e-3 for band in self.bands]

    @cached_property
    def is_textured(self) -> np.ndarray:
        """A mask of the cells, without those of the captions."""
        noise_contrasts, _, contrasts, _ = self.contrasts
        noise_floor = _NOISE_FACTOR * np.quantile(noise_contrasts, 0.1)
        mask = np.zeros(contrasts.shape, bool)
        min_contrast = max(_MIN_CONTRAST * np.clip(self.brightness / 100, 0.4, 1), noise_floor)
        _remove_captions(mask)[:] = _remove_captions(contrasts) > min_contrast
        return mask

    @cached_property
    def edges(self) -> np.ndarray:
        """The locally normalized edge strength."""
        strength = np.abs(self.bands[1])
        return strength / (cv2.blur(strength, (_CELL_SIDE, _CELL_SIDE)) + 0.3)

    def select_background_cells(self, boxes: np.ndarray) -> np.ndarray:
        """Return `is_textured` without the cells at `boxes` (n, 4), which are in the original's pixels."""
        mask = self.is_textured.copy()
        cells_per_pixel = np.divide(mask.shape[::-1], self.size)
        for box in boxes:
            left, top = np.maximum(box[:2] * cells_per_pixel - 0.5, 0).astype(int)
            right, bottom = np.maximum(box[2:] * cells_per_pixel + 1.5, 0).astype(int)
            mask[top:bottom, left:right] = False
        return mask

    def warp_to(self, reference: "Texture", homography: np.ndarray) -> "Texture":
        """Resample onto `reference`. `homography` maps the pixels of this original to those of that one."""
        matrix = reference.from_original @ homography @ np.linalg.inv(self.from_original)
        size = reference.gray.shape[::-1]
        gray = cv2.warpPerspective(self.gray, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return Texture(gray, reference.size)


def is_plain(is_textured: np.ndarray) -> bool:
    """Return whether the cells are too few or too close together to be a background, as one object on a floor is."""
    cell_count = _remove_captions(is_textured).size
    cells = np.argwhere(is_textured).astype(np.int32)
    return (
        len(cells) <= _MIN_TEXTURED_FRACTION * cell_count
        or cv2.contourArea(cv2.convexHull(cells)) < _MIN_TEXTURE_SPREAD * cell_count
    )


def compare_textures(texture: Texture, reference: Texture, cells: np.ndarray) -> TextureComparison:
    """Compare the `cells` of two aligned images. Infrared light inverts some contrasts, so the sign is ignored."""
    if not cells.any():
        return TextureComparison(0, 0, 0, 1)
    middle, coarse = (
        _average_cells(texture.bands[index] * reference.bands[index])
        / (texture.contrasts[index] * reference.contrasts[index])
        for index in (2, 3)
    )
    fine_ratios, coarse_ratios = (texture.contrasts[index] / reference.contrasts[index] for index in (1, 3))
    middle *= texture.contrasts[2] > _MIN_RELATIVE_CONTRAST * reference.contrasts[2]
    is_visible = cells & (coarse > _MIN_CELL_CORRELATION)
    return TextureComparison(
        float((np.abs(middle[cells]) > _MIN_CELL_CORRELATION).mean()),
        float(texture.is_textured[cells].mean()),
        float(coarse[cells].mean()),
        float(np.median((fine_ratios / coarse_ratios)[is_visible])) if is_visible.any() else 1,
    )


def compute_checksum(pixels: np.ndarray) -> int:
    """Return a checksum that ignores captions, because a frozen sensor's clock keeps running."""
    return zlib.crc32(np.ascontiguousarray(_remove_captions(pixels)))


def _remove_captions(rows: np.ndarray) -> np.ndarray:
    margin = round(_CAPTION_FRACTION * len(rows))
    return rows[margin : len(rows) - margin]


def _average_cells(values: np.ndarray) -> np.ndarray:
    grid_size = [max(side // _CELL_SIDE, 1) for side in values.shape[::-1]]
    return cv2.resize(values, grid_size, interpolation=cv2.INTER_AREA)
