"""Convert an Ultralytics YOLO11 or YOLOv8 `.pt` file, without importing Ultralytics or running the file's code.

Such a file is a pickled tree of objects. Each class that it names is replaced by a stub that only stores
attributes. The tree's convolutions are in the same order as those of sa_yolo's model.
"""

import math
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sa_yolo.config.model_spec import YOLO_SCALES, ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import MAX_STRIDE
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.models.checkpoint import Checkpoint, require_torch_file
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.factory import build_from_spec

_EXPECTED_GLOBALS = re.compile(
    r"(ultralytics|torch\.nn\.modules)\.[\w.]+|pathlib(\._local)?\.\w*Path|argparse\.Namespace|types\.SimpleNamespace"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
)
_BACKBONE = "Conv Conv {block} Conv {block} Conv {block} Conv {block} SPPF"
_NECK = "Upsample Concat {block} Upsample Concat {block} Conv Concat {block} Conv Concat {block} Detect"
# For each family: its layer types, and the input indices of each layer that has several inputs.
_LAYOUTS = {
    "yolo11": (
        f"{_BACKBONE} C2PSA {_NECK}".format(block="C3k2").split(),
        {12: [-1, 6], 15: [-1, 4], 18: [-1, 13], 21: [-1, 10], 23: [16, 19, 22]},
    ),
    "yolov8": (
        f"{_BACKBONE} {_NECK}".format(block="C2f").split(),
        {11: [-1, 6], 14: [-1, 4], 17: [-1, 12], 20: [-1, 9], 22: [15, 18, 21]},
    ),
}
_SUPPORTED_LAYER_TYPES = (
    "DetectionModel Sequential ModuleList Conv2d BatchNorm2d SiLU Identity MaxPool2d "
    "Bottleneck C3k PSABlock Attention DWConv DFL"
)
_DEFAULT_IMAGE_SIZE = 640


class _ClassStub:
    def __init__(self, *arguments: Any) -> None:
        """Accept any arguments that the file passes to the stubbed class or function."""

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def is_ultralytics_file(path: Path) -> bool:
    return any(name.startswith("ultralytics.") for name in _list_pickle_globals(path))


def import_weights(path: str | os.PathLike[str]) -> Checkpoint:
    """Read an Ultralytics `.pt` file as a checkpoint, which `save_weights` can write."""
    path = Path(path)
    content = _load_with_stubs(path)
    try:
        model = content.get("ema") or content["model"]
        names = model.names
        class_names = [str(names[index]) for index in range(len(names))]
        converted = _convert_model(model, len(class_names))
        size = (content.get("train_args") or {}).get("imgsz") or _DEFAULT_IMAGE_SIZE
        long_side = max(size) if isinstance(size, list | tuple) else size
        size = max(2, math.ceil(int(long_side) / MAX_STRIDE)) * MAX_STRIDE
    except _ArchitectureMismatchError as mismatch:
        raise UserError(f"{path} is not a plain YOLO11 or YOLOv8 detection model: {mismatch}.") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UserError(f"{path} does not hold an Ultralytics model. Give a file such as yolo11s.pt.") from None
    if len(set(class_names)) < len(class_names):
        raise UserError(f"{path} has duplicate class names, and sa_yolo identifies classes by name.")
    return Checkpoint(
        path, ModelMetadata(converted.spec.as_dict(), class_names, size, padding="tight"), converted.state_dict()
    )


class _ArchitectureMismatchError(Exception):
    pass


def _list_pickle_globals(path: Path) -> list[str]:
    require_torch_file(path)
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (pickle.UnpicklingError, RuntimeError, ValueError, LookupError, EOFError):
        raise UserError(f"{path} is not a PyTorch weights file, or is damaged.") from None


def _load_with_stubs(path: Path) -> Any:
    names = _list_pickle_globals(path)
    unexpected = sorted(name for name in names if not _EXPECTED_GLOBALS.fullmatch(name))
    if unexpected:
        raise UserError(
            f"{path} refers to {', '.join(unexpected[:3])}, as no plain YOLO11 or YOLOv8 file does. It was not loaded."
        )
    stubs: list[Any] = [(type(name.rpartition(".")[2], (_ClassStub,), {}), name) for name in names]
    try:
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, TypeError, LookupError, EOFError):
        raise UserError(f"{path} is damaged, or holds more than weights and plain values.") from None


