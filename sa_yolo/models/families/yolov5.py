"""YOLOv5: C3 blocks, and anchors that are matched by shape."""

from torch import nn

from sa_yolo.losses.anchor_based import AnchorLoss
from sa_yolo.losses.anchor_matching import match_by_shape
from sa_yolo.models.families.base import HeadLoss, ModelScale, YoloFamily
from sa_yolo.models.heads.anchor_based import AnchorHead
from sa_yolo.models.layers.blocks import C3, SPPF, Bottleneck, ConvUnit
from sa_yolo.models.layers.neck_steps import TopDown

ANCHORS = {
    2: ((5, 6), (8, 14), (15, 11)),
    3: ((10, 13), (16, 30), (33, 23)),
    4: ((30, 61), (62, 45), (59, 119)),
    5: ((116, 90), (156, 198), (373, 326)),
}


class YoloV5(YoloFamily):
    SCALES = {
        "n": ModelScale(0.33, 0.25),
        "s": ModelScale(0.33, 0.5),
        "m": ModelScale(0.67, 0.75),
        "l": ModelScale(1.0, 1.0),
        "x": ModelScale(1.33, 1.25),
    }

    def build_stem(self) -> tuple[nn.Module, int]:
        return ConvUnit(3, self.get_level_channels(1), 6, 2), self.get_level_channels(1)

    def build_stage(self, level: int, in_channels: int) -> tuple[nn.Sequential, int]:
        channels = self.get_level_channels(level)
        repeats = {2: 3, 3: 6, 4: 9, 5: 3}[level]
        layers = [ConvUnit(in_channels, channels, 3, 2), self._build_block(channels, channels, repeats, residual=True)]
        if level == 5:
            layers.append(SPPF(channels))
        return nn.Sequential(*layers), channels

    def build_merge_block(self, level: int, in_channels: int) -> tuple[nn.Module, int]:
        channels = self.get_level_channels(level)
        return self._build_block(in_channels, channels, 3, residual=False), channels

    def build_top_down(self, level: int, coarser_channels: int, lateral_channels: int) -> TopDown:
        channels = self.get_level_channels(level)
        return TopDown(
            *self.build_merge_block(level, channels + lateral_channels),
            channels,
            retained_projection=ConvUnit(coarser_channels, channels),
        )

    def build_head(self, level_channels: dict[int, int], num_classes: int) -> nn.Module:
        return AnchorHead(level_channels, num_classes, ANCHORS)

    def build_loss(self) -> HeadLoss:
        return AnchorLoss(match_by_shape, class_weight=0.5, objectness_weight=1.0)

    def _build_block(self, in_channels: int, out_channels: int, repeats: int, residual: bool) -> nn.Module:
        hidden_channels = out_channels // 2
        units = [
            Bottleneck(hidden_channels, hidden_channels, residual, first_kernel=1)
            for _ in range(self.scale_depth(repeats))
        ]
        return C3(in_channels, out_channels, units)
