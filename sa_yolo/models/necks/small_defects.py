"""The insulator paper's additions to the neck."""

from torch import Tensor, nn

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.models.layers.deformable import DeformableAttention
from sa_yolo.models.layers.fusion import SimplifiedAsff


class SmallDefectModules(nn.Module):
    """Refines the finest of the top-down feature maps with S-ASFF and then DAM or EDAM. Each is optional."""

    def __init__(self, level_channels: list[int], spec: ModelSpec) -> None:
        super().__init__()
        self.fusion = SimplifiedAsff(level_channels) if spec.asff else None
        self.deformable: nn.Module = nn.Identity()
        if spec.deformable != "none":
            phi = spec.phi if spec.deformable == "edam" else None
            self.deformable = DeformableAttention(level_channels[0], phi, nearest=spec.sampling == "nearest")

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        finest = feature_maps[0] if self.fusion is None else self.fusion(feature_maps)
        return self.deformable(finest)
