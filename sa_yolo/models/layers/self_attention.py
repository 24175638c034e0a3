"""C2PSA, the self-attention stage at the end of YOLO11's backbone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.models.layers.blocks import ConvUnit

KEY_CHANNELS = 32
VALUE_CHANNELS = 64


class SelfAttention(nn.Module):
    """Multi-head self-attention, with a depthwise convolution of the values as the positional encoding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = channels // VALUE_CHANNELS
        self.query_key_value = ConvUnit(channels, 2 * channels, activate=False)
        self.project = ConvUnit(channels, channels, activate=False)
        self.position = ConvUnit(channels, channels, 3, groups=channels, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        tokens = self.query_key_value(x).permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (self.head_count, -1))
        query, key, value = tokens.transpose(1, 2).split([KEY_CHANNELS, KEY_CHANNELS, VALUE_CHANNELS], 3)

        def to_feature_map(heads: Tensor) -> Tensor:
            return heads.transpose(1, 2).flatten(2).unflatten(1, (height, width)).permute(0, 3, 1, 2)

        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.project(to_feature_map(attended) + self.position(to_feature_map(value)))


class TransformerUnit(nn.Module):
    """Self-attention and then a feed-forward network, each added to its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = SelfAttention(channels)
        self.feed_forward = nn.Sequential(
            ConvUnit(channels, 2 * channels), ConvUnit(2 * channels, channels, activate=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class C2PSA(nn.Module):
    """Half of the channels pass through transformer units."""

    def __init__(self, channels: int, repeats: int) -> None:
        super().__init__()
        self.enter = ConvUnit(channels, channels)
        self.merge = ConvUnit(channels, channels)
        self.units = nn.Sequential(*(TransformerUnit(channels // 2) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        bypassed, attended = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([bypassed, self.units(attended)], 1))
