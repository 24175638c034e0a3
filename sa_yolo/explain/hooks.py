"""Capture the feature maps of a model's layers with forward hooks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.heads.anchor_based import AnchorHead, AnchorOutputLayer
from sa_yolo.models.heads.anchor_free import AnchorFreeHead


def find_feature_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers by name, except those whose 4-D outputs are not (batch, channels, height, width)."""
    excluded = {model}
    for module in model.modules():
        if isinstance(module, AnchorFreeHead | AnchorHead | AnchorOutputLayer):  # these output one row for each point
            excluded.add(module)
        elif isinstance(module, TimmFeatures):  # other layers of timm's may have their channels last
            excluded.update(inner for inner in module.model.modules() if not isinstance(inner, nn.Conv2d))
    return {name: module for name, module in model.named_modules() if module not in excluded}


@contextmanager
def capture_feature_maps(layers: Mapping[str, nn.Module], inputs: bool = False) -> Iterator[dict[str, list[Tensor]]]:
    """Record each single-image feature map that `layers` output (or, with `inputs`, receive) within the block."""
    captured: dict[str, list[Tensor]] = {name: [] for name in layers}

    def create_hook(feature_maps: list[Tensor]) -> Any:
        def record_value(value: Any) -> Any:
            if not _is_feature_map(value):
                return value
            feature_maps.append(value)
            return value.clone()  # the next layer may work in place

        if inputs:
            return lambda layer, arguments: tree_map(record_value, arguments)
        return lambda layer, arguments, output: tree_map(record_value, output)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            register = layer.register_forward_pre_hook if inputs else layer.register_forward_hook
            hooks.enter_context(register(create_hook(captured[name])))
        yield captured


def _is_feature_map(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and len(value) == 1


def format_shapes(feature_maps: Sequence[Tensor]) -> str:
    """Format each feature map's channels, height and width, such as "64 x 16 x 16"."""
    return ", ".join(" x ".join(map(str, feature_map.shape[1:])) for feature_map in feature_maps)
