"""S-ASFF, from the insulator paper: one weighted fusion of all levels, at the finest resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.models.layers.blocks import ConvUnit

_SUMMARY_CHANNELS = 16


class SimplifiedAsff(nn.Module):
    """Takes feature maps, finest first, each half the size of the previous. None is upsampled with all its channels."""

    def __init__(self, level_channels: list[int]) -> None:
        super().__init__()
        channels = level_channels[0]
        self.match = nn.ModuleList(
            [nn.Identity(), *(ConvUnit(in_channels, channels) for in_channels in level_channels[1:])]
        )
        self.summarise = nn.ModuleList(ConvUnit(channels, _SUMMARY_CHANNELS) for _ in level_channels)
        self.weigh = nn.Conv2d(len(level_channels) * _SUMMARY_CHANNELS, len(level_channels), 1)
        self.blend = ConvUnit(channels, channels, 3)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        feature_maps = [match(x) for match, x in zip(self.match, feature_maps, strict=True)]
        summaries = [summarise(x) for summarise, x in zip(self.summarise, feature_maps, strict=True)]
        for level in range(1, len(feature_maps)):
            summaries[level] = functional.interpolate(summaries[level], scale_factor=2.0**level)
        level_weights = self.weigh(torch.cat(summaries, 1)).softmax(1).to(feature_maps[0].dtype)  # equation 1

        # Equation 2, with the channels last. A coarse pixel is broadcast over the block that it covers.
        fused = feature_maps[0].permute(0, 2, 3, 1) * level_weights[:, 0, :, :, None]
        for level in range(1, len(feature_maps)):
            _, channel_count, rows, columns = feature_maps[level].shape
            blocks = (-1, rows, 2**level, columns, 2**level)
            coarse = feature_maps[level].permute(0, 2, 3, 1)[:, :, None, :, None]
            level_weight = level_weights[:, level].reshape(*blocks, 1)
            fused = torch.addcmul(fused.reshape(*blocks, channel_count), coarse, level_weight)
            fused = fused.flatten(3, 4).flatten(1, 2)
        return self.blend(fused.permute(0, 3, 1, 2))
