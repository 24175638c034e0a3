"""Measure growth from the pixels that changed around two masks.

A model's mask of an unchanged leak varies with the view and the light. Such a difference lies on pixels that look the
same in both images, so it can be told from growth, provided that the leak contrasts with its surroundings.
"""

import math

import cv2
import numpy as np

from sa_yolo.core.polygons import convert_to_rings, fill_polygons, project_polygons
from sa_yolo.inspection.area.growth import AreaRatio, compare_regions
from sa_yolo.inspection.area.region import Z_SCORE, Region, compute_boundary_error, orient_homography, project_geometry

_MAX_WINDOW_SIDE = 192  # pixels
_WINDOW_MARGIN = 0.5  # around both masks, as a fraction of the square root of their area
_REACH = 0.2  # the same, within which the leak may extend beyond both masks
_MIN_PIXEL_COUNT = 50  # in both masks, and in their surroundings
_MIN_CONTRAST = 10.0  # the RGB distance between the leak and its surroundings
_NOISE_FACTOR = 3.0  # a change exceeds this multiple of the median residual
_MIN_CHANGE = 0.3  # and this fraction of the contrast
_MAX_NOISE = 0.7  # the highest usable threshold, as a fraction of the contrast
_BASE_ERROR = 0.055  # chosen with benchmarks/findings/growth.py
_EXTENT_ERROR = 0.25  # relative to the logarithm of the ratio
_FIT_COUNT = 3
_FIT_SAMPLE_COUNT = 3000


def compare_pixels(
    regions: tuple[Region, Region],
    images: tuple[np.ndarray, np.ndarray],
    homography: np.ndarray,
    registration_error: float = 0.0,
) -> AreaRatio | None:
    """Return the growth, or None if the images cannot give it. Then use `compare_regions`.

    Args:
        regions: The earlier and the later mask.
        images: Their RGB images, at any scale.
        homography: From the earlier image's pixels to the later one's.
        registration_error: The relative error of its area scale.
    """
    earlier, later = regions
    homography = orient_homography(homography)
    projected = project_geometry(earlier.geometry, homography)
    mask_ratio = compare_regions(earlier, later, homography)
    if projected is None or mask_ratio is None:
        return None
    side = math.sqrt(max(projected.area, later.geometry.area))
    corners = np.reshape([*projected.bounds, *later.geometry.bounds], (4, 2))
    start = np.maximum(corners.min(axis=0) - _WINDOW_MARGIN * side, 0)
    extent = np.minimum(corners.max(axis=0) + _WINDOW_MARGIN * side, later.image_size) - start
    earlier_scale, later_scale = (
        pixels.shape[1] / item.image_size[0] for pixels, item in zip(images, regions, strict=True)
    )
    earlier_scale *= math.sqrt(earlier.geometry.area / projected.area)
    scale = min(earlier_scale, later_scale, _MAX_WINDOW_SIDE / extent.max())
    to_window = np.array([[scale, 0, -scale * start[0]], [0, scale, -scale * start[1]], [0, 0, 1]])
    width, height = np.ceil(extent * scale).astype(int).tolist()
    (before, is_in_earlier), (after, is_in_later) = (
        _warp_image(pixels, region, matrix, (width, height))
        for pixels, region, matrix in zip(images, regions, (to_window @ homography, to_window), strict=True)
    )
    is_visible = is_in_earlier & is_in_later
    masks = [
        fill_polygons(project_polygons(convert_to_rings(geometry), to_window), width, height) & is_visible
        for geometry in (projected, later.geometry)
    ]
    result = _measure_change(before, after, masks, is_visible, _REACH * side * scale)
    if result is None:
        return None
    value, changed_fraction = result
    if abs(math.log(mask_ratio.value / value)) <= _EXTENT_ERROR * abs(math.log(value)):
        value = mask_ratio.value  # the pixels confirm it, and smoothing has blurred their boundary
    boundary_errors = (compute_boundary_error(geometry) / scale for geometry in (projected, later.geometry))
    error = math.hypot(
        _BASE_ERROR, _EXTENT_ERROR * math.log(value), changed_fraction, registration_error, *boundary_errors
    )
    ratio = AreaRatio(value, math.exp(Z_SCORE * error), True, later.is_cut)
    if ratio.change == "no clear change" != mask_ratio.change:
        # The masks may show a fringe that is too faint to count as changed, so the interval must include their ratio.
        return ratio._replace(margin=max(ratio.margin, mask_ratio.value / value, value / mask_ratio.value))
    return ratio


