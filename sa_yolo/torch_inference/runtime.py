"""Run a checkpoint's network with PyTorch, on a CPU or a GPU."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.inference.engine import Candidates, Engine, HostEngine
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.inference_wrapper import InferenceWrapper
from sa_yolo.models.layers.packed import pack_convolutions
from sa_yolo.system import hardware
from sa_yolo.system.device_description import describe_runtime, format_device_line
from sa_yolo.system.parallel_batch import ParallelBatchRunner
from sa_yolo.torch_inference.engine import DeviceEngine
from sa_yolo.torch_inference.selection import should_use_cuda_graphs

_MAX_TILE_BATCH_SIZE = 32
_GPU_BYTES_PER_INPUT_PIXEL = 1000  # several times the activations of a small YOLO, so that a batch leaves room


class TorchRuntime:
    """Runs a network, in bfloat16 where the hardware supports it. It takes ownership of the network and modifies it.

    Args:
        network: The model, with its trained weights.
        metadata: Its metadata.
        device: auto, cpu, or a GPU such as cuda:0.
        exact: Whether to stay in float32, with PyTorch's standard convolutions.
        cuda_graphs: Whether `engine` keeps inference on the GPU, in CUDA graphs. "auto" asks the self-test.
    """

    batch_size = 8

    def __init__(
        self,
        network: DetectionModel,
        metadata: ModelMetadata,
        device: str = "auto",
        exact: bool = False,
        cuda_graphs: bool | Literal["auto"] = False,
    ) -> None:
        self.metadata = metadata
        self.device = hardware.resolve_device(device)
        uses_graphs = should_use_cuda_graphs(cuda_graphs, network.spec, self.device)
        uses_bfloat16 = not exact and hardware.has_fast_bfloat16(self.device.type)
        self.dtype = torch.bfloat16 if uses_bfloat16 else torch.float32
        self.network = InferenceWrapper(
            network, self.dtype, hardware.select_memory_format(self.device.type, uses_bfloat16)
        ).to(self.device)
        self.description = describe_runtime(network, self.device, self.dtype)

        self.overlaps_batches = self.device.type == "cpu" or uses_graphs
        self._parallel_runner = ParallelBatchRunner()
        self._device_engine = None
        if uses_graphs:
            self._device_engine = DeviceEngine(self.network, self.device, self._choose_tile_batch_size())
        elif self.device.type == "cpu" and not exact:
            pack_convolutions(network, self.dtype)

    @property
    def engine(self) -> Engine[Any]:
        return self._device_engine or HostEngine(self)

    @property
    def device_line(self) -> str:
        return format_device_line(self.network, self.device, self.dtype)

    def _choose_tile_batch_size(self) -> int:
        """Return a multiple of `batch_size` that fits the GPU's total memory."""
        if self.device.type != "cuda":
            return self.batch_size
        memory = torch.cuda.get_device_properties(self.device).total_memory
        tile_count = min(memory // (_GPU_BYTES_PER_INPUT_PIXEL * self.metadata.image_size**2), _MAX_TILE_BATCH_SIZE)
        return max(1, tile_count // self.batch_size) * self.batch_size

    def __call__(self, inputs: np.ndarray) -> Candidates:
        return (
            self._parallel_runner.run_batch(self._run_network, inputs)
            if self.device.type == "cpu"
            else self._run_network(inputs)
        )

    @torch.inference_mode()
    def _run_network(self, inputs: np.ndarray) -> Candidates:
        return _to_numpy(self.network(torch.from_numpy(inputs).to(self.device)))


def _to_numpy(outputs: tuple[torch.Tensor, ...]) -> Candidates:
    return tuple(output.cpu().numpy() for output in outputs)


def load_torch_runtime(path: Path, device: str, cuda_graphs: bool | Literal["auto"]) -> TorchRuntime:
    checkpoint = read_checkpoint(path)
    return TorchRuntime(checkpoint.load_model(), checkpoint.metadata, device, cuda_graphs=cuda_graphs)
