"""Adapt a timm model to a YOLO neck."""

from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.config.model_spec import NATIVE_BACKBONE, ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.models.backbones.base import Backbone
from sa_yolo.models.backbones.native import NativeBackbone
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.families.base import YoloFamily
from sa_yolo.models.layers.attention import build_attention_layers
from sa_yolo.models.layers.blocks import SPPF, ConvUnit
from sa_yolo_kernels import Backend


def build_backbone(family: YoloFamily, spec: ModelSpec, backend: Backend) -> Backbone:
    """Build the backbone that `spec` names, randomly initialized."""
    if spec.backbone == NATIVE_BACKBONE:
        return NativeBackbone(family, spec, backend)
    features = TimmFeatures(spec.backbone)
    backbone_class = TransformerBackbone if features.is_plain_transformer else PyramidBackbone
    return backbone_class(features, family, spec, backend)


class PyramidBackbone(Backbone):
    """A hierarchical model, projected to the family's channel counts, with SPPF on the coarsest level."""

    def __init__(self, features: TimmFeatures, family: YoloFamily, spec: ModelSpec, backend: Backend) -> None:
        super().__init__()
        levels = range(2 if spec.p2 or spec.masks else 3, 6)
        missing = [level for level in levels if level not in features.level_channels]
        if missing:
            raise UserError(
                f"timm's {spec.backbone} has no feature map of stride {2 ** missing[0]}. Choose another backbone."
            )
        if "backbone_p2" in spec.placement and not spec.p2:
            raise UserError("With a timm backbone, model.placement can hold backbone_p2 only with --model.p2.")
        self.pretrained = features
        self.level_channels = {level: family.get_level_channels(level) for level in levels}
        self.project = nn.ModuleDict(
            {f"p{n}": ConvUnit(features.level_channels[n], self.level_channels[n]) for n in levels}
        )
        self.pool = SPPF(self.level_channels[5])
        self.attention = build_attention_layers(self.level_channels, spec, backend, prefix="backbone_")

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        features = self.pretrained(images)
        feature_maps = {level: self.project[f"p{level}"](features[level]) for level in self.level_channels}
        feature_maps[5] = self.pool(feature_maps[5])
        return {level: self.attention[f"p{level}"](x) for level, x in feature_maps.items()}


class TransformerBackbone(NativeBackbone):
    """Adds a plain transformer's single feature map to the multi-scale features of the family's native backbone."""

    def __init__(self, features: TimmFeatures, family: YoloFamily, spec: ModelSpec, backend: Backend) -> None:
        super().__init__(family, spec, backend)
        self.pretrained = features
        self.project = nn.ModuleDict(
            {f"p{n}": ConvUnit(features.level_channels[4], self.level_channels[n]) for n in (3, 4, 5)}
        )

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        feature_maps = super().forward(images)
        tokens = self.pretrained(images)[4]
        for level in (3, 4, 5):
            projected = self.project[f"p{level}"](tokens)
            resized = functional.interpolate(projected, scale_factor=2.0 ** (4 - level), mode="bilinear")
            feature_maps[level] = feature_maps[level] + resized
        return feature_maps
