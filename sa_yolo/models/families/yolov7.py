"""YOLOv7: ELAN blocks, and anchors that are matched by SimOTA."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.losses.anchor_based import AnchorLoss
from sa_yolo.losses.anchor_matching import match_by_cost
from sa_yolo.models.families import yolov5
from sa_yolo.models.families.base import HeadLoss, ModelScale, YoloFamily
from sa_yolo.models.heads.anchor_based import AnchorHead
from sa_yolo.models.layers.blocks import ConvUnit, FusableModule, pool_pyramid
from sa_yolo.models.layers.neck_steps import BottomUp, TopDown

ANCHORS = {
    2: yolov5.ANCHORS[2],
    3: ((12, 16), (19, 36), (40, 28)),
    4: ((36, 75), (76, 55), (72, 146)),
    5: ((142, 110), (192, 243), (459, 401)),
}


class YoloV7(YoloFamily):
    SCALES = {"": ModelScale(1.0, 1.0)}

    def build_stem(self) -> tuple[nn.Module, int]:
        return nn.Sequential(ConvUnit(3, 32, 3), ConvUnit(32, 64, 3, 2), ConvUnit(64, 64, 3)), 64

    def build_stage(self, level: int, in_channels: int) -> tuple[nn.Sequential, int]:
        hidden_channels = min(16 * 2**level, 256)
        if level == 2:
            return nn.Sequential(
                ConvUnit(in_channels, 128, 3, 2), Elan(128, hidden_channels, hidden_channels, 4 * hidden_channels, 2)
            ), 4 * hidden_channels
        layers = [
            TwoBranchDownsample(in_channels, in_channels // 2),
            Elan(in_channels, hidden_channels, hidden_channels, 4 * hidden_channels, 2),
        ]
        if level == 5:
            return nn.Sequential(*layers, SppCsp(4 * hidden_channels, 512)), 512
        return nn.Sequential(*layers), 4 * hidden_channels

    def build_merge_block(self, level: int, in_channels: int) -> tuple[nn.Module, int]:
        channels = 16 * 2**level
        return Elan(in_channels, channels, channels // 2, channels, 1), channels

    def build_top_down(self, level: int, coarser_channels: int, lateral_channels: int) -> TopDown:
        channels = 16 * 2**level
        merge, _ = self.build_merge_block(level, 2 * channels)
        narrow = (ConvUnit(coarser_channels, channels), ConvUnit(lateral_channels, channels))
        return TopDown(merge, channels, retained_channels=coarser_channels, merge_projections=narrow)

    def build_bottom_up(self, level: int, finer_channels: int, lateral_channels: int) -> BottomUp:
        return BottomUp(
            TwoBranchDownsample(finer_channels, finer_channels),
            *self.build_merge_block(level, 2 * finer_channels + lateral_channels),
        )

    def build_head(self, level_channels: dict[int, int], num_classes: int) -> nn.Module:
        doubled = {level: 2 * channels for level, channels in level_channels.items()}
        entries = {level: RepConv(channels, 2 * channels) for level, channels in level_channels.items()}
        return AnchorHead(doubled, num_classes, ANCHORS, entries, implicit=True)

    def build_loss(self) -> HeadLoss:
        return AnchorLoss(match_by_cost, class_weight=0.3, objectness_weight=0.7)


class Elan(nn.Module):
    """Four chained 3x3 convolutions. Every `merge_interval`-th output is merged with two 1x1 branches."""

    def __init__(
        self, in_channels: int, hidden_channels: int, inner_channels: int, out_channels: int, merge_interval: int
    ) -> None:
        super().__init__()
        self.merge_interval = merge_interval
        self.bypass = ConvUnit(in_channels, hidden_channels)
        self.enter = ConvUnit(in_channels, hidden_channels)
        self.chain = nn.ModuleList(
            ConvUnit(channels, inner_channels, 3)
            for channels in (hidden_channels, inner_channels, inner_channels, inner_channels)
        )
        self.merge = ConvUnit(2 * hidden_channels + 4 // merge_interval * inner_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for unit in self.chain:
            parts.append(unit(parts[-1]))
        return self.merge(torch.cat([*parts[:: -self.merge_interval], self.bypass(x)], 1))


class TwoBranchDownsample(nn.Module):
    """Downsamples by 2 with a strided convolution and with max pooling, each with `branch_channels` outputs."""

    def __init__(self, in_channels: int, branch_channels: int) -> None:
        super().__init__()
        self.strided = nn.Sequential(
            ConvUnit(in_channels, branch_channels), ConvUnit(branch_channels, branch_channels, 3, 2)
        )
        self.pooled = nn.Sequential(nn.MaxPool2d(2), ConvUnit(in_channels, branch_channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], 1)


class SppCsp(nn.Module):
    """SPPCSPC: spatial pyramid pooling, with a cross-stage partial bypass."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.before = nn.Sequential(
            ConvUnit(in_channels, channels), ConvUnit(channels, channels, 3), ConvUnit(channels, channels)
        )
        self.after = nn.Sequential(ConvUnit(4 * channels, channels), ConvUnit(channels, channels, 3))
        self.bypass = ConvUnit(in_channels, channels)
        self.merge = ConvUnit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.cat(pool_pyramid(self.before(x)), 1)
        return self.merge(torch.cat([self.after(pooled), self.bypass(x)], 1))


class RepConv(FusableModule):
    """Parallel 3x3 and 1x1 convolutions in training, re-parameterized to one 3x3 for inference."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.wide = ConvUnit(in_channels, out_channels, 3, activate=False)
        self.narrow: ConvUnit | None = ConvUnit(in_channels, out_channels, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.narrow is None:
            return functional.silu(self.wide(x))
        return functional.silu(self.wide(x) + self.narrow(x))

    @torch.no_grad()
    def fuse(self) -> None:
        if self.narrow is not None:
            self.wide.fuse()
            self.narrow.fuse()
            self.wide.conv.weight[:, :, 1:2, 1:2] += self.narrow.conv.weight
            self.wide.conv.get_parameter("bias").add_(self.narrow.conv.get_parameter("bias"))
            self.narrow = None
