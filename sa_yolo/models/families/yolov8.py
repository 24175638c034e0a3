"""YOLOv8: C2f blocks and an anchor-free head."""

from torch import nn

from sa_yolo.losses.anchor_free import compute_anchor_free_loss
from sa_yolo.models.families.base import HeadLoss, ModelScale, YoloFamily
from sa_yolo.models.heads.anchor_free import AnchorFreeHead
from sa_yolo.models.layers.blocks import SPPF, Bottleneck, C2f, ConvUnit


class YoloV8(YoloFamily):
    SCALES = {
        "n": ModelScale(0.33, 0.25),
        "s": ModelScale(0.33, 0.5),
        "m": ModelScale(0.67, 0.75, 768),
        "l": ModelScale(1.0, 1.0, 512),
        "x": ModelScale(1.0, 1.25, 512),
    }

    def build_stage(self, level: int, in_channels: int) -> tuple[nn.Sequential, int]:
        channels = self.get_level_channels(level)
        repeats = 6 if level in (3, 4) else 3
        layers = [ConvUnit(in_channels, channels, 3, 2), self._build_block(channels, channels, repeats, residual=True)]
        if level == 5:
            layers.append(SPPF(channels))
        return nn.Sequential(*layers), channels

    def build_merge_block(self, level: int, in_channels: int) -> tuple[nn.Module, int]:
        channels = self.get_level_channels(level)
        return self._build_block(in_channels, channels, 3, residual=False), channels

    def build_head(self, level_channels: dict[int, int], num_classes: int) -> nn.Module:
        return AnchorFreeHead(level_channels, num_classes, separable=False)

    def build_loss(self) -> HeadLoss:
        return compute_anchor_free_loss

    def _build_block(self, in_channels: int, out_channels: int, repeats: int, residual: bool) -> nn.Module:
        hidden_channels = out_channels // 2
        units: list[nn.Module] = [
            Bottleneck(hidden_channels, hidden_channels, residual) for _ in range(self.scale_depth(repeats))
        ]
        return C2f(in_channels, out_channels, hidden_channels, units)
