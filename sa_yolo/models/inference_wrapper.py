"""A trained model in the form that prediction runs and export writes."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.factory import build_from_spec
from sa_yolo_kernels import SimAMWS


class InferenceWrapper(nn.Module):
    """Maps uint8 RGB images (batch, height, width, 3) to each candidate's box in pixels and its class scores.

    A model with masks also returns each candidate's mask coefficients, and the prototypes.
    """

    def __init__(
        self,
        network: DetectionModel,
        dtype: torch.dtype = torch.float32,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self.network = network.fuse().requires_grad_(False)
        self.dtype = dtype
        self.layout = layout
        self.needs_autocast = dtype != torch.float32 and not network.cast_weights(dtype)
        network.to(memory_format=layout)
        self.eval()

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        images = frames.permute(0, 3, 1, 2).to(torch.float32 if self.needs_autocast else self.dtype)
        with torch.autocast(frames.device.type, self.dtype) if self.needs_autocast else nullcontext():
            output = self.network(images.contiguous(memory_format=self.layout) / 255)
        return self.network.list_candidates(output)


def compute_model_statistics(spec: ModelSpec, class_count: int, image_size: int) -> dict[str, str | float]:
    """Count parameters, layers (convolution, linear and SimAMWS) and GFLOPs (twice the multiply-adds with weights)."""
    with torch.random.fork_rng([]), torch.no_grad():
        model = build_from_spec(spec, class_count).eval()
        with FlopCounterMode(display=False) as counter:
            model(torch.rand(1, 3, image_size, image_size))
    counts = counter.get_flop_counts()["Global"]
    aten = torch.ops.aten
    flops = sum(counts.get(operator, 0) for operator in (aten.convolution, aten.mm, aten.addmm))
    return {
        "architecture": spec.name,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "layers": sum(isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear | SimAMWS) for module in model.modules()),
        "gflops": round(flops / 1e9, 2),
    }
