"""SimAMWS attention, and batch norm with SiLU: fused Triton kernels on CUDA, PyTorch elsewhere."""

from sa_yolo_kernels.backends import Backend
from sa_yolo_kernels.batch_norm_act.op import batch_norm_silu
from sa_yolo_kernels.simam.backend_selection import resolve_backend, why_no_kernel
from sa_yolo_kernels.simam.module import SimAMWS
from sa_yolo_kernels.simam.op import simam_ws
from sa_yolo_kernels.simam.reference import simam_ws_reference

__all__ = [
    "Backend",
    "SimAMWS",
    "batch_norm_silu",
    "resolve_backend",
    "simam_ws",
    "simam_ws_reference",
    "why_no_kernel",
]
