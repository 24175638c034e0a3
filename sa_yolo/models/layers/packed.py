"""Convolutions for CPU inference, with weights prepacked for oneDNN and a fused activation."""

from functools import cache, lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.models.layers.blocks import ConvChain

_MAX_CACHED_LAYOUTS = 4  # each is a copy of the weights
_ACTIVATIONS = {"Identity": "none", "SiLU": "swish", "ReLU": "relu", "GELU": "gelu"}  # oneDNN's names, by class


class PackedConvolution(nn.Module):
    """Calls the two operators that `torch.compile` uses for frozen models, without the compilation time."""

    def __init__(self, conv: nn.Conv2d, activation: str, dtype: torch.dtype) -> None:
        super().__init__()
        assert conv.bias is not None, "only fused convolutions can be packed"
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        # oneDNN picks the layout by the input's size. Reordering can cost twenty times the convolution.
        reorder_weight = partial(
            torch.ops.mkldnn._reorder_convolution_weight, conv.weight.detach().to(dtype), *self.geometry
        )
        self.get_packed_weight = lru_cache(_MAX_CACHED_LAYOUTS)(reorder_weight)
        self.bias = conv.bias.detach().to(dtype)
        self.activation = activation
        self.algorithm = "none" if activation == "gelu" else ""  # the exact GELU, and not tanh's approximation

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise.default(
            x.to(self.bias.dtype),
            self.get_packed_weight(x.shape),
            self.bias,
            *self.geometry,
            self.activation,
            [],
            self.algorithm,
        )


def pack_convolutions(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert a fused model in place. It can then not be saved, exported or moved off the CPU."""
    if not can_pack():
        return
    for parent in list(model.modules()):
        for name, chain in list(parent.named_children()):
            if isinstance(chain, ConvChain) and (activation := _get_onednn_activation(chain.activation)):
                parent.add_module(name, PackedConvolution(chain.conv, activation, dtype))


def _get_onednn_activation(activation: nn.Module) -> str | None:
    is_exact = getattr(activation, "approximate", "none") == "none"
    return _ACTIVATIONS.get(type(activation).__name__) if is_exact else None


@cache
def can_pack() -> bool:
    """Return whether the operators work. They are private to torch, so a release may remove or change them."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        conv = nn.Conv2d(8, 8, 3, stride=2, padding=1)
        x = torch.randn(1, 8, 6, 6)
        try:
            result = PackedConvolution(conv, "swish", torch.float32)(x)
            return torch.allclose(result, functional.silu(conv(x)), atol=1e-3)
        except (AttributeError, RuntimeError, TypeError):
            return False
