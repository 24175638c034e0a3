"""Initialize a model from the weights of another, whose classes or attention may differ."""

from pathlib import Path

import torch

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.heads.anchor_based import ANCHORS_PER_CELL
from sa_yolo.models.ultralytics_import import import_weights, is_ultralytics_file

_MAX_LISTED_NAMES = 5


def read_weights(path: Path) -> Checkpoint:
    """Read an sa_yolo checkpoint or an Ultralytics `.pt` file."""
    return import_weights(path) if is_ultralytics_file(path) else read_checkpoint(path)


@torch.no_grad()
def transfer_weights(source: Checkpoint, model: DetectionModel, class_names: list[str]) -> str:
    """Copy the compatible weights, and return a summary. Output rows are matched by class name."""
    _require_same_architecture(source, model.spec)
    state = model.state_dict()
    source_names = source.metadata.class_names
    skipped_modules = {
        _get_load_unit(name)
        for name, tensor in state.items()
        if not _is_compatible(name, tensor, source.weights.get(name))
    }
    loaded = [name for name in state if _get_load_unit(name) not in skipped_modules]

    copied_count = 0
    for name in loaded:
        tensor = state[name]
        if _has_class_rows(name):
            source_rows = _list_row_keys(name, source_names)
            for row, row_key in enumerate(_list_row_keys(name, class_names)):
                if row_key in source_rows:
                    copied_count += tensor[row].copy_(source.weights[name][source_rows.index(row_key)]).numel()
        else:
            copied_count += tensor.copy_(source.weights[name]).numel()

    loaded_fraction = copied_count / sum(tensor.numel() for tensor in state.values())
    parts = dict.fromkeys(_get_component_name(name) for name in loaded if name != "head.bins")
    lines = [f"Loaded {loaded_fraction:.2%} of the weights from {source.path}: {', '.join(parts)}."]
    if skipped_modules:
        skipped_parts = sorted({".".join(unit.split(".")[:3]) for unit in skipped_modules})
        lines.append(f"Not loaded, because they are new or have another width: {', '.join(skipped_parts)}.")
    new_classes = [name for name in class_names if name not in source_names]
    if new_classes and any(map(_has_class_rows, loaded)):
        lines.append(f"Not loaded: the last layer for the new classes {_format_names(new_classes)}.")
    dropped_classes = [name for name in source_names if name not in class_names]
    if dropped_classes:
        lines.append(
            f"The new model will no longer find {_format_names(dropped_classes)}, which this dataset lacks. To keep a "
            "class, add images of it as another --data.path, or match its name with --data.rename."
        )
    source_spec, target_spec = source.spec, model.spec
    if (source_spec.attention, source_spec.placement, source_spec.grid) != (
        target_spec.attention,
        target_spec.placement,
        target_spec.grid,
    ):
        lines.append(f"Attention changes from {source_spec.attention} to {target_spec.attention}.")
    return "\n".join(lines)


def _require_same_architecture(source: Checkpoint, target_spec: ModelSpec) -> None:
    source_spec = source.spec
    if (source_spec.family, source_spec.scale) != (target_spec.family, target_spec.scale):
        raise UserError(
            f"--model.init {source.path} is a {source_spec.family}{source_spec.scale}, and its weights do not fit "
            f"{target_spec.family}{target_spec.scale}. Give --model.arch the same scale, or leave it out."
        )
    if source_spec.backbone != target_spec.backbone:
        raise UserError(
            f"--model.init {source.path} has the backbone {source_spec.backbone}, and its weights do not fit "
            f"{target_spec.backbone}. Set --model.backbone {source_spec.backbone}, or omit the config that sets it."
        )


def _format_names(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"{shown} and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else shown


def _has_class_rows(name: str) -> bool:
    """Return whether `name` is a weight of a YOLO head's output layer, with a row for each class."""
    return name.startswith(("head.classes.", "head.outputs.")) and (".output." in name or name.endswith(".gain"))


def _list_row_keys(name: str, class_names: list[str]) -> list[tuple[int, int | str]]:
    """Return each row's (anchor index, class name). A box or objectness row has its index instead of a name."""
    if name.startswith("head.classes."):
        return [(0, class_name) for class_name in class_names]
    outputs: list[int | str] = [*range(5), *class_names]
    return [(anchor, output) for anchor in range(ANCHORS_PER_CELL) for output in outputs]


def _is_compatible(name: str, tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None:
        return False
    if _has_class_rows(name):
        return tensor.shape[1:] == other.shape[1:]
    return tensor.shape == other.shape


def _get_load_unit(name: str) -> str:
    """Return the module that is loaded completely or not at all: a level's class tower, or else a single layer."""
    if name.startswith("head.classes."):
        return ".".join(name.split(".")[:3])
    return name.rpartition(".")[0]


def _get_component_name(name: str) -> str:
    depth = 2 if name.startswith("head.") else 1
    return ".".join(name.split(".")[:depth])
