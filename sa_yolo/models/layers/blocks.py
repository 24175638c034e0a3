"""The convolutional blocks of the YOLO family."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

import sa_yolo_kernels


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def pool_pyramid(x: Tensor) -> list[Tensor]:
    """Return `x` and its max pools over 5, 9 and 13 pixels, computed by chaining one 5x5 pool."""
    parts = [x]
    for _ in range(3):
        parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
    return parts


class FusableModule(nn.Module, ABC):
    """A module with a faster, equivalent form for inference."""

    @abstractmethod
    def fuse(self) -> None:
        """Convert to that form in place. The module can then no longer be trained."""


class ConvChain(FusableModule):
    """A convolution with its normalization and activation, which are fused for inference."""

    fuses_batch_norm = False  # see `set_fused_batch_norm`

    def __init__(self, conv: nn.Conv2d, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if self.fuses_batch_norm and self.training:
            return sa_yolo_kernels.batch_norm_silu(self.conv(x), self.norm)  # type: ignore[arg-type]
        return self.activation(self.norm(self.conv(x)))

    def fuse(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()


def set_fused_batch_norm(model: nn.Module, is_enabled: bool) -> None:
    """Choose whether each pair of batch norm and SiLU in `model` trains through the fused Triton op."""
    for chain in model.modules():
        if isinstance(chain, ConvChain):
            is_pair = type(chain.norm) is nn.BatchNorm2d and type(chain.activation) is nn.SiLU
            chain.fuses_batch_norm = is_enabled and is_pair


class ConvUnit(ConvChain):
    """Convolution, batch norm and SiLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        activate: bool = True,
    ) -> None:
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, groups=groups, bias=False
        )
        super().__init__(conv, build_batch_norm(out_channels), nn.SiLU() if activate else nn.Identity())


class Bottleneck(nn.Module):
    """Two convolutions, added to their input if `residual`."""

    def __init__(self, channels: int, hidden_channels: int, residual: bool = True, first_kernel: int = 3) -> None:
        super().__init__()
        self.first = ConvUnit(channels, hidden_channels, first_kernel)
        self.second = ConvUnit(hidden_channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        result = self.second(self.first(x))
        return x + result if self.residual else result


class C3(nn.Module):
    """A cross-stage partial block: half of the channels pass through `units`, and half bypass them."""

    def __init__(self, in_channels: int, out_channels: int, units: Iterable[nn.Module]) -> None:
        super().__init__()
        self.enter = ConvUnit(in_channels, out_channels // 2)
        self.bypass = ConvUnit(in_channels, out_channels // 2)
        self.merge = ConvUnit(out_channels, out_channels)
        self.units = nn.Sequential(*units)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.units(self.enter(x)), self.bypass(x)], 1))


class C2f(nn.Module):
    """A chain of `units` with `hidden_channels` each, whose outputs are all concatenated and merged."""

    def __init__(self, in_channels: int, out_channels: int, hidden_channels: int, units: list[nn.Module]) -> None:
        super().__init__()
        self.enter = ConvUnit(in_channels, 2 * hidden_channels)
        self.merge = ConvUnit((2 + len(units)) * hidden_channels, out_channels)
        self.units = nn.ModuleList(units)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for unit in self.units:
            parts.append(unit(parts[-1]))
        return self.merge(torch.cat(parts, 1))


class C3k2(C2f):
    """YOLO11's stage: a C2f of bottlenecks or, if `nested`, of C3 blocks with two bottlenecks each."""

    def __init__(self, in_channels: int, out_channels: int, repeats: int, nested: bool, expansion: float = 0.5) -> None:
        hidden_channels = int(out_channels * expansion)

        def build_unit() -> nn.Module:
            if nested:
                return C3(
                    hidden_channels,
                    hidden_channels,
                    [Bottleneck(hidden_channels // 2, hidden_channels // 2) for _ in range(2)],
                )
            return Bottleneck(hidden_channels, hidden_channels // 2)

        super().__init__(in_channels, out_channels, hidden_channels, [build_unit() for _ in range(repeats)])


class SPPF(nn.Module):
    """Fast spatial pyramid pooling, which enlarges the receptive field."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = ConvUnit(channels, channels // 2)
        self.merge = ConvUnit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat(pool_pyramid(self.enter(x)), 1))
