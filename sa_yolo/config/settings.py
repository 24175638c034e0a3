"""Every setting of training and evaluation, declared once with its default. Importing this needs no torch.

The command line's flags, the keys of a YAML config and the arguments of the Python API are all these fields.
"""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass
from typing import Any, Literal, get_args, get_origin

from sa_yolo.config.model_spec import DEFAULT_ARCH, ModelSpec
from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.core.letterbox import Padding, check_image_size, check_tile_size

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Field metadata for a machine-specific setting that does not affect the result. Checkpoints omit it, and it may change
# during a study.
MACHINE = {"machine": True}
# Field metadata for a path. It is made absolute, so that a run can be resumed from any working directory.
PATH = {"path": True}
# Field metadata for a name or a path. The value is a path if that path exists.
NAME_OR_PATH = {"name_or_path": True}

# The Trainer defaults that differ from Lightning's.
TRAINER_DEFAULTS = {
    "devices": 1,
    "gradient_clip_val": 10.0,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@dataclass(frozen=True)
class Optimization:
    """The optimizer, the learning rate schedule and the exponential moving average (EMA) of the weights.

    Args:
        optimizer: muon, adamw, or sgd with Nesterov momentum. By default Muon for a new YOLO, else AdamW.
        learning_rate: The peak learning rate, for gradients that are summed over the images of a step. The default
            depends on the optimizer and the architecture.
        final_rate: The learning rate decays linearly to this fraction of the peak.
        momentum: SGD's and Muon's momentum, and AdamW's first beta.
        weight_decay: The weight decay of convolution weights. Other parameters have none.
        warmup_epochs: The learning rate rises from 0 over this many epochs, at most a fifth of the run.
        warmup_momentum: SGD's momentum at the start of the warmup.
        warmup_bias_rate: The biases' learning rate at the start of the warmup.
        ema_decay: The decay of the EMA, which is what is validated and saved.
        ema_ramp_steps: The EMA decay rises from 0 with this time constant.
        fresh_norm_steps: Until this step, batch norm statistics are recalibrated before each validation.
        backbone_rate: The learning rate multiplier of a pretrained backbone.
        freeze_general: Freezes the earliest layers and the large depthwise filters of a pretrained timm backbone.
        usual_epochs: The default number of epochs. Unlike --epochs, it allows a small dataset to be repeated.
    """

    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    learning_rate: float | None = None
    final_rate: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.05
    warmup_epochs: float = 3.0
    warmup_momentum: float = 0.8
    warmup_bias_rate: float = 0.0
    ema_decay: float = 0.9999
    ema_ramp_steps: int = 2000
    fresh_norm_steps: int = 300
    backbone_rate: float = 0.1
    freeze_general: bool = True
    usual_epochs: int = 100

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name in ("momentum", "warmup_momentum", "ema_decay") else math.inf
            if isinstance(value, int | float) and not 0 <= value < limit:
                raise UserError(f"model.optimization.{name} must be at least 0 and below {limit}, got {value}.")


@dataclass(frozen=True)
class LossGains:
    """The loss weights. By default, those published for the family.

    Args:
        box: The box loss.
        cls: The cross-entropy of class scores.
        dfl: The distribution focal loss of YOLOv8 and YOLO11.
        obj: The objectness loss of YOLOv5, YOLOv7 and Faster R-CNN.
        mask: The mask loss.
    """

    box: float | None = None
    cls: float | None = None
    dfl: float | None = None
    obj: float | None = None
    mask: float | None = None


def _create_default_transforms() -> list[dict[str, Any]]:
    return [
        {"name": "HueSaturationValue", "hue_shift_limit": 3, "sat_shift_limit": 30, "val_shift_limit": 40, "p": 1.0},
        {"name": "HorizontalFlip", "p": 0.5},
    ]


@dataclass(frozen=True)
class Augmentation:
    """The augmentation of training images.

    Args:
        mosaic: The probability that a sample is a mosaic of four images.
        plain_epochs: Mosaic is disabled for this many final epochs, at most a fifth of the run.
        scale: Images are scaled by a factor from 1 - scale to 1 + scale.
        shift: Images are translated by up to this fraction of the input size.
        transforms: albumentations transforms, each given by its `name` and its arguments.
        focus: Each image of a mosaic is scaled independently, and cropped around one of its boxes.
        square: Training inputs are square, instead of having the images' aspect ratio.
        turn: The probability that an image is transposed.
        keep_colours: Omits ChannelShuffle and ToGray from `transforms`. By default, if only colour separates classes.
    """

    mosaic: float = 1.0
    plain_epochs: int = 10
    scale: float = 0.25
    shift: float = 0.1
    transforms: list[dict[str, Any]] = field(default_factory=_create_default_transforms)
    focus: bool = True
    square: bool = False
    turn: float = 0.0
    keep_colours: bool | None = None

    def __post_init__(self) -> None:
        for name in ("mosaic", "shift", "turn"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"data.augmentation.{name} must be from 0 to 1, got {getattr(self, name)}.")
        if not (0 <= self.scale < 1 and self.plain_epochs >= 0):
            raise UserError(
                "data.augmentation requires 0 <= scale < 1 and plain_epochs >= 0, "
                f"got scale={self.scale} and plain_epochs={self.plain_epochs}."
            )


# `ModelSpec` declares these. Here each may be None, which keeps the value of the named architecture.
_SPEC_FIELDS = [setting for setting in fields(ModelSpec) if setting.name not in ("family", "scale", "masks")]
_SpecChanges: Any = make_dataclass(
    "SpecChanges",
    [
        (setting.name, (list[str] if get_origin(setting.type) is tuple else setting.type) | None, None)  # type: ignore[operator]
        for setting in _SPEC_FIELDS
    ],
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(_SpecChanges):
    """The detector's architecture, initialization and training.

    Args:
        arch: Such as yolo11n, sa-yolo11s, yolov5s-p2-asff-edam, yolov7, yolov8m, ssd or faster-rcnn.
        init: Initializes the weights, and by default the architecture, from this checkpoint or Ultralytics .pt file.
        pretrained: The pretrained backbone weights: auto, none, a timm model name, or a directory.
        teacher: The teacher for knowledge distillation: a checkpoint, dinov2, another timm name, a directory, or none.
        optimization: The optimizer, the learning rate schedule and the EMA.
        gains: The loss weights.
        small_boxes: Adapts the label assignment and loss of YOLO11 and YOLOv8 to boxes of a few pixels.
        second_look: Test-time augmentation (TTA) at a larger scale, three times as slow. By default the checkpoint's.
        alarm_recall: The target recall, such as 0.9, for fitting each class's confidence threshold on val.
        max_detections: The maximum number of detections for one image or tile.
        backend: What runs SimAMWS and batch norm with SiLU. `auto` is Triton on a GPU where it passes its self-test.
        compile: Trains through torch.compile, which takes minutes to start and needs a C++ compiler.
        cuda_graphs: Replays training steps and inference as CUDA graphs. `auto` does where they pass their self-test.
    """

    arch: str | None = None
    masks: bool | Literal["auto"] = "auto"
    init: str | None = field(default=None, metadata=PATH)
    pretrained: str = field(default="auto", metadata=NAME_OR_PATH)
    teacher: str | None = field(default=None, metadata=NAME_OR_PATH)
    optimization: Optimization = field(default_factory=Optimization)
    gains: LossGains = field(default_factory=LossGains)
    small_boxes: bool = True
    second_look: bool | None = None
    alarm_recall: float | None = None
    max_detections: int = MAX_DETECTIONS
    backend: Literal["auto", "triton", "torch"] = field(default="auto", metadata=MACHINE)
    compile: bool = field(default=False, metadata=MACHINE)
    cuda_graphs: bool | Literal["auto"] = field(default="auto", metadata=MACHINE)

    def __post_init__(self) -> None:
        _normalize_fields(self)
        if self.alarm_recall is not None and not 0 < self.alarm_recall <= 1:
            raise UserError(f"model.alarm_recall must be above 0 and at most 1, such as 0.9, got {self.alarm_recall}.")
        for name, value in (("cuda_graphs", self.cuda_graphs), ("masks", self.masks)):
            if value != "auto" and not isinstance(value, bool):
                raise UserError(f"model.{name} must be True, False or 'auto', got {value!r}.")
        if self.max_detections < 1:
            raise UserError(f"model.max_detections must be 1 or more, got {self.max_detections}.")
        if self.arch is not None:
            self.build_spec()  # rejects an invalid name before any data is read

    @property
    def selects_network(self) -> bool:
        """Whether any setting specifies the architecture or the source of its initial weights."""
        names = ("arch", "init", "teacher", *(setting.name for setting in _SPEC_FIELDS))
        return self.pretrained != "auto" or any(getattr(self, name) is not None for name in names)

    def build_spec(self, weights_spec: ModelSpec | None = None) -> ModelSpec:
        """Return the spec of `arch`, else `weights_spec`, else the default, with the overriding fields applied."""
        base_spec = weights_spec if self.arch is None and weights_spec else ModelSpec.named(self.arch or DEFAULT_ARCH)
        if weights_spec and base_spec.is_yolo:  # `arch` does not specify the backbone
            base_spec = base_spec.changed(backbone=weights_spec.backbone)
        changes = {setting.name: getattr(self, setting.name) for setting in _SPEC_FIELDS}
        inherits_masks = bool(weights_spec and weights_spec.masks and base_spec.supports_masks)
        return base_spec.changed(**changes, masks=inherits_masks if self.masks == "auto" else self.masks)


# The command line takes its help from docstrings, and that of the architecture's fields is in `ModelSpec`'s.
_SPEC_HELP = str(ModelSpec.__doc__).partition("Args:")[2].partition("Example:")[0]
ModelSettings.__doc__ = str(ModelSettings.__doc__).rstrip() + _SPEC_HELP


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The dataset, and its preprocessing into input images.

    Args:
        path: The dataset's directory or zip file. Several are merged by class name.
        format: The label format, required only if the directory contains more than one.
        rename: New class names, by old name. Classes with the same new name are merged, and an empty name drops one.
        equipment: A class that is not a defect, such as insulator, or `none`. Reports count it, and list the defects
            on it. By default, a class with an equipment name whose boxes contain other classes' boxes.
        image_size: The long side of the input images, a multiple of 32. By default it is derived from the box sizes.
        padding: The letterbox padding for evaluation and prediction: `square`, or `tight`, the default for a YOLO.
        batch_size: The number of images in a batch, on each device.
        repeats: The number of passes over the dataset in an epoch. By default 1, or more for a small dataset if the
            run length is not given.
        balance_sets: Oversamples the smaller of merged datasets. By default, when fine-tuning.
        workers: Loader workers for each device: processes on Linux, threads elsewhere. By default up to 8.
        synthetic_scenes: Without a path, generates this many synthetic scenes as the dataset.
        split_ratios: The train, val and test ratios, for a dataset that has no val split.
        keep_leaks: Evaluates a published split unchanged, including images affected by data leakage.
        keep_overlaps: Evaluates crops and consecutive frames of training images. Near-duplicates stay excluded.
        class_weighted_sampling: Oversamples images with rare or low-AP classes, and never samples those without boxes.
        tile: Trains on crops as well as whole images, and evaluates in overlapping tiles. By default, for tiny boxes.
        tile_size: A tile's side in the original image's pixels; by default the image size.
        negatives: A directory of defect-free images, for training and for counting false positives.
        via_negatives: Uses VIA images that have no region as defect-free images. By default they are skipped.
        unlabelled: A directory of unlabelled images, for knowledge distillation.
        augmentation: The augmentation of training images.
    """

    path: str | list[str] | None = field(default=None, metadata=PATH)
    format: str | None = None
    rename: dict[str, str] | None = None
    equipment: str | list[str] | None = None
    image_size: int | None = None
    padding: Padding | None = None
    batch_size: int = 8
    repeats: int | None = None
    balance_sets: bool | None = None
    workers: int | None = field(default=None, metadata=MACHINE)
    synthetic_scenes: int | None = None
    split_ratios: tuple[float, float, float] = (8, 1, 1)
    keep_leaks: bool = False
    keep_overlaps: bool = False
    class_weighted_sampling: bool = False
    tile: bool | None = None
    tile_size: int | None = None
    negatives: str | None = field(default=None, metadata=PATH)
    via_negatives: bool = False
    unlabelled: str | None = field(default=None, metadata=PATH)
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        _normalize_fields(self)
        if self.image_size is not None:
            check_image_size(self.image_size, "data.image_size")
        check_tile_size(self.tile_size)
        if self.batch_size < 1 or (self.workers or 0) < 0:
            raise UserError(
                f"data.batch_size must be >= 1 and data.workers >= 0, got {self.batch_size} and {self.workers}."
            )
        if self.repeats is not None and self.repeats < 1:
            raise UserError(f"data.repeats must be 1 or more, got {self.repeats}.")
        train, val, test = self.split_ratios
        object.__setattr__(self, "split_ratios", (train, val, test))  # YAML gives a list
        if min(self.split_ratios[:2]) <= 0 or self.split_ratios[2] < 0:
            raise UserError(f"data.split_ratios requires train > 0, val > 0 and test >= 0, got {self.split_ratios}.")


@dataclass(frozen=True)
class WandbSettings:
    """Logging to Weights & Biases, in addition to the files in the run directory.

    Args:
        project: The W&B project. Setting it enables logging.
        entity: The team, if not the login's default.
        name: The run's name; by default its directory's.
        group: The W&B group. A study sets it to its directory's name.
        variant: The study variant that the run belongs to.
        photos: Whether a few images, with their boxes, are uploaded.
        checkpoint: Whether the best checkpoint is uploaded.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    variant: str | None = None
    photos: bool = True
    checkpoint: bool = True


@dataclass(frozen=True)
class Settings:
    """All settings of a run, in the structure of its `config.yaml`."""

    seed_everything: int = 0
    trainer: dict[str, Any] = field(default_factory=TRAINER_DEFAULTS.copy)  # the arguments of Lightning's Trainer
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    out: str | None = None  # the output directory. It is not stored, so that a stored config starts a new run

    def __post_init__(self) -> None:
        _normalize_fields(self)
        if not 0 <= self.seed_everything < 2**32:
            raise UserError(f"--seed_everything must be from 0 to 2^32 - 1, got {self.seed_everything}.")

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as plain values, which YAML, JSON and a checkpoint can hold."""
        plain = asdict(self)
        del plain["out"]
        plain["data"]["split_ratios"] = list(self.data.split_ratios)
        return plain


def build_settings[Group](settings_class: type[Group], /, **values: Any) -> Group:
    """Instantiate `settings_class`. Raise a UserError, with the nearest field name, for an unknown name."""
    names = [setting.name for setting in fields(settings_class)]  # type: ignore[arg-type]
    for name in values:
        if name not in names:
            raise UserError(
                f"There is no setting {name!r} in {settings_class.__name__}.{format_suggestion(name, names)}"
            )
    types = {setting.name: setting.type for setting in fields(settings_class)}  # type: ignore[arg-type]
    return settings_class(**{name: _parse_quoted_scalar(name, value, types[name]) for name, value in values.items()})


def _parse_quoted_scalar(name: str, value: Any, annotation: Any) -> Any:
    """Convert a quoted number or boolean, as the command line's parser does. Any other value is returned unchanged."""
    options = get_args(annotation) or (annotation,)
    scalar_types = [option for option in options if option in (bool, int, float)]
    if not isinstance(value, str) or not scalar_types or any(value in get_args(option) for option in options):
        return value
    with suppress(ValueError, KeyError):
        return {"true": True, "false": False}[value.lower()] if scalar_types[0] is bool else scalar_types[0](value)
    raise UserError(f"The setting {name} expects {scalar_types[0].__name__}, got {value!r}.")


def list_marked_fields(settings_class: type, mark: Mapping[str, bool]) -> list[str]:
    """Return the names of the fields whose metadata includes `mark`, such as `MACHINE`."""
    return [setting.name for setting in fields(settings_class) if mark.items() <= setting.metadata.items()]


def flatten_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return nested settings with dotted keys, such as `model.optimization.momentum`."""
    if not isinstance(settings, dict):
        raise UserError(f"options are written as in {{model.grid: 2}}, not as {settings!r}.")
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value and key != "rename":  # its keys are class names
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _normalize_fields(settings: Any) -> None:
    """Convert mappings to nested settings, and path-like values to absolute paths, during construction."""
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if isinstance(setting.type, type) and is_dataclass(setting.type) and isinstance(value, Mapping):
            object.__setattr__(settings, setting.name, build_settings(setting.type, **value))
        elif setting.name in list_marked_fields(type(settings), PATH) and value is not None:
            paths = [os.path.abspath(os.path.expanduser(path)) for path in ensure_list(value)]
            object.__setattr__(settings, setting.name, paths[0] if len(paths) == 1 else paths)
        elif setting.name in list_marked_fields(type(settings), NAME_OR_PATH) and value not in (None, "auto", "none"):
            path = os.path.abspath(os.path.expanduser(value))
            object.__setattr__(settings, setting.name, path if os.path.exists(path) else os.fspath(value))


def ensure_list(value: Any) -> list[Any]:
    """Return None, a single value or a sequence as a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]
