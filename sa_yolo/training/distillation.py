"""Knowledge distillation from a teacher network, on labelled and unlabelled images.

The teacher is not a submodule of the LightningModule, so it stays out of the optimizer, the EMA and the checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from sa_yolo.config.model_spec import NATIVE_BACKBONE, ModelSpec
from sa_yolo.config.settings import ModelSettings
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.inference.predictor import Predictor
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.models.weight_files import find_weights
from sa_yolo.models.yolo import Yolo
from sa_yolo.torch_inference.runtime import TorchRuntime

DISTILLED_LEVELS = (3, 4, 5)
DEFAULT_TEACHER = "convnext_atto.d2_in1k"  # it gave higher accuracy than DINOv2, in a third of the time
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
_FLAG = "--model.teacher"


@dataclass(frozen=True)
class Teacher:
    """The source of feature targets for every image and, if it is a detector, of pseudo-labels."""

    description: str
    backbone: nn.Module  # from images to feature maps, by level
    credits: list[dict[str, str]]  # for `ModelMetadata.pretrained`
    checkpoint: Checkpoint | None = None

    def require_shared_class(self, class_names: list[str]) -> None:
        """Raise a UserError if the teacher is a detector that has none of `class_names`."""
        if self.checkpoint is not None and not set(class_names) & set(self.checkpoint.metadata.class_names):
            raise UserError(
                f"{_FLAG} {self.checkpoint.path} has none of the dataset's classes, so it cannot label the "
                "unlabelled images. Match the names with --data.rename, or choose another teacher."
            )

    def add_pseudo_labels(
        self, images: Sequence[LabelledImage], class_names: list[str], device: torch.device
    ) -> list[LabelledImage]:
        """Return `images` with the teacher's detections as their annotations. Classes are matched by name."""
        if self.checkpoint is None or not images:
            return list(images)
        metadata = self.checkpoint.metadata
        label_map = np.array([class_names.index(name) if name in class_names else -1 for name in metadata.class_names])
        unknown = tuple(label for label, name in enumerate(class_names) if name not in metadata.class_names)
        runtime = TorchRuntime(self.checkpoint.load_model(), metadata, str(device))
        predictor = Predictor.from_metadata(runtime.engine, metadata, runtime.batch_size)

        labelled = []
        for image in images:
            (detections,) = predictor(
                [predictor.prepare_file(metadata.create_letterbox(image.width, image.height), image.path)]
            )
            # Per-class thresholds favor recall, so a detection below the best-F1 threshold is an ignored region.
            is_ignored = detections.scores < metadata.confidence
            labels = label_map[detections.labels]
            objects = Instances(detections.boxes, labels, ignored=is_ignored, polygons=detections.polygons)
            labelled.append(replace(image, instances=objects.select(objects.labels >= 0), unlabelled_classes=unknown))
        return labelled


def resolve_teacher_name(settings: ModelSettings, student: ModelSpec, has_unlabelled: bool) -> str | None:
    """Return `settings.teacher`, or else the default teacher if one is required and downloads are allowed."""
    if settings.teacher is not None or settings.pretrained == "none":
        return settings.teacher
    # A family's native backbone has no permissively licensed pretrained weights, so distillation replaces them.
    is_randomly_initialized = student.is_yolo and student.backbone == NATIVE_BACKBONE and settings.init is None
    return DEFAULT_TEACHER if has_unlabelled or is_randomly_initialized else None


def load_teacher(name: str) -> Teacher:
    """Load a YOLO checkpoint, `dinov2`, another timm model or a directory of timm weights. It may download."""
    path = Path(name)
    if path.suffix in (".ckpt", ".pt", ".onnx", ".xml"):
        checkpoint = read_checkpoint(path)
        network = checkpoint.load_model()
        if not isinstance(network, Yolo):
            raise UserError(f"{_FLAG} takes a YOLO's checkpoint, and {path} is a {network.spec.name}.")
        credits = [credit | {"use": "teacher"} for credit in checkpoint.metadata.pretrained]
        return Teacher(
            f"{path}, a {network.spec.name}", network.fuse().backbone.requires_grad_(False), credits, checkpoint
        )

    weights = find_weights(DINOV2 if name == "dinov2" else name, flag=_FLAG)
    with torch.random.fork_rng([]):  # the student's initial weights are the same with any teacher
        features = TimmFeatures(weights.architecture)
    if not set(DISTILLED_LEVELS) & set(features.level_channels):
        raise UserError(f"{_FLAG}: {weights.architecture} has no feature map of stride 8 to 32. Choose another.")
    features.load_weights(weights.read_weights(), weights.mean, weights.std)
    description = f"{weights.source} (licence: {weights.licence})"
    return Teacher(description, features.eval().requires_grad_(False), [weights.create_attribution("teacher")])
