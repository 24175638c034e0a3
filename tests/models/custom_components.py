"""Importable custom components, as a user's package would define them."""

import torch
from torch import nn


class ChannelGate(nn.Module):
    def __init__(self, channels, kernel_size=1):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding="same")

    def forward(self, x):
        return x * self.conv(x.mean((2, 3), keepdim=True)).sigmoid()


def compute_l1_loss(predicted, target, progress):
    return (predicted - target).abs().mean(1) / 64 * (2 - progress)


def build_batch(box_count=1):
    """Return two images, their boxes and their labels. Each image has `box_count` (0 or 1) objects, and padding."""
    boxes = torch.tensor([[8.0, 12, 40, 50], [0, 0, 0, 0]]).repeat(2, 1, 1)
    labels = torch.tensor([box_count - 1, -1]).repeat(2, 1)
    return torch.rand(2, 3, 64, 64), boxes, labels
