"""A YOLO family's native backbone."""

from torch import Tensor, nn

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.models.backbones.base import Backbone
from sa_yolo.models.families.base import YoloFamily
from sa_yolo.models.layers.attention import build_attention_layers
from sa_yolo_kernels import Backend


class NativeBackbone(Backbone):
    """A stem, and then a stage for each of the levels 2 to 5."""

    def __init__(self, family: YoloFamily, spec: ModelSpec, backend: Backend) -> None:
        super().__init__()
        self.stem, channels = family.build_stem()
        self.stages = nn.ModuleDict()
        self.level_channels = {}
        for level in range(2, 6):
            self.stages[f"p{level}"], channels = family.build_stage(level, channels)
            self.level_channels[level] = channels
        self.attention = build_attention_layers(self.level_channels, spec, backend, prefix="backbone_")

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        x = self.stem(images)
        feature_maps = {}
        for level in self.level_channels:
            x = self.stages[f"p{level}"](x)
            x = self.attention[f"p{level}"](x)
            feature_maps[level] = x
        return feature_maps
