"""Resolve `--model.pretrained` for each model family."""

from dataclasses import dataclass

from sa_yolo.config.model_spec import NATIVE_BACKBONE, ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.models.backbones.timm_models import find_published_weights
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.weight_files import WeightFile, find_weights

BASELINE_BACKBONES = {"ssd": "vgg16", "faster-rcnn": "resnet50"}
PERMISSIVE_LICENCES = ("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc-by-4.0", "cc0-1.0")


@dataclass(frozen=True)
class Initialization:
    """The spec to build, and the pretrained weights of its backbone."""

    spec: ModelSpec
    weights: WeightFile | None = None

    def load_into(self, model: DetectionModel) -> list[dict[str, str]]:
        """Load the weights into a new model of this spec. Return the entries for `ModelMetadata.pretrained`."""
        if self.weights is None:
            return []
        model.load_backbone(self.weights.read_weights(), self.weights.mean, self.weights.std)
        return [self.weights.create_attribution("backbone")]


def resolve_initialization(spec: ModelSpec, pretrained: str) -> Initialization:
    """Find the pretrained weights for a new run, and download them if necessary.

    Args:
        spec: The requested architecture.
        pretrained: `none`, `auto` for the default weights of the spec's backbone, a timm name, or a directory. A name
            or a directory makes that model a YOLO's backbone.

    Example:
        >>> start = resolve_initialization(ModelSpec(scale="n"), "convnext_atto.d2_in1k")  # doctest: +SKIP
        >>> model = build_model(start.spec, num_classes=3)  # doctest: +SKIP
        >>> attributions = start.load_into(model)  # doctest: +SKIP
    """
    backbone = BASELINE_BACKBONES.get(spec.family, spec.backbone)
    if pretrained == "none" or (pretrained == "auto" and backbone == NATIVE_BACKBONE):
        return Initialization(spec)
    if pretrained == "auto":
        _require_permissive_licence(backbone)
        pretrained = backbone

    weights = find_weights(pretrained)
    if spec.is_yolo:
        spec = spec.changed(backbone=weights.architecture)
    elif weights.architecture != backbone:
        raise UserError(
            f"{spec.family} takes the weights of a {backbone}, and --model.pretrained {pretrained} is a "
            f"{weights.architecture}. Give auto, none, or a {backbone}."
        )
    return Initialization(spec, weights)


def _require_permissive_licence(backbone: str) -> None:
    repository, licence = find_published_weights(backbone)
    if licence.lower() not in PERMISSIVE_LICENCES:
        raise UserError(
            f"The default weights of {backbone} have the licence {licence}, which may restrict your use of the model. "
            f"To accept it, give --model.pretrained {repository}. Or choose another backbone."
        )
