"""A CPU stand-in for CUDA graphs. Like them, it freezes Python values, shapes and tensor addresses at capture."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sa_yolo.system import cuda_graph

aten = torch.ops.aten
_HOST_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its tensors, and rejects those that a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "indexing by a mask"
        else:
            assert not any(tag in operator.tags for tag in _HOST_READS), f"{operator} reads a value on the host"
        if operator is aten.lift_fresh.default:
            assert arguments[0].dim() == 0, "a copy from the host cannot be captured"
        result = operator(*arguments, **keywords)
        if not operator.is_view:
            self.calls.append((operator, arguments, keywords, result))
        return result


class FakeCudaGraphBackend:
    """Replaces `CudaGraphBackend`. Triton kernels bypass the dispatcher, so it cannot record them."""

    def __init__(self, device):
        self.capture_count = 0

    def reset_pool(self):
        pass

    def is_memory_low(self):
        return False

    def warm_up(self, function, arguments):
        return function(*arguments)

    def capture(self, function, arguments):
        self.capture_count += 1
        with OperatorRecorder() as recorder:
            outputs = function(*arguments)
        pending_calls = [[]]  # recording executed the function, which stands for the first replay

        @torch.no_grad()
        def replay():
            with torch.autocast("cpu", enabled=False):
                for operator, positional, keywords, recorded in (
                    pending_calls.pop() if pending_calls else recorder.calls
                ):
                    result = operator(*positional, **keywords)
                    for target, source in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                        if isinstance(source, torch.Tensor) and target is not None and source is not target:
                            target.copy_(source)
            return outputs

        return replay


def use_fake_graphs_on_cpu(monkeypatch):
    """With a GPU, the test runs real graphs."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(cuda_graph, "CudaGraphBackend", FakeCudaGraphBackend)
