"""The interface that training, evaluation and prediction require of a detection model."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.settings import LossGains
from sa_yolo.core.letterbox import Padding
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.models.layers.blocks import FusableModule


class DetectionOutput(Protocol):
    """Candidate detections, before the confidence threshold and NMS."""

    @property
    def boxes(self) -> Tensor:
        """(batch, candidates, 4) xyxy pixels."""

    @property
    def scores(self) -> Tensor:
        """(batch, candidates, classes) from 0 to 1."""


class DetectionModel(nn.Module, ABC):
    """Takes RGB images in [0, 1]. `forward` returns a `DetectionOutput`, in both training and evaluation mode."""

    adamw_learning_rate: float  # the default learning rate for training from scratch
    padding: Padding = "square"  # the default

    def __init__(self, spec: ModelSpec, num_classes: int) -> None:
        super().__init__()
        self.spec = spec
        self.num_classes = num_classes

    @abstractmethod
    def compute_losses(
        self, images: Tensor, targets: Targets, loss_weights: LossGains, output: Any = None
    ) -> LossTerms:
        """Return the weighted loss terms. `output` is the result of `forward(images)`, if the caller already has it."""

    @abstractmethod
    def list_head_inputs(self) -> list[str]:
        """Return the names of the layers whose feature maps the head reads."""

    @abstractmethod
    def get_pretrained_layers(self) -> nn.Module | None:
        """Return the layers that pretrained weights apply to, which then train at a lower learning rate."""

    @abstractmethod
    def load_backbone(self, weights: dict[str, Tensor], mean: list[float], std: list[float]) -> None:
        """Load a timm model's `weights`, which were trained on images normalized by `mean` and `std`."""

    def list_candidates(self, output: Any) -> tuple[Tensor, ...]:
        """Return the boxes and scores of `forward`'s `output` and, with masks, its coefficients and prototypes."""
        mask_outputs = (output.coefficients, output.prototypes) if self.spec.masks else ()
        return output.boxes, output.scores, *mask_outputs

    def enable_small_box_mode(self) -> None:
        """Adapt the loss and the initial weights to small boxes, on which the published ones converge slowly."""

    def fit_anchors(self, box_sizes: Tensor) -> str | None:
        """Fit the anchors to the training boxes' widths and heights. Return a message for the user, or None."""
        return None

    def fuse(self) -> Self:
        """Fuse the layers that are separate only for training. The model is then faster, and cannot be trained."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, FusableModule):
                module.fuse()
        return self

    def cast_weights(self, dtype: torch.dtype) -> bool:
        """Cast the weights that tolerate `dtype`, for inference. Return False if the model needs autocast instead."""
        return False


def calibrate_batch_norm(model: nn.Module, images: Tensor) -> None:
    """Set the batch norms' running statistics to those of `images`.

    It is for timing an untrained model, whose activations would otherwise decay to slow, denormal numbers.
    """
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
