"""The anchor-free head: for each anchor point, class logits and a distribution of the distance to each box side."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from sa_yolo.losses.outputs import AnchorFreeOutput
from sa_yolo.models.heads.anchor_points import apply_in_float32, create_anchor_points
from sa_yolo.models.layers.blocks import ConvUnit

BIN_COUNT = 16
_INITIAL_LOGIT_SLOPE = 4.8  # divided by the stride: the decrease of the initial logit from one bin to the next


class Tower(nn.Module):
    """A stack of convolution blocks, followed by a 1x1 output convolution."""

    def __init__(self, layers: list[ConvUnit], out_channels: int, bias: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.output = nn.Conv2d(layers[-1].conv.out_channels, out_channels, 1)
        assert self.output.bias is not None
        nn.init.constant_(self.output.bias, bias)

    def forward(self, x: Tensor) -> Tensor:
        return apply_in_float32(self.output, self.layers(x))


class AnchorFreeHead(nn.Module):
    """With `separable`, the class tower has YOLO11's depthwise convolutions, and otherwise YOLOv8's full ones."""

    def __init__(self, level_channels: dict[int, int], num_classes: int, separable: bool) -> None:
        super().__init__()
        finest_channels = level_channels[min(level_channels)]
        self.box_channels = box_channels = max(4 * BIN_COUNT, finest_channels // 4)
        class_channels = max(finest_channels, min(num_classes, 100))
        self.strides = [2**level for level in level_channels]
        self.sides = nn.ModuleDict()
        for level, channels in level_channels.items():
            self.sides[f"p{level}"] = Tower(
                _build_tower_layers(channels, box_channels, separable=False), 4 * BIN_COUNT, bias=1.0
            )
        self.classes = nn.ModuleDict()
        for level, channels in level_channels.items():
            prior = math.log(5 / num_classes / (640 / 2**level) ** 2)  # about five objects in a 640 px image
            self.classes[f"p{level}"] = Tower(
                _build_tower_layers(channels, class_channels, separable), num_classes, prior
            )
        # A frozen parameter rather than a buffer: the published counts include these 16 numbers.
        self.bins = nn.Parameter(torch.arange(BIN_COUNT, dtype=torch.float32), requires_grad=False)

    @torch.no_grad()
    def initialize_small_boxes(self) -> None:
        """Bias the initial boxes to 20 px at stride 8. The default of 15 strides has an IoU of 1% with a 12 px box."""
        for tower, stride in zip(self.sides.values(), self.strides, strict=True):
            tower.get_parameter("output.bias").sub_(self.bins.repeat(4) * (_INITIAL_LOGIT_SLOPE / stride))

    def forward(self, feature_maps: list[Tensor]) -> AnchorFreeOutput:
        return self.decode_features(feature_maps, self.compute_box_features(feature_maps))

    def compute_box_features(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return the input of each box tower's output layer, which the mask head also reads."""
        return [tower.layers(x) for tower, x in zip(self._list_box_towers(), feature_maps, strict=True)]

    def _list_box_towers(self) -> list[Tower]:
        return cast(list[Tower], list(self.sides.values()))

    def decode_features(self, feature_maps: list[Tensor], box_features: list[Tensor]) -> AnchorFreeOutput:
        pairs = zip(self._list_box_towers(), box_features, strict=True)
        sides = torch.cat([apply_in_float32(tower.output, x) for tower, x in pairs], 1)
        sides = sides.unflatten(2, (4, BIN_COUNT))
        classes = torch.cat([tower(x) for tower, x in zip(self.classes.values(), feature_maps, strict=True)], 1)
        anchor_points = torch.cat(
            [create_anchor_points(x, stride) for x, stride in zip(feature_maps, self.strides, strict=True)]
        )
        centres, strides = anchor_points[:, :2], anchor_points[:, 2:]
        distances = (sides.softmax(3) * self.bins).sum(3) * strides
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2)
        return AnchorFreeOutput(sides, classes, boxes, centres, strides)


def _build_tower_layers(in_channels: int, out_channels: int, separable: bool) -> list[ConvUnit]:
    if separable:
        return [
            ConvUnit(in_channels, in_channels, 3, groups=in_channels),
            ConvUnit(in_channels, out_channels),
            ConvUnit(out_channels, out_channels, 3, groups=out_channels),
            ConvUnit(out_channels, out_channels),
        ]
    return [ConvUnit(in_channels, out_channels, 3), ConvUnit(out_channels, out_channels, 3)]
