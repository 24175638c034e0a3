"""A light instance mask head, after YOLACT (Bolya et al., 2019, arXiv:1904.02689).

An instance's mask logits are a linear combination of a few shared prototypes, with coefficients from its anchor point.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.models.heads.anchor_points import apply_in_float32
from sa_yolo.models.layers.blocks import ConvUnit

PROTOTYPE_COUNT = 8


class MaskHead(nn.Module):
    """Predicts prototypes at stride 4, and each anchor point's coefficients.

    Args:
        neck_channels: The channel counts of the neck's feature maps, by level.
        detail_channels: That of the backbone's feature map of stride 4.
        box_channels: That of the box towers, whose features locate an anchor point within its instance.
    """

    def __init__(self, neck_channels: dict[int, int], detail_channels: int, box_channels: int) -> None:
        super().__init__()
        context_channels = neck_channels[3] // 2
        channels = context_channels // 2
        self.lateral = nn.ModuleDict({f"p{n}": ConvUnit(neck_channels[n], context_channels) for n in (3, 4, 5)})
        self.context = nn.Sequential(
            ConvUnit(context_channels, context_channels, 3), ConvUnit(context_channels, channels)
        )
        self.detail = ConvUnit(detail_channels, channels)
        self.refine = ConvUnit(channels, channels, 3)
        self.prototypes = nn.Conv2d(channels, PROTOTYPE_COUNT, 1)
        self.coefficients = nn.ModuleDict({f"p{n}": nn.Conv2d(box_channels, PROTOTYPE_COUNT, 1) for n in neck_channels})
        # Every instance starts as the first prototype alone, so one foreground map is learnt from all of them at once.
        with torch.no_grad():
            for layer in self.coefficients.values():
                layer.get_parameter("weight").mul_(0.1)
                layer.get_parameter("bias").zero_()[0] = 1

    def forward(self, neck_maps: list[Tensor], detail_map: Tensor, box_features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return float32 coefficients (batch, points, prototypes) and prototypes (batch, height, width, prototypes)."""
        p3, p4, p5 = (layer(x) for layer, x in zip(self.lateral.values(), neck_maps[-3:], strict=True))
        context = self.context(p3 + _upsample(p4 + _upsample(p5)))
        x = self.refine(_upsample(context) + self.detail(detail_map))
        coefficients = [apply_in_float32(*pair) for pair in zip(self.coefficients.values(), box_features, strict=True)]
        return torch.cat(coefficients, 1), apply_in_float32(self.prototypes, x).unflatten(1, x.shape[2:])


def _upsample(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)
