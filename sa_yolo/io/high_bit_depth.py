"""Percentile normalization of high bit depth images, from thermal cameras and GIS software, to 8 bits."""

import numpy as np

from sa_yolo.core.metadata import NORMALIZATION_PERCENTILES

GDAL_NO_DATA_TAG = 42113

_SAMPLE_PIXEL_COUNT = 1_000_000
# No-data values that GIS software uses, often without declaring them in the file.
_COMMON_NO_DATA_VALUES = (0, 65535, -9999, -10000, -32767, -32768, -99999, -(2**31))
_MAX_VALID_VALUE = 1e30  # a larger magnitude is the float dtype's limit, used as a no-data value


def normalize_percentiles(pixels: np.ndarray, is_empty: np.ndarray | None = None) -> np.ndarray:
    """Map an image's percentile range to 0-255, so that one that uses few of its 65,536 levels keeps its contrast.

    Args:
        pixels: (H, W) or (H, W, C), of any numeric dtype.
        is_empty: An (H, W) no-data mask. These pixels, like NaN, are excluded from the range and become 0.

    Returns:
        A uint8 array with the shape of `pixels`.

    Example:
        >>> normalize_percentiles(np.float32([[20, 30, np.nan]])).tolist()
        [[0, 255, 0]]
    """
    with np.errstate(over="ignore"):  # float64's limit, used as a no-data value
        levels = pixels.astype(np.float32)
    if is_empty is not None:
        levels[is_empty] = np.nan
    if pixels.dtype.kind == "f":
        levels[(levels > _MAX_VALID_VALUE) | (levels < -_MAX_VALID_VALUE)] = np.nan

    low, high = _compute_range(levels)
    levels -= low
    levels.clip(0, high - low, out=levels)
    levels *= 255 / max(high - low, 1e-12)
    np.nan_to_num(levels, copy=False)
    return levels.round(out=levels).astype(np.uint8)


def normalize_bands(bands: np.ndarray, alpha: np.ndarray | None, no_data: float | None) -> np.ndarray:
    """Apply `normalize_percentiles` to (H, W, C), masking pixels that are transparent or `no_data` in every band."""
    is_empty = np.zeros(bands.shape[:2], bool)
    if alpha is not None and _is_mask(alpha):
        is_empty |= alpha == 0
    if no_data is not None:
        with np.errstate(over="ignore"):  # float64's limit, declared for float32 pixels
            is_empty |= (bands == no_data).all(axis=2)
    return np.ascontiguousarray(normalize_percentiles(bands, is_empty))


def _is_mask(alpha: np.ndarray) -> bool:
    """Return whether most visible pixels are fully opaque. An infrared or empty band can be declared as alpha."""
    return bool(2 * np.count_nonzero(alpha == np.nanmax(alpha)) > np.count_nonzero(alpha) > 0)


def parse_no_data_value(raw_value: object) -> float | None:
    """Parse a file's no-data value, which is often a string. Return None if it is not a number."""
    try:
        return float(str(raw_value).strip("\0 ").replace(",", "."))
    except ValueError:
        return None


def _compute_range(levels: np.ndarray) -> tuple[float, float]:
    """Return the values that map to 0 and 255."""
    row_step = max(1, round((levels.size / _SAMPLE_PIXEL_COUNT) ** 0.5))
    sample = _select_valid_values(levels[::row_step])
    if len(sample):
        low, high = np.percentile(sample, NORMALIZATION_PERCENTILES)
        if high > low:
            return low, high
    # The image is constant except for a few pixels, which must stay visible.
    values = _select_valid_values(levels)
    if not len(values):
        return 0.0, 0.0
    return float(values.min()), float(values.max())


def _select_valid_values(levels: np.ndarray) -> np.ndarray:
    """Drop NaN, and any common no-data value whose distance from the other values exceeds their range."""
    values = levels[~np.isnan(levels)]
    if not len(values):
        return values
    for extreme in (values.min(), values.max()):
        if extreme not in _COMMON_NO_DATA_VALUES:
            continue
        other_values = values[values != extreme]
        if len(other_values) and 0 < np.ptp(other_values) < np.abs(other_values - extreme).min():
            values = other_values
    return values
