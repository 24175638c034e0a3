"""Render a map over the model's input as a heatmap over the original image."""

import cv2
import numpy as np

from sa_yolo.core.letterbox import Letterbox

_OPACITY = 0.6


def resize_to_image(values: np.ndarray, letterbox: Letterbox, smooth: bool = True) -> np.ndarray:
    """Resize `values`, which span the model's input, and crop them to the scaled image without its padding."""
    left, top = letterbox.offset
    width, height = letterbox.scaled_size
    resized = cv2.resize(values, letterbox.input_size, interpolation=cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST)
    return resized[top : top + height, left : left + width]


def apply_colormap(values: np.ndarray, size: tuple[int, int], colormap: int = cv2.COLORMAP_VIRIDIS) -> np.ndarray:
    """Map `values` in [0, 1] to RGB."""
    levels = (cv2.resize(values, size).clip(0, 1) * 255).round().astype(np.uint8)
    return np.ascontiguousarray(cv2.applyColorMap(levels, colormap)[..., ::-1])


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend the colour-mapped `heatmap` over `pixels`."""
    colours = apply_colormap(heatmap, (pixels.shape[1], pixels.shape[0]), cv2.COLORMAP_TURBO)
    return cv2.addWeighted(pixels, 1 - _OPACITY, colours, _OPACITY, 0)
