"""Depthwise convolutions that train in float32 on a CPU, where oneDNN's bfloat16 gradients are many times slower."""

import torch
from torch import Tensor, nn


class DepthwiseConv2d(nn.Conv2d):
    """Uses float32 where bfloat16 is slow: a strided input gradient, or the weight gradient of a kernel over 3x3."""

    def forward(self, x: Tensor) -> Tensor:
        is_slow = self.stride[0] > 1 or (self.kernel_size[0] > 3 and self.weight.requires_grad)
        if not (is_slow and self.training and x.is_cpu and x.dtype == torch.bfloat16 != self.weight.dtype):
            return super().forward(x)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


def convert_depthwise_layers(model: nn.Module) -> None:
    """Convert a third-party model's depthwise convolutions in place. They keep their weights and names."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.groups == layer.in_channels > 1:
            layer.__class__ = DepthwiseConv2d
