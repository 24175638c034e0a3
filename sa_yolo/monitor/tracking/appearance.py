"""Compare two patches of one box, to tell a change of the box from a change of light or an occlusion."""

from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.changes import compute_residual
from sa_yolo.monitor.tracking.frames import BOX_SIDE, PATCH_SIDE, SEARCH_RADIUS, Patch

_MIN_CHANGED_LEVELS = 6
_MAX_CHANGED_LEVELS = 22
_CHANGED_CONTRAST_FRACTION = 0.25  # of the box's contrast with its surroundings, within the limits above
_MAX_CONTRAST_GAIN = 1.3  # beyond the gain in brightness. More would let a blank occluder match any texture
_MAX_LOCAL_GAIN = 1.35  # of the surroundings' brightness, beyond that of the image
_MAX_REFINED_ERROR = 0.7  # relative to the error without a shift. A smaller improvement is chance
_MAX_IDENTICAL_CHANGE = 0.06
_MAX_SIMILAR_CHANGE = 0.4
_MIN_SIMILAR_CORRELATION = 0.8
_MAX_SURROUNDING_CHANGE = 0.1
_MAX_FOREIGN_FRACTION = 0.08

_OFFSETS = np.abs(np.arange(PATCH_SIDE) - (PATCH_SIDE - 1) / 2) / (BOX_SIDE / 2)
_DISTANCES = np.maximum(_OFFSETS, _OFFSETS[:, None])  # from the centre; 1 at the box's edge
_IS_INSIDE = _DISTANCES < 1
_IS_NEAR = _DISTANCES < 1.5
_IS_AROUND = _DISTANCES > 1.2


class PatchDifference(NamedTuple):
    """What differs between an earlier and a later patch, after compensating for lighting.

    Args:
        inside: The fraction of the box that differs.
        near: The area that differs in and next to the box, as a fraction of the box's.
        around: The fraction of the surroundings that differs.
        foreign: The fraction of the later box whose colours do not occur in its surroundings.
        gain: The surroundings' later brightness over the earlier.
        correlation: Of the gray levels in and next to the box. Unlike the fractions, it tolerates overexposure.
    """

    inside: float
    near: float
    around: float
    foreign: float
    gain: float
    correlation: float

    @property
    def is_identical(self) -> bool:
        return self.inside <= _MAX_IDENTICAL_CHANGE

    @property
    def has_same_outline(self) -> bool:
        return self.near <= _MAX_IDENTICAL_CHANGE

    @property
    def is_similar(self) -> bool:
        return self.inside <= _MAX_SIMILAR_CHANGE

    @property
    def has_similar_shape(self) -> bool:
        return self.is_similar or self.correlation >= _MIN_SIMILAR_CORRELATION

    @property
    def resembles_surroundings(self) -> bool:
        return self.foreign <= _MAX_FOREIGN_FRACTION

    def has_gain(self, expected_gain: float) -> bool:
        return 1 / _MAX_LOCAL_GAIN < self.gain / expected_gain < _MAX_LOCAL_GAIN

    def has_same_surroundings(self, expected_gain: float) -> bool:
        """Return whether nothing occludes the box. Compensation hides a blank occluder, except for its gain."""
        return self.has_gain(expected_gain) and self.around <= _MAX_SURROUNDING_CHANGE


def compare_patches(earlier: Patch, later: Patch) -> PatchDifference:
    first, second = (cv2.GaussianBlur(patch.pixels.astype(np.float32), (5, 5), 1) for patch in (earlier, later))
    first = _crop_patch(first, SEARCH_RADIUS, SEARCH_RADIUS)
    first_median, first_spread = _measure_surroundings(first)
    second_median, second_spread = _measure_surroundings(_crop_patch(second, SEARCH_RADIUS, SEARCH_RADIUS))
    gains = (second_median + 2) / (first_median + 2)
    contrast_gain = np.clip(
        (second_spread + 4 * gains) / (first_spread + 4) / gains, 1 / _MAX_CONTRAST_GAIN, _MAX_CONTRAST_GAIN
    )
    first = ((first - first_median) * gains * contrast_gain + second_median).clip(0, 255).astype(np.float32)
    first_gray, second_gray = (cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in (first, second))
    errors = cv2.matchTemplate(second_gray, first_gray, cv2.TM_SQDIFF)
    x, y = cv2.minMaxLoc(errors)[2]
    if errors[y, x] > _MAX_REFINED_ERROR * errors[SEARCH_RADIUS, SEARCH_RADIUS]:
        x = y = SEARCH_RADIUS
    second = _crop_patch(second, x, y)

    contrast = np.quantile(np.abs(first[_IS_INSIDE] - second_median).max(axis=1), 0.8)
    threshold = np.clip(_CHANGED_CONTRAST_FRACTION * contrast, _MIN_CHANGED_LEVELS, _MAX_CHANGED_LEVELS)
    is_changed = np.maximum(compute_residual(first, second), compute_residual(second, first)) > threshold
    low, high = np.quantile(second[_IS_AROUND][::3], (0.02, 0.98), axis=0)
    is_foreign = ((second[_IS_INSIDE] < low - threshold) | (second[_IS_INSIDE] > high + threshold)).any(axis=1)
    return PatchDifference(
        float(is_changed[_IS_INSIDE].mean()),
        float(is_changed[_IS_NEAR].sum() / _IS_INSIDE.sum()),
        float(is_changed[_IS_AROUND].mean()),
        float(is_foreign.mean()),
        float(gains.mean()),
        _correlate(first_gray[_IS_NEAR], _crop_patch(second_gray, x, y)[_IS_NEAR]),
    )


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-3))


def _crop_patch(pixels: np.ndarray, x: int, y: int) -> np.ndarray:
    return pixels[y : y + PATCH_SIDE, x : x + PATCH_SIDE]


def _measure_surroundings(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's median and interquartile range."""
    values = np.sort(pixels[_IS_AROUND][::3], axis=0)
    low, median, high = (values[len(values) * quarter // 4] for quarter in (1, 2, 3))
    return median, high - low
