"""Compare grayscale thumbnails: a global signature for retrieval, and the local agreement of two aligned scenes."""

from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.inspection.registration.scene import Scene

_SIGNATURE_SIZE = (16, 12)
_MAX_SIGNATURE_COUNT = 8192  # the most recent ones, which bounds the cost of a query
_CELL_SIDE = 8  # in thumbnail pixels
_MIN_CELL_CONTRAST = 3  # in gray levels; textureless cells, such as sky, carry no information
_MIN_CELL_CORRELATION = 0.5
_MIN_PLANAR_CORRELATION = 0.9


class SignatureIndex[Item]:
    """Finds the items whose thumbnails have a similar layout. It tolerates lighting changes and small shifts."""

    def __init__(self) -> None:
        self._signatures = np.zeros((_MAX_SIGNATURE_COUNT, np.prod(_SIGNATURE_SIZE)), np.float32)
        self._items: dict[int, Item] = {}  # by row of `_signatures`
        self._added_count = 0

    def add_item(self, signature: np.ndarray, item: Item) -> None:
        row = self._added_count % _MAX_SIGNATURE_COUNT
        self._signatures[row] = signature
        self._items[row] = item
        self._added_count += 1

    def find_similar_items(self, signature: np.ndarray, min_correlation: float) -> list[Item]:
        """Return the items whose signatures reach `min_correlation`, most similar first."""
        correlations = np.einsum("ij,j->i", self._signatures[: len(self._items)], signature)
        rows = np.flatnonzero(correlations >= min_correlation)
        return [self._items[row] for row in rows[np.argsort(-correlations[rows], kind="stable")].tolist()]


def compute_signature(thumbnail: np.ndarray) -> np.ndarray:
    """Return a unit vector of the thumbnail's coarse structure, without gradients of illumination."""
    coarse = cv2.resize(thumbnail.astype(np.float32), _SIGNATURE_SIZE, interpolation=cv2.INTER_AREA)
    detail = (coarse - cv2.blur(coarse, (5, 5))).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1e-3)


class Agreement(NamedTuple):
    """How much of the textured overlap of two aligned scenes looks the same."""

    fraction: float
    planar_points: np.ndarray  # (n, 2) in the second image: the centres of the cells that show no parallax


def compute_agreement(first: Scene, second: Scene, homography: np.ndarray, second_points: np.ndarray) -> Agreement:
    """Correlate the overlap cell by cell. The fraction is low for identical hardware on another background.

    Args:
        first: The scene that is warped.
        second: The scene whose thumbnail is split into cells.
        homography: From `first` to `second`.
        second_points: (n, 2) matched keypoints. Their cells agree even if parallax displaces them.
    """
    height, width = second.thumbnail.shape
    row_count, column_count = height // _CELL_SIDE, width // _CELL_SIDE
    if not row_count or not column_count:
        return Agreement(0.0, np.zeros((0, 2)))
    size = (column_count * _CELL_SIDE, row_count * _CELL_SIDE)
    warp = second.to_thumbnail @ homography @ np.linalg.inv(first.to_thumbnail)
    first_gray = cv2.warpPerspective(_blur_thumbnail(first), warp, size, borderValue=(np.nan,))
    second_gray = _blur_thumbnail(second)[: size[1], : size[0]]

    def average_cells(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, (column_count, row_count), interpolation=cv2.INTER_AREA)

    first_mean, second_mean = average_cells(first_gray), average_cells(second_gray)
    first_variance = average_cells(first_gray**2) - first_mean**2
    second_variance = average_cells(second_gray**2) - second_mean**2
    covariance = average_cells(first_gray * second_gray) - first_mean * second_mean
    correlations = covariance / np.sqrt(np.maximum(first_variance * second_variance, 1e-2))
    agrees = correlations > _MIN_CELL_CORRELATION
    cells = (second_points * second.to_thumbnail.diagonal()[:2] // _CELL_SIDE).astype(int)
    agrees[cells[:, 1].clip(0, row_count - 1), cells[:, 0].clip(0, column_count - 1)] = True
    is_textured = np.maximum(first_variance, second_variance) > _MIN_CELL_CONTRAST**2  # NaN outside the overlap
    planar_cells = np.argwhere(is_textured & (correlations > _MIN_PLANAR_CORRELATION))[:, ::-1]
    planar_points = (planar_cells + 0.5) * _CELL_SIDE / second.to_thumbnail.diagonal()[:2]
    return Agreement(int(agrees[is_textured].sum()) / max(int(is_textured.sum()), 1), planar_points)


def _blur_thumbnail(scene: Scene) -> np.ndarray:
    return cv2.GaussianBlur(scene.thumbnail.astype(np.float32), (5, 5), 1.0)
