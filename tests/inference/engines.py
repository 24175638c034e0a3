"""Engines for tests. The device engine uses real CUDA graphs if there is a GPU, and fake ones on a CPU otherwise."""

import pytest
import torch

from sa_yolo.system import hardware
from sa_yolo.torch_inference import runtime, selection
from tests.fake_cuda_graph import use_fake_graphs_on_cpu

DEVICE = hardware.get_default_device()


@pytest.fixture
def graph_device(monkeypatch):
    """Allow `cuda_graphs=True` on `DEVICE`. TF32 is off, because random weights amplify its rounding."""
    use_fake_graphs_on_cpu(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE.type == "cpu":

        def resolve_as_on_gpu(cuda_graphs, spec, device):
            return selection.should_use_cuda_graphs(cuda_graphs is True, spec, torch.device("cuda"))

        monkeypatch.setattr(runtime, "should_use_cuda_graphs", resolve_as_on_gpu)
    return DEVICE


def create_runtime(checkpoint, cuda_graphs):
    """Return a float32 runtime on `DEVICE`."""
    return runtime.TorchRuntime(checkpoint.load_model(), checkpoint.metadata, str(DEVICE), True, cuda_graphs)
