"""The neck that every YOLO family shares: PANet (Liu et al., 2018), with slots for the papers' modules."""

from torch import Tensor, nn

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.models.families.base import YoloFamily
from sa_yolo.models.layers.attention import build_attention_layers
from sa_yolo.models.necks.small_defects import SmallDefectModules
from sa_yolo_kernels import Backend


class PathAggregationNeck(nn.Module):
    """A top-down path to the finest level, followed by a bottom-up path.

    Args:
        family: Supplies the blocks.
        in_channels: The channel counts of the backbone's feature maps, by level.
        spec: Selects which of the papers' modules to add.
        backend: The implementation of SimAMWS.
    """

    def __init__(self, family: YoloFamily, in_channels: dict[int, int], spec: ModelSpec, backend: Backend) -> None:
        super().__init__()
        self.finest_level = 2 if spec.p2 else 3

        self.top_down = nn.ModuleDict()
        channels = in_channels[5]
        retained_channels = {}
        for level in range(4, self.finest_level - 1, -1):
            top_down_step = family.build_top_down(level, channels, in_channels[level])
            self.top_down[f"p{level}"] = top_down_step
            retained_channels[level + 1] = top_down_step.retained_channels
            channels = top_down_step.channels

        self.refine = SmallDefectModules([channels, *reversed(retained_channels.values())], spec)

        self.bottom_up = nn.ModuleDict()
        self.level_channels = {self.finest_level: channels}
        for level in range(self.finest_level + 1, 6):
            bottom_up_step = family.build_bottom_up(level, self.level_channels[level - 1], retained_channels[level])
            self.bottom_up[f"p{level}"] = bottom_up_step
            self.level_channels[level] = bottom_up_step.channels

        self.attention = build_attention_layers(self.level_channels, spec, backend)

    def forward(self, feature_maps: dict[int, Tensor]) -> list[Tensor]:
        """Map the backbone's feature maps, by level, to the head's inputs, finest first."""
        x = feature_maps[5]
        retained = {}
        for level in range(4, self.finest_level - 1, -1):
            x, retained[level + 1] = self.top_down[f"p{level}"](x, feature_maps[level])

        x = self.refine([x, *reversed(retained.values())])

        outputs = [self.attention[f"p{self.finest_level}"](x)]
        for level in range(self.finest_level + 1, 6):
            x = self.bottom_up[f"p{level}"](outputs[-1], retained[level])
            outputs.append(self.attention[f"p{level}"](x))
        return outputs
