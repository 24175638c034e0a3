"""The raw outputs of the detection heads, which the losses consume."""

from typing import NamedTuple

from torch import Tensor


class AnchorFreeOutput(NamedTuple):
    """An anchor-free head's raw output. Anchor points are in row-major order, finest level first."""

    side_logits: Tensor  # (batch, points, 4, bins): the distance to the left, top, right and bottom, in strides
    class_logits: Tensor  # (batch, points, classes)
    boxes: Tensor  # (batch, points, 4): the expectation of `side_logits`, in pixels
    centres: Tensor  # (points, 2) pixels
    strides: Tensor  # (points, 1)
    coefficients: Tensor | None = None  # with masks: (batch, points, prototypes)
    prototypes: Tensor | None = None  # with masks: (batch, height / 4, width / 4, prototypes)

    @property
    def scores(self) -> Tensor:
        return self.class_logits.sigmoid()


class AnchorOutput(NamedTuple):
    """An anchor-based head's raw output. Predictions are ordered by level, then by grid cell, then by anchor."""

    logits: Tensor  # (batch, predictions, 5 + classes): x, y, width, height, objectness, classes
    boxes: Tensor  # (batch, predictions, 4) pixels
    anchors: Tensor  # (levels, 3, 2) pixels
    levels: tuple[tuple[int, int, int], ...]  # rows, columns and stride

    @property
    def scores(self) -> Tensor:
        return self.logits[..., 4:5].sigmoid() * self.logits[..., 5:].sigmoid()
