"""The interface that a neck requires of a backbone."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Backbone(nn.Module, ABC):
    """Returns a feature map for each level. Level n has stride 2^n."""

    level_channels: dict[int, int]  # each level's channels

    @abstractmethod
    def forward(self, images: Tensor) -> dict[int, Tensor]:
        """Map RGB images in [0, 1] to feature maps, by level."""
