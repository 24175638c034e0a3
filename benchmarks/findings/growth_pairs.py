"""Synthetic second images of a real, labelled stain: enlarged by a known factor, in another view and other light."""

import cv2
import numpy as np

from benchmarks.findings.scenarios import perturb_image
from sa_yolo.core.polygons import fill_polygons, project_polygons, trace_polygons

_MAX_INSET = 0.16  # of a view's corner, as a fraction of the image's size
_MAX_SHAKE = 0.004  # the same, between two images of a fixed camera
_MAX_ZOOM = 4.0
_CORNERS = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])


def enlarge_stain(pixels: np.ndarray, mask: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Paste a magnified copy of a stain over itself, so that both together have `factor` times its area in the image.

    Args:
        pixels: The RGB image.
        mask: The stain's bool mask.
        factor: At least 1.

    Returns:
        The new image and mask.
    """
    if factor == 1:
        return pixels, mask
    size = mask.shape[::-1]
    centre = np.argwhere(mask).mean(axis=0)[::-1].tolist()
    min_zoom, max_zoom = 1.0, _MAX_ZOOM
    for _ in range(14):
        zoom = (min_zoom + max_zoom) / 2
        warp = cv2.getRotationMatrix2D(centre, 0, zoom)
        coverage = cv2.warpAffine(mask.astype(np.float32), warp, size)
        enlarged_mask = mask | (coverage > 0.5)
        min_zoom, max_zoom = (zoom, max_zoom) if enlarged_mask.sum() < factor * mask.sum() else (min_zoom, zoom)
    alpha = cv2.GaussianBlur(coverage, (0, 0), 1)[..., None]
    blended = alpha * cv2.warpAffine(pixels, warp, size, flags=cv2.INTER_CUBIC) + (1 - alpha) * pixels
    return blended.round().astype(np.uint8), enlarged_mask


def sample_view(random: np.random.Generator, fixed_view: np.ndarray | None = None) -> np.ndarray:
    """Return the four corners of a view, as fractions of the image. A `fixed_view` is only shaken.

    Each corner lies inside the image, so that no pixel has to be invented. Two views differ in zoom, rotation and tilt.
    """
    if fixed_view is not None:
        return fixed_view + random.uniform(-_MAX_SHAKE, _MAX_SHAKE, 2)
    return np.abs(_CORNERS - random.uniform(_MAX_SHAKE, _MAX_INSET, (4, 2)))


def render_view(
    pixels: np.ndarray, mask: np.ndarray, view: np.ndarray, random: np.random.Generator, changes_light: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image and the mask in `view`. Other light has another gamma, colour, gradient and noise."""
    size = mask.shape[::-1]
    homography = cv2.getPerspectiveTransform(*((corners * size).astype(np.float32) for corners in (view, _CORNERS)))
    pixels = cv2.warpPerspective(pixels, homography, size)
    if changes_light:
        curves = (np.arange(256)[:, None] / 255) ** random.uniform(0.7, 1.4) * random.uniform(0.9, 1.1, 3) * 255
        pixels, _ = perturb_image(cv2.LUT(pixels, curves.clip(0, 255).astype(np.uint8)[None]), np.zeros(4), 0, random)
    return pixels, fill_polygons(project_polygons(trace_polygons(mask), homography), *size)
