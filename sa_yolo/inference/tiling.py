"""The layout of overlapping tiles, for sliced inference on large images."""

import math

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import Letterbox

TILE_OVERLAP = 0.2  # the minimum fraction of a tile's side that it shares with its neighbor
MAX_TILES = 5000


def compute_tile_windows(width: int, height: int, tile_size: int) -> np.ndarray:
    """Return (tiles, 4) xyxy windows in row-major order. They are evenly spaced inside the image, and of equal size."""

    def compute_spans(length: int) -> list[tuple[int, int]]:
        side = min(length, tile_size)
        count = 1 + math.ceil((length - side) / (side * (1 - TILE_OVERLAP)))
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

    rows = compute_spans(height)
    columns = compute_spans(width)
    if len(rows) * len(columns) > MAX_TILES:
        raise UserError(f"a {width}x{height} image is over the limit of {MAX_TILES} tiles; give a larger tile size")
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])


def select_tiles_near(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the tiles that cover `boxes`. Each point belongs to the tile with the nearest center."""
    is_needed = np.ones((len(windows), len(boxes)), bool)
    for axis in (0, 1):
        centers = (windows[:, axis] + windows[:, axis + 2]) / 2
        unique_centers, center_indices = np.unique(centers, return_inverse=True)
        borders = np.concatenate([[-np.inf], (unique_centers[1:] + unique_centers[:-1]) / 2, [np.inf]])
        is_needed &= (boxes[:, axis] <= borders[center_indices + 1, None]) & (
            boxes[:, axis + 2] >= borders[center_indices, None]
        )
    return np.flatnonzero(is_needed.any(1))


def compute_decode_size(letterbox: Letterbox, tile_size: int) -> int:
    """Return the smallest decoding long side at which no tile loses detail. Raise a UserError for too many tiles."""
    compute_tile_windows(letterbox.width, letterbox.height, tile_size)
    long_side = max(letterbox.width, letterbox.height)
    return math.ceil(long_side * min(1, letterbox.size / min(tile_size, long_side)))
