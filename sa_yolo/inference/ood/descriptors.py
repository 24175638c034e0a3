"""A compact color and texture descriptor of an image, and a Gaussian model of such descriptors."""

import math
from typing import NamedTuple

import cv2
import numpy as np

_THUMBNAIL_PIXELS = 160 * 160
_TEXTURE_SCALE_COUNT = 3
_SHRINKAGE = 0.02  # of each variance, to regularize spurious correlations in few images
_MIN_STD = 0.03  # for a statistic that was constant in training, such as color in grayscale images


def compute_ood_descriptor(pixels: np.ndarray) -> np.ndarray:
    """Return (14,) statistics of color, contrast and texture, nearly invariant to mirroring and rotation.

    Stored profiles depend on them, so any change here requires a new `PROFILE_VERSION`.

    Args:
        pixels: uint8 (height, width, 3) RGB at the network's input scale, without padding.
    """
    image = _create_thumbnail(pixels)
    mean, std = (column[:, 0] for column in cv2.meanStdDev(image))
    brightness = mean[0] / 64
    chroma = np.arcsinh((mean[1:] - 128) / 5)
    statistics = [brightness, *chroma, *np.log(std + 1)]
    for _ in range(_TEXTURE_SCALE_COUNT):
        coarser = cv2.pyrDown(image)
        detail = cv2.absdiff(image, cv2.pyrUp(coarser, dstsize=image.shape[1::-1]))
        detail_mean, detail_std = (column[:, 0] + 0.2 for column in cv2.meanStdDev(detail))
        # The ratio is high for a few sharp edges on a plain background, and low for uniform texture.
        statistics += [math.log(detail_mean[0]), math.log(detail_std[0] / detail_mean[0])]
        image = coarser
    # Chroma detail is used only at the coarsest scale. At finer scales it mostly measures JPEG compression.
    statistics += np.log(detail_mean[1:]).tolist()
    return np.array(statistics)


def _create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Resize to a fixed area, as float32 YCrCb."""
    height, width = pixels.shape[:2]
    factor = math.sqrt(_THUMBNAIL_PIXELS / (width * height))
    size = (max(1, round(width * factor)), max(1, round(height * factor)))
    # OpenCV averages exact halves much faster than any other ratio.
    doubled = cv2.resize(pixels, (2 * size[0], 2 * size[1]), interpolation=cv2.INTER_LINEAR)
    small = cv2.resize(doubled, size, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2YCrCb).astype(np.float32)


class DescriptorDistribution(NamedTuple):
    """A multivariate normal distribution of image descriptors."""

    mean: np.ndarray
    whitening: np.ndarray  # maps differences from the mean to uncorrelated unit-variance coordinates

    @classmethod
    def fit(cls, descriptors: np.ndarray) -> "DescriptorDistribution":
        """Fit to (images, 14) descriptors, with a regularized covariance."""
        covariance = np.cov(descriptors.T)
        covariance += np.diag(_SHRINKAGE * covariance.diagonal() + _MIN_STD**2)
        return cls(descriptors.mean(0), np.linalg.cholesky(np.linalg.inv(covariance)))

    def compute_distance(self, descriptors: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
        """Return the Mahalanobis distance of one descriptor, or of each row, from `origin`, by default the mean."""
        differences = descriptors - (self.mean if origin is None else origin)
        return np.linalg.norm(differences @ self.whitening, axis=-1)
