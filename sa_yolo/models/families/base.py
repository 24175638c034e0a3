"""The components that a YOLO family provides, from which the backbone, the neck and the head are assembled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import nn

from sa_yolo.config.settings import LossGains
from sa_yolo.losses.iou import BoxLoss
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.models.layers.blocks import ConvUnit
from sa_yolo.models.layers.neck_steps import BottomUp, TopDown

# Takes the head's output.
HeadLoss = Callable[[Any, Targets, BoxLoss, LossGains], LossTerms]


class ModelScale(NamedTuple):
    depth_factor: float
    width_factor: float
    max_channels: int = 1024


class YoloFamily(ABC):
    """A family at one scale. Level n has stride 2^n. The defaults are those that YOLOv8 and YOLO11 share."""

    SCALES: ClassVar[Mapping[str, ModelScale]]

    def __init__(self, scale: str) -> None:
        self.scale_name = scale
        self.scale = self.SCALES[scale]

    def get_level_channels(self, level: int) -> int:
        """Return a level's channel count: a multiple of 8, which doubles with each level up to the scale's limit."""
        nominal = min(32 * 2**level, self.scale.max_channels)
        return math.ceil(nominal * self.scale.width_factor / 8) * 8

    def scale_depth(self, nominal: int) -> int:
        return max(round(nominal * self.scale.depth_factor), 1)

    def build_stem(self) -> tuple[nn.Module, int]:
        """Build the backbone up to level 1. Return the layers and their output channel count."""
        channels = self.get_level_channels(1)
        return ConvUnit(3, channels, 3, 2), channels

    @abstractmethod
    def build_stage(self, level: int, in_channels: int) -> tuple[nn.Sequential, int]:
        """Build the backbone stage from `level - 1` to `level`. Return the layers and their output channel count."""

    @abstractmethod
    def build_merge_block(self, level: int, in_channels: int) -> tuple[nn.Module, int]:
        """Build the neck's block for two concatenated feature maps. Return it and its output channel count."""

    def build_top_down(self, level: int, coarser_channels: int, lateral_channels: int) -> TopDown:
        """Build the neck's top-down step to `level`, for inputs with these channel counts."""
        return TopDown(
            *self.build_merge_block(level, coarser_channels + lateral_channels), retained_channels=coarser_channels
        )

    def build_bottom_up(self, level: int, finer_channels: int, lateral_channels: int) -> BottomUp:
        """Build the neck's bottom-up step to `level`, for inputs with these channel counts."""
        return BottomUp(
            ConvUnit(finer_channels, finer_channels, 3, 2),
            *self.build_merge_block(level, finer_channels + lateral_channels),
        )

    @abstractmethod
    def build_head(self, level_channels: dict[int, int], num_classes: int) -> nn.Module:
        """Build the head for the neck's feature maps."""

    @abstractmethod
    def build_loss(self) -> HeadLoss:
        """Return the head's published loss."""
