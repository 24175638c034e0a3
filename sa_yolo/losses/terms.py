"""The input and output types of every family's loss."""

from typing import NamedTuple

from torch import Tensor

from sa_yolo.config.settings import LossGains

# U-IoU's scale is 1 here. Validation always uses it, so that one epoch's loss compares with another's.
UNSCALED_PROGRESS = 0.5

LossTerms = dict[str, Tensor]
Progress = float | Tensor  # the completed fraction of training; it must be a tensor to change in a CUDA graph


class Targets(NamedTuple):
    """A batch's ground truth, and the training progress."""

    boxes: Tensor  # (batch, max boxes, 4)
    labels: Tensor  # (batch, max boxes); -1 marks padding, and lower values ignored regions (see ignored_regions.py)
    progress: Progress
    masks: Tensor | None = None  # (batch, max boxes, grid points); see `compute_mask_losses`


def apply_loss_weights(loss_weights: LossGains, terms: LossTerms, default_weights: dict[str, float]) -> LossTerms:
    """Multiply each term by its weight: that in `loss_weights`, else that in `default_weights`, else 1."""
    overrides = {
        "box": loss_weights.box,
        "cls": loss_weights.cls,
        "dfl": loss_weights.dfl,
        "obj": loss_weights.obj,
        "mask": loss_weights.mask,
    }  # torch 2.11 cannot trace vars()
    weights = default_weights | {name: weight for name, weight in overrides.items() if weight is not None}
    return {name: weights.get(name, 1.0) * term for name, term in terms.items()}
