"""Build a randomly initialized model from an architecture name or a spec."""

from typing import Any

from sa_yolo.config.model_spec import DEFAULT_ARCH, ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.families.base import YoloFamily
from sa_yolo.models.families.yolo11 import Yolo11
from sa_yolo.models.families.yolov5 import YoloV5
from sa_yolo.models.families.yolov7 import YoloV7
from sa_yolo.models.families.yolov8 import YoloV8
from sa_yolo.models.yolo import Yolo
from sa_yolo_kernels import Backend

YOLO_FAMILIES: dict[str, type[YoloFamily]] = {"yolo11": Yolo11, "yolov8": YoloV8, "yolov5": YoloV5, "yolov7": YoloV7}


def build_model(
    arch: str | ModelSpec = DEFAULT_ARCH, num_classes: int = 80, backend: Backend = "auto", **changes: Any
) -> DetectionModel:
    """Build a randomly initialized model. Nothing is downloaded.

    Args:
        arch: A name such as sa-yolo11s, or a spec.
        num_classes: The number of classes.
        backend: The implementation of SimAMWS. `auto` is the Triton kernel on CUDA, and PyTorch elsewhere.
        **changes: Fields of `ModelSpec` to change.

    Example:
        >>> import torch
        >>> model = build_model("sa-yolo11n", num_classes=2, grid=4)
        >>> model(torch.rand(1, 3, 64, 64)).scores.shape
        torch.Size([1, 84, 2])
    """
    if num_classes < 1:
        raise UserError(f"num_classes must be 1 or more, got {num_classes}.")
    spec = ModelSpec.named(arch) if isinstance(arch, str) else arch
    return build_from_spec(spec.changed(**changes), num_classes, backend)


def build_from_spec(spec: ModelSpec, num_classes: int, backend: Backend = "auto") -> DetectionModel:
    """Build a randomly initialized model from `spec`."""
    if spec.is_yolo:
        family = YOLO_FAMILIES[spec.family](spec.scale)
        return Yolo(spec, num_classes, backend, family)

    from sa_yolo.models.baselines import BASELINE_MODELS  # torchvision takes a second to import

    return BASELINE_MODELS[spec.family](spec, num_classes)
