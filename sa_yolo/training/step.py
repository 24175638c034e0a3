"""Compute a batch's loss terms, with the network run eagerly or through `torch.compile`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.config.settings import LossGains
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.losses.ignored_regions import PADDING_LABEL
from sa_yolo.losses.masks import IGNORED_POINT
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.models.detection_model import DetectionModel

ImageNormalizer = Callable[[Tensor], Tensor]  # from uint8 images to a network's input
_MIN_BOX_CAPACITY = 32


class TrainingStep:
    """The forward half of a training step. `extend_batch` runs on the host; `compute_losses` can be captured."""

    def __init__(self, network: DetectionModel, gains: LossGains, scale: ImageNormalizer, compiles: bool) -> None:
        self.network = network
        self.loss_weights = gains
        self.scale = scale
        self._compiled = torch.compile(network.forward, dynamic=False) if compiles else None
        self._compiled_shape: torch.Size | None = None

    def start_epoch(self, epoch: int) -> None:
        """Prepare any data that the step loads itself."""

    def extend_batch(self, batch: DetectionBatch) -> DetectionBatch:
        """Return `batch`, followed by any images that the step loads itself."""
        return batch

    def compute_losses(self, images: Tensor, targets: Targets, labelled_count: int) -> LossTerms:
        """Return the weighted loss terms.

        Args:
            images: (batch, 3, height, width) uint8, as `extend_batch` returned them.
            targets: Their boxes and labels.
            labelled_count: The size of the batch before `extend_batch`.
        """
        inputs = self.scale(images)
        self._compiled_shape = self._compiled_shape or images.shape
        # An epoch's last, smaller batch is not worth compiling for.
        output = self._compiled(inputs) if self._compiled and images.shape == self._compiled_shape else None
        return self.network.compute_losses(inputs, targets, self.loss_weights, output)


def pad_boxes_for_graph(batch: DetectionBatch) -> DetectionBatch:
    """Pad the boxes to a power of two, so that batches share a few CUDA graphs and no box is dropped.

    The capacity depends on this batch alone, so that a resumed run sums in the same order.
    """
    return pad_boxes(batch, max(_MIN_BOX_CAPACITY, 1 << (batch.labels.shape[1] - 1).bit_length()))


def pad_boxes(batch: DetectionBatch, box_count: int) -> DetectionBatch:
    """Return `batch` with each image's targets padded to `box_count`."""
    padding = box_count - batch.labels.shape[1]
    boxes = functional.pad(batch.boxes, (0, 0, 0, padding))
    masks = None if batch.masks is None else functional.pad(batch.masks, (0, 0, 0, padding), value=IGNORED_POINT)
    return batch._replace(
        boxes=boxes, masks=masks, labels=functional.pad(batch.labels, (0, padding), value=PADDING_LABEL)
    )
