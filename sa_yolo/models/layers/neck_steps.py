"""The steps of a neck from one level to the next. Each family provides their blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class TopDown(nn.Module):
    """Merges a coarser feature map into the lateral one, and retains the coarser one for the bottom-up path.

    Args:
        merge: The block for the two concatenated maps.
        channels: The output channel count of `merge`.
        retained_channels: The channel count of the retained feature map.
        retained_projection: Reduces the coarser map's channels before it is retained, as YOLOv5 does.
        merge_projections: Reduce the coarser and the lateral map's channels for the merge only, as YOLOv7 does.
    """

    def __init__(
        self,
        merge: nn.Module,
        channels: int,
        retained_channels: int,
        retained_projection: nn.Module | None = None,
        merge_projections: tuple[nn.Module, nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.keep = retained_projection or nn.Identity()
        self.narrow_coarser, self.narrow_lateral = merge_projections or (nn.Identity(), nn.Identity())
        self.merge = merge
        self.channels = channels
        self.retained_channels = retained_channels

    def forward(self, coarser: Tensor, lateral: Tensor) -> tuple[Tensor, Tensor]:
        retained = self.keep(coarser)
        upsampled = functional.interpolate(self.narrow_coarser(retained), scale_factor=2.0)
        merged = self.merge(torch.cat([upsampled, self.narrow_lateral(lateral)], 1))
        return merged, retained


class BottomUp(nn.Module):
    """Downsamples a finer feature map by 2, and merges it with the one that the top-down path retained."""

    def __init__(self, downsample: nn.Module, merge: nn.Module, channels: int) -> None:
        super().__init__()
        self.shrink = downsample
        self.merge = merge
        self.channels = channels

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.merge(torch.cat([self.shrink(finer), lateral], 1))
