"""The attention modules of the SA-YOLOv11s paper's table 2. Each keeps its input's shape."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.registry import ATTENTION_REGISTRY
from sa_yolo.core.errors import UserError
from sa_yolo.models.layers.blocks import build_batch_norm
from sa_yolo_kernels import Backend, SimAMWS

_PROBE_SIZE = (24, 32)  # the height and width of the input that checks a custom module's output shape


class SpatialAttention(nn.Module):
    """From CBAM (Woo et al., 2018): one gate for each pixel, from the channel-wise mean and maximum around it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.conv(summary).sigmoid()


class EfficientChannelAttention(nn.Module):
    """ECA (Wang et al., 2020): one gate for each channel, from the means of its neighbouring channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        kernel_size = int((math.log2(channels) + 1) / 2) | 1  # made odd
        self.conv = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3))[:, None]
        gates = self.conv(means).sigmoid()
        return x * gates[:, 0, :, None, None]


class CoordinateAttention(nn.Module):
    """Hou et al., 2021: for each channel, one gate for each row and one for each column."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // 32)
        self.squeeze = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), build_batch_norm(hidden_channels), nn.Hardswish()
        )
        self.rows = nn.Conv2d(hidden_channels, channels, 1)
        self.columns = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]
        rows, columns = self.squeeze(means).split(list(x.shape[2:]), 2)
        return x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid().transpose(2, 3)


class NonLocalBlock(nn.Module):
    """Wang et al., 2018, as an embedded Gaussian at half the width with 2x2 pooled keys. It starts as an identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels // 2, 1)
        self.key = nn.Conv2d(channels, channels // 2, 1)
        self.value = nn.Conv2d(channels, channels // 2, 1)
        self.project = nn.Conv2d(channels // 2, channels, 1, bias=False)
        self.norm = build_batch_norm(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        query = _flatten_to_tokens(self.query(x))
        key = _flatten_to_tokens(functional.max_pool2d(self.key(x), 2))
        value = _flatten_to_tokens(functional.max_pool2d(self.value(x), 2))
        attended = functional.scaled_dot_product_attention(query, key, value, scale=1.0)[:, 0]
        attended = attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return x + self.norm(self.project(attended))


def _flatten_to_tokens(x: Tensor) -> Tensor:
    """Reshape a feature map to (batch, 1 head, tokens, channels)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)[:, None].contiguous()


# Each takes a feature map's channel count, the spec, and SimAMWS's backend.
ATTENTION_FACTORIES: dict[str, Callable[[int, ModelSpec, Backend], nn.Module]] = {
    "none": lambda channels, spec, backend: nn.Identity(),
    "simamws": lambda channels, spec, backend: SimAMWS(spec.grid, spec.lam, backend),
    "spatial": lambda channels, spec, backend: SpatialAttention(channels),
    "eca": lambda channels, spec, backend: EfficientChannelAttention(channels),
    "coordinate": lambda channels, spec, backend: CoordinateAttention(channels),
    "non-local": lambda channels, spec, backend: NonLocalBlock(channels),
}


def build_attention_layers(
    level_channels: dict[int, int], spec: ModelSpec, backend: Backend, prefix: str = ""
) -> nn.ModuleDict:
    """Build the spec's attention for each level that `spec.placement` names with `prefix`, and else an identity."""
    layers = nn.ModuleDict()
    for level, channels in level_channels.items():
        name = spec.attention if f"{prefix}p{level}" in spec.placement else "none"
        layers[f"p{level}"] = (
            ATTENTION_FACTORIES[name](channels, spec, backend)
            if name in ATTENTION_FACTORIES
            else _build_custom_attention(name, channels)
        )
    return layers


def _build_custom_attention(name: str, channels: int) -> nn.Module:
    module = ATTENTION_REGISTRY.load_custom(name)(channels)
    if not isinstance(module, nn.Module):
        raise UserError(f"The attention factory {name!r} must return an nn.Module, got {type(module).__name__}.")
    _require_same_shape(name, module, (1, channels, *_PROBE_SIZE))
    return module


@torch.no_grad()
def _require_same_shape(name: str, module: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Probe a copy of `module`, so that neither its state nor the random number generator changes."""
    try:
        with torch.random.fork_rng([]):
            output = copy.deepcopy(module).eval()(torch.ones(input_shape))
    except Exception:  # it may run only on a GPU; a real error recurs, with its traceback, in the first forward pass
        return
    if not isinstance(output, Tensor) or output.shape != input_shape:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"The attention module {name!r} must return a tensor of its input's shape {input_shape}, got {actual}. "
            "If it computes a gate, return the input multiplied by that gate."
        )
