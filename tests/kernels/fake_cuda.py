"""A GPU mock based on fake tensors. They have a device, shape and dtype but no values, and reject mixed devices."""

from collections import UserList, defaultdict
from contextlib import contextmanager
from graphlib import TopologicalSorter

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)


class CheckedLists(TorchDispatchMode):
    """Rejects mixed devices in the optimizers' foreach operators, as real tensors do. Fake tensors allow them."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        if "_foreach_" in operator.__name__:
            tensors = [tensor for tensor in tensors if tensor.dim()]  # a scalar may stay on the CPU
        if operator.__name__.startswith(("_foreach_", "_fused_")) and len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"{operator} got tensors on different devices")
        return operator(*arguments, **keywords or {})


@contextmanager
def enter_fake_mode():
    """Enter fake tensor mode. Real inputs are treated as fake CPU tensors."""
    with FakeTensorMode(allow_non_fake_inputs=True), CheckedLists():
        yield


def mock_gpu_queries(monkeypatch):
    """Mock the device queries that determine a step's precision and memory format, as for an RTX GPU."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr("sa_yolo.system.hardware.has_fast_bfloat16", lambda device_type: True)
    monkeypatch.setattr("sa_yolo.system.hardware.get_device_name", lambda device: "fake")
    monkeypatch.setattr("sa_yolo.system.device_description.resolve_backend", lambda *_: "triton")
    monkeypatch.setattr("lightning.pytorch.loops.fit_loop.has_len_all_ranks", lambda *_: True)  # it reads a tensor
    monkeypatch.setattr(torch.nn.Module, "_apply", _convert_tensors)
    monkeypatch.setattr(torch.Tensor, "backward", backward)


class FakeGpu(CPUAccelerator):
    def setup_device(self, device):
        pass


class FakeGpuStrategy(SingleDeviceStrategy):
    """Everything is real until the module moves to the GPU, and fake from then until `stack` closes."""

    def __init__(self, stack):
        super().__init__(GPU)
        self.stack = stack

    def model_to_device(self):
        data = self.lightning_module.trainer.datamodule
        batches = UserList([next(iter(data.train_dataloader()))] * 2)  # a list would mean several loaders
        data.train_dataloader = lambda: batches
        self.stack.enter_context(enter_fake_mode())
        super().model_to_device()

    def teardown(self):
        pass


@torch.no_grad()
def backward(loss):
    """Call the autograd graph's nodes directly. The autograd engine would request CUDA streams from the driver."""
    gradients = defaultdict(dict)
    gradients[loss.grad_fn][0] = torch.ones_like(loss)
    for node in _sort_topologically(loss.grad_fn):
        incoming = [gradients[node].get(slot) for slot in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            node.variable.grad = torch.empty_like(node.variable).copy_(incoming[0])
            continue
        outgoing = getattr(node, "apply", node)(*incoming)
        if not isinstance(outgoing, tuple):
            outgoing = (outgoing,)
        for (earlier, slot), gradient in zip(node.next_functions, outgoing, strict=False):
            if earlier is not None and gradient is not None:
                expected = earlier._input_metadata[slot]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                gradients[earlier][slot] = gradient + gradients[earlier].get(slot, 0)


@torch.no_grad()
def _convert_tensors(module, convert):
    """Like `Module.to`, but with new parameters, because fake ones cannot be modified in place."""
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(convert(weight), weight.requires_grad))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, convert(buffer))
    return module


def _sort_topologically(root):
    earlier_nodes = {}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node not in earlier_nodes:
            earlier_nodes[node] = [earlier for earlier, _ in node.next_functions if earlier is not None]
            waiting += earlier_nodes[node]
    return reversed(list(TopologicalSorter(earlier_nodes).static_order()))
