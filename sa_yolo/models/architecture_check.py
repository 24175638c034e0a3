"""Detect layers that were replaced by hand and that a checkpoint would not restore.

A checkpoint holds a `ModelSpec` and a `state_dict`. A layer without parameters leaves no trace in either, so a model in
which one was replaced would reload, without an error, as the original architecture.
"""

from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import type_before_parametrizations

from sa_yolo.core.errors import UserError
from sa_yolo_kernels import SimAMWS

_ATTENTION_PREFIXES = ("backbone.attention.", "neck.attention.")
# The child that holds the original module under torch.compile, activation checkpointing and FSDP.
_WRAPPED_CHILD_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class LayerSignature(NamedTuple):
    """What a `state_dict` does not record about a layer."""

    layer_class: type
    arguments: str = ""

    def __str__(self) -> str:
        return f"{self.layer_class.__name__}({self.arguments})"


def record_layer_signatures(model: nn.Module) -> dict[str, LayerSignature]:
    """Return the signature of each attention module, and of each leaf module without state, by its path in `model`."""
    return {
        path: _get_signature(layer)
        for path, layer in model.named_modules()
        if (path.startswith(_ATTENTION_PREFIXES) and path.count(".") == 2) or _is_stateless_leaf(layer)
    }


def require_unmodified_architecture(model: nn.Module) -> None:
    """Raise a UserError if an attention module or a parameter-free layer differs from what `build_model` created.

    Synchronized batch norm, pruning, parametrizations, torch.compile and hooks are accepted. A fused model is not.
    """
    expected_signatures: dict[str, LayerSignature] = getattr(model, "layer_signatures", {})
    for path, expected in expected_signatures.items():
        layer = _find_layer(model, path)
        actual = None if layer is None else _get_signature(layer)
        if actual != expected:
            raise UserError(
                f"The layer {path} was changed by hand from {expected} to {actual}. A checkpoint stores only the "
                "architecture's settings and weights, so it would reload with the original layer. To use a custom "
                "attention module, call sa_yolo.register_attention(name, factory) and set attention=name. To remove, "
                "move or configure attention, set attention='none', placement, grid or lam."
            )


def _is_stateless_leaf(layer: nn.Module) -> bool:
    return not [*layer.children(), *layer.parameters(), *layer.buffers()]


def _find_layer(model: nn.Module, path: str) -> nn.Module | None:
    layer = _unwrap_module(model)
    for name in path.split("."):
        child = layer._modules.get(name)
        if child is None:
            return None
        layer = _unwrap_module(child)
    return layer


def _unwrap_module(module: nn.Module) -> nn.Module:
    for name in _WRAPPED_CHILD_NAMES:
        if (child := module._modules.get(name)) is not None:
            return _unwrap_module(child)
    return module


def _get_signature(layer: nn.Module) -> LayerSignature:
    layer = _unwrap_module(layer)
    if isinstance(layer, _BatchNorm):  # synchronized or not
        return LayerSignature(_BatchNorm)
    arguments = f"grid={layer.grid}, lam={layer.lam}" if isinstance(layer, SimAMWS) else ""
    return LayerSignature(type_before_parametrizations(layer), arguments)