def _get_type_name(module: Any) -> str:
    return type(module).__name__


def _walk_modules(module: Any) -> Iterator[Any]:
    """Yield modules in pre-order. A shared activation appears at each of its uses."""
    yield module
    for child in module._modules.values():
        if child is not None:
            yield from _walk_modules(child)


def _compute_signature(modules: list[Any]) -> list[tuple[Any, ...]]:
    """Return the hyperparameters and weight shapes that determine the output of `modules`."""
    signature: list[tuple[Any, ...]] = []
    for module in modules:
        if _get_type_name(module) == "Conv2d":
            shapes = [tuple(tensor.shape) for tensor in module._parameters.values() if tensor is not None]
            signature.append((shapes, *(tuple(getattr(module, key)) for key in ("stride", "padding", "dilation"))))
        elif _get_type_name(module) in ("BatchNorm2d", "SiLU"):
            signature.append((_get_type_name(module), getattr(module, "eps", None)))
        elif _get_type_name(module) == "Bottleneck":
            signature.append(("shortcut", bool(module.residual if isinstance(module, nn.Module) else module.add)))
    return signature


def _convert_model(model: Any, class_count: int) -> DetectionModel:
    layers = list(model._modules["model"]._modules.values())
    family = next(
        (name for name, (type_names, _) in _LAYOUTS.items() if type_names == list(map(_get_type_name, layers))), None
    )
    if family is None:
        raise _ArchitectureMismatchError(f"it has other layers ({len(layers)}, ending in {_get_type_name(layers[-1])})")
    type_names, extra_inputs = _LAYOUTS[family]
    if any(layer.f != extra_inputs.get(index, -1) for index, layer in enumerate(layers)):
        raise _ArchitectureMismatchError("its layers are wired differently")
    all_modules = list(_walk_modules(model))
    unexpected_types = sorted(
        {_get_type_name(module) for module in all_modules} - {*type_names, *_SUPPORTED_LAYER_TYPES.split()}
    )
    if unexpected_types:
        raise _ArchitectureMismatchError(f"it contains {', '.join(unexpected_types)}")
    for module in all_modules:
        lacks_shortcut = _get_type_name(module) == "PSABlock" and not module.add
        has_other_pool = _get_type_name(module) == "MaxPool2d" and module.kernel_size != 5
        if lacks_shortcut or has_other_pool:
            raise _ArchitectureMismatchError(f"its {_get_type_name(module)} is set up differently")
    frozen_bins = [part for module in all_modules if _get_type_name(module) == "DFL" for part in _walk_modules(module)]
    source_modules = [module for module in all_modules if module not in frozen_bins]
    if not any(_get_type_name(module) == "BatchNorm2d" for module in source_modules):
        raise _ArchitectureMismatchError("its batch norms have been fused away; give the file that training wrote")

    for scale in YOLO_SCALES[family]:
        with torch.device("meta"):
            candidate = build_from_spec(ModelSpec(family, scale), class_count)
        if _compute_signature(list(_walk_modules(candidate))) == _compute_signature(source_modules):
            converted = build_from_spec(candidate.spec, class_count)
            _copy_weights(converted, source_modules)
            return converted
    raise _ArchitectureMismatchError("its layers fit none of the scales n, s, m, l and x")


@torch.no_grad()
def _copy_weights(model: nn.Module, source_modules: list[Any]) -> None:
    def filter_weighted_layers(modules: Any) -> list[Any]:
        return [module for module in modules if _get_type_name(module) in ("Conv2d", "BatchNorm2d")]

    for target, source in zip(
        filter_weighted_layers(_walk_modules(model)), filter_weighted_layers(source_modules), strict=True
    ):
        tensors: dict[str, Tensor] = source._parameters | source._buffers
        for name, tensor in target.state_dict().items():
            tensor.copy_(tensors[name].reshape(tensor.shape))
