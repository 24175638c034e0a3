"""The head of YOLOv5 and YOLOv7: a box, an objectness and class logits for each of a grid cell's three anchors."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sa_yolo.losses.outputs import AnchorOutput
from sa_yolo.models.heads.anchor_points import apply_in_float32, create_anchor_points
from sa_yolo.models.layers.blocks import FusableModule

ANCHORS_PER_CELL = 3


class AnchorOutputLayer(FusableModule):
    """A 1x1 convolution. With `implicit`, YOLOv7's learned shift precedes it, and a learned scale follows it."""

    def __init__(self, channels: int, num_classes: int, stride: int, implicit: bool) -> None:
        super().__init__()
        self.output = nn.Conv2d(channels, ANCHORS_PER_CELL * (5 + num_classes), 1)
        assert self.output.bias is not None
        with torch.no_grad():
            biases = self.output.bias.view(ANCHORS_PER_CELL, -1)
            biases[:, 4] += math.log(8 / (640 / stride) ** 2)  # about eight objects in a 640 px image
            biases[:, 5:] += math.log(0.6 / (num_classes - 0.99999))
        self.shift = nn.Parameter(torch.randn(channels) * 0.02) if implicit else None
        self.gain = nn.Parameter(1 + torch.randn(self.output.out_channels) * 0.02) if implicit else None

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = x + self.shift[:, None, None]
        logits = apply_in_float32(self.output, x)
        if self.gain is not None:
            logits = logits * self.gain
        return logits.unflatten(2, (ANCHORS_PER_CELL, -1))

    @torch.no_grad()
    def fuse(self) -> None:
        if self.shift is not None and self.gain is not None:
            self.output.get_parameter("bias").add_(self.output.weight.flatten(1) @ self.shift).mul_(self.gain)
            self.output.weight.mul_(self.gain[:, None, None, None])
            self.shift = self.gain = None


class AnchorHead(nn.Module):
    """One output layer for each level, after that level's layer in `entries`, if there are any."""

    anchors: Tensor  # (levels, 3, 2): widths and heights in pixels

    def __init__(
        self,
        level_channels: dict[int, int],
        num_classes: int,
        anchors: Mapping[int, Sequence[tuple[int, int]]],
        entries: Mapping[int, nn.Module] | None = None,
        implicit: bool = False,
    ) -> None:
        super().__init__()
        self.strides = [2**level for level in level_channels]
        self.entries = nn.ModuleDict(
            {f"p{level}": entries[level] if entries else nn.Identity() for level in level_channels}
        )
        self.outputs = nn.ModuleDict(
            {
                f"p{level}": AnchorOutputLayer(channels, num_classes, 2**level, implicit)
                for level, channels in level_channels.items()
            }
        )
        self.register_buffer("anchors", torch.tensor([anchors[level] for level in level_channels], dtype=torch.float32))

    def forward(self, feature_maps: list[Tensor]) -> AnchorOutput:
        logits = []
        boxes = []
        for name, x, stride, anchors in zip(self.outputs, feature_maps, self.strides, self.anchors, strict=True):
            logits.append(self.outputs[name](self.entries[name](x)))
            shift, size_factor = (2 * logits[-1][..., :4].sigmoid()).split(2, 3)
            centres = create_anchor_points(x, stride)[:, None, :2] + (shift - 1) * stride
            half_sizes = size_factor.square() * anchors / 2
            boxes.append(torch.cat([centres - half_sizes, centres + half_sizes], 3))
        levels = tuple((x.shape[2], x.shape[3], stride) for x, stride in zip(feature_maps, self.strides, strict=True))
        return AnchorOutput(torch.cat(logits, 1).flatten(1, 2), torch.cat(boxes, 1).flatten(1, 2), self.anchors, levels)
