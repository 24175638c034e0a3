"""YOLO11: C3k2 blocks, self-attention at the backbone's end, and an anchor-free head."""

from torch import nn

from sa_yolo.losses.anchor_free import compute_anchor_free_loss
from sa_yolo.models.families.base import HeadLoss, ModelScale, YoloFamily
from sa_yolo.models.heads.anchor_free import AnchorFreeHead
from sa_yolo.models.layers.blocks import SPPF, C3k2, ConvUnit
from sa_yolo.models.layers.self_attention import C2PSA


class Yolo11(YoloFamily):
    SCALES = {
        "n": ModelScale(0.5, 0.25),
        "s": ModelScale(0.5, 0.5),
        "m": ModelScale(0.5, 1.0, 512),
        "l": ModelScale(1.0, 1.0, 512),
        "x": ModelScale(1.0, 1.5, 512),
    }

    def build_stage(self, level: int, in_channels: int) -> tuple[nn.Sequential, int]:
        hidden_channels = self.get_level_channels(level)
        downsample = ConvUnit(in_channels, hidden_channels, 3, 2)
        if level < 4:
            out_channels = self.get_level_channels(level + 1)
            layers = [downsample, self._build_block(hidden_channels, out_channels, nested=False, expansion=0.25)]
        else:
            out_channels = hidden_channels
            layers = [downsample, self._build_block(hidden_channels, out_channels, nested=True, expansion=0.5)]
        if level == 5:
            layers += [SPPF(out_channels), C2PSA(out_channels, self.scale_depth(2))]
        return nn.Sequential(*layers), out_channels

    def build_merge_block(self, level: int, in_channels: int) -> tuple[nn.Module, int]:
        channels = self.get_level_channels(level)
        return self._build_block(in_channels, channels, nested=level == 5, expansion=0.5), channels

    def build_head(self, level_channels: dict[int, int], num_classes: int) -> nn.Module:
        return AnchorFreeHead(level_channels, num_classes, separable=True)

    def build_loss(self) -> HeadLoss:
        return compute_anchor_free_loss

    def _build_block(self, in_channels: int, out_channels: int, nested: bool, expansion: float) -> nn.Module:
        is_large = self.scale_name in ("m", "l", "x")
        return C3k2(in_channels, out_channels, self.scale_depth(2), nested or is_large, expansion)