def _warp_image(
    pixels: np.ndarray, region: Region, to_window: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the window's smoothed pixels, and the mask of those that are inside the image."""
    projected = project_geometry(region.geometry, to_window)
    assert projected is not None
    while pixels.shape[1] / region.image_size[0] > 2 * math.sqrt(projected.area / region.geometry.area):
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, max(pixels.shape[0] // 2, 1)), interpolation=cv2.INTER_AREA)
    # OpenCV's integer coordinates are the centres of pixels.
    to_continuous = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    to_original = np.diag([*np.divide(region.image_size, pixels.shape[1::-1]), 1])
    matrix = np.linalg.inv(to_continuous) @ to_window @ to_original @ to_continuous
    window = cv2.warpPerspective(pixels, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    is_inside = cv2.warpPerspective(np.ones(pixels.shape[:2], np.uint8), matrix, size, flags=cv2.INTER_NEAREST)
    return cv2.GaussianBlur(window.astype(np.float32), (0, 0), 1), is_inside.astype(bool)


def _measure_change(
    before: np.ndarray, after: np.ndarray, masks: list[np.ndarray], is_visible: np.ndarray, reach: float
) -> tuple[float, float] | None:
    """Return the area ratio, and the fraction of the surroundings that changed too."""
    earlier_mask, later_mask = masks
    is_core = earlier_mask & later_mask
    distances = cv2.distanceTransform((~(earlier_mask | later_mask)).astype(np.uint8), cv2.DIST_L2, 3)
    is_near, is_far = is_visible & (distances <= reach), is_visible & (distances > reach)
    if min(is_core.sum(), is_far.sum()) < _MIN_PIXEL_COUNT:
        return None
    before = _fit_lighting(before, after, is_core | is_far)
    residuals = np.linalg.norm(after - before, axis=2)
    # From the leak's colour in each image, so that a leak that darkens does not grow.
    distance_before, distance_after = (
        np.linalg.norm(pixels - np.median(pixels[is_core], axis=0), axis=2) for pixels in (before, after)
    )
    contrast = float(np.median(distance_after[is_far]) - np.median(distance_after[is_core]))
    threshold = max(_MIN_CHANGE * contrast, _NOISE_FACTOR * float(np.median(residuals[is_far])))
    if contrast < _MIN_CONTRAST or threshold > _MAX_NOISE * contrast:
        return None
    is_changed = residuals > threshold
    # Where the masks agree, a pixel counts if it turned to the leak's colour or from it.
    is_gained = distance_before > 2 * distance_after + threshold / 2
    colour_directions = is_gained.astype(int) - (distance_after > 2 * distance_before + threshold / 2)
    directions = np.where(earlier_mask == later_mask, colour_directions, later_mask.astype(int) - earlier_mask)
    gained_area = int(directions[is_changed & is_near].sum())
    mean_area = (earlier_mask.sum() + later_mask.sum()) / 2
    if abs(gained_area) >= mean_area:  # a threefold change, which the masks measure better
        return None
    return float((mean_area + gained_area / 2) / (mean_area - gained_area / 2)), float(is_changed[is_far].mean())


def _fit_lighting(pixels: np.ndarray, reference: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Map each channel of `pixels` to `reference` by a tone curve and a gradient, fitted robustly in `mask`."""
    y, x = (np.indices(mask.shape) / max(mask.shape)).reshape(2, -1)
    indices = np.flatnonzero(mask)[:: mask.sum() // _FIT_SAMPLE_COUNT + 1]
    channels = []
    for values, targets in zip(pixels.reshape(-1, 3).T / 255, reference.reshape(-1, 3).T, strict=True):
        terms = np.column_stack([np.ones_like(values), values, values**2, values * x, values * y])
        weights = np.ones(len(indices))
        for _ in range(_FIT_COUNT):
            coefficients = np.linalg.lstsq(terms[indices] * weights[:, None], targets[indices] * weights)[0]
            errors = np.abs(terms[indices] @ coefficients - targets[indices])
            weights = 1 / (1 + (errors / (_NOISE_FACTOR * np.median(errors) + 1)) ** 2)
        channels.append(terms @ coefficients)
    return np.stack(channels, axis=1).reshape(pixels.shape)
