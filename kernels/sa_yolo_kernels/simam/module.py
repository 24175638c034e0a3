"""SimAMWS as an `nn.Module`."""

from torch import Tensor, nn

from sa_yolo_kernels.backends import Backend
from sa_yolo_kernels.simam.op import check_settings, simam_ws


class SimAMWS(nn.Module):
    """`simam_ws` as a layer. It has no parameters, so it can follow any layer.

    Args:
        grid: The feature map is split into `grid` x `grid` slices. 1 is plain SimAM.
        lam: Added to each slice's variance.
        backend: "auto", "triton" or "torch".

    Example:
        >>> block = nn.Sequential(nn.Conv2d(3, 64, 3), SimAMWS())
    """

    def __init__(self, grid: int = 3, lam: float = 1e-4, backend: Backend = "auto") -> None:
        super().__init__()
        check_settings(grid, lam, backend)
        self.grid = grid
        self.lam = float(lam)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return simam_ws(x, self.grid, self.lam, self.backend)

    def extra_repr(self) -> str:
        return f"grid={self.grid}, lam={self.lam}, backend={self.backend!r}"
