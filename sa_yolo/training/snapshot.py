"""Copy a checkpoint to host memory, so that it can be serialized while training updates the original in place."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_STAGED_DEVICE_TYPE = "cuda"
_ALIGNMENT_BYTES = 64
_IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


@dataclass(frozen=True, slots=True)
class _TensorReference:
    index: int  # into `_HostBuffer.tensors`


class _StagingBuffer:
    """One device allocation with a view for each of `tensors`, so that a single transfer copies them all."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.signature = _get_signature(tensors)
        self.offsets = []
        size = 0
        for tensor in tensors:
            self.offsets.append(size)
            size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES
        self.data = torch.zeros(size, dtype=torch.uint8, device=tensors[0].device)
        self.views = []
        # The multi-tensor copy kernel requires one dtype, and equal strides in each source and its destination.
        self._indices_by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for index, (tensor, offset) in enumerate(zip(tensors, self.offsets, strict=True)):
            elements = self.data[offset : offset + tensor.nbytes].view(tensor.dtype)
            self.views.append(elements.as_strided(tensor.shape, torch.empty_like(tensor).stride()))
            self._indices_by_dtype[tensor.dtype].append(index)

    def copy_tensors(self, tensors: Sequence[Tensor]) -> None:
        for indices in self._indices_by_dtype.values():
            torch._foreach_copy_([self.views[index] for index in indices], [tensors[index] for index in indices])


class _HostBuffer:
    """The pinned counterpart of a `_StagingBuffer`."""

    def __init__(self, staging: _StagingBuffer) -> None:
        is_cuda = staging.data.is_cuda
        self._data = torch.empty(len(staging.data), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        self._copied = torch.cuda.Event(blocking=True) if is_cuda else None
        array = self._data.numpy()
        # Each tensor gets its own storage, because `torch.save` preserves the sharing of a storage between views.
        self.tensors = [
            torch.frombuffer(array, dtype=view.dtype, count=view.numel(), offset=offset).as_strided(
                view.shape, view.stride()
            )
            for view, offset in zip(staging.views, staging.offsets, strict=True)
        ]

    def start_copy(self, staging: _StagingBuffer) -> None:
        self._data.copy_(staging.data, non_blocking=True)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(staging.data.device))

    def wait_for_copy(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A checkpoint whose device tensors may still be in transit to `buffer`."""

    structure: dict[str, Any]
    buffer: _HostBuffer | None

    def get_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint with all tensors on the CPU. The only CUDA call is a wait for an event."""
        if self.buffer is None:
            return self.structure
        self.buffer.wait_for_copy()
        tensors = self.buffer.tensors
        return _map_leaves(
            self.structure, lambda leaf: tensors[leaf.index] if isinstance(leaf, _TensorReference) else leaf
        )


class Snapshotter:
    """Takes snapshots without a host synchronization, and reuses their buffers."""

    def __init__(self) -> None:
        self._staging: _StagingBuffer | None = None
        self._host_buffers: list[_HostBuffer] = []

    @torch.no_grad()
    def take_snapshot(self, checkpoint: dict[str, Any], live_snapshots: Collection[Snapshot]) -> Snapshot:
        """Copy `checkpoint` on the current stream. Earlier snapshots outside `live_snapshots` become invalid."""
        tensors: list[Tensor] = []

        def copy_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if leaf.device.type != _STAGED_DEVICE_TYPE or leaf.layout != torch.strided or not leaf.numel():
                return leaf.to("cpu", copy=True)
            tensors.append(leaf)
            return _TensorReference(len(tensors) - 1)

        structure = _map_leaves(checkpoint, copy_leaf)
        if not tensors:
            return Snapshot(structure, None)
        if self._staging is None or self._staging.signature != _get_signature(tensors):
            self._staging = _StagingBuffer(tensors)
            self._host_buffers = []
        live_buffers = [snapshot.buffer for snapshot in live_snapshots]
        buffer = next((buffer for buffer in self._host_buffers if buffer not in live_buffers), None)
        if buffer is None:
            buffer = _HostBuffer(self._staging)
            self._host_buffers.append(buffer)
        self._staging.copy_tensors(tensors)
        buffer.start_copy(self._staging)
        return Snapshot(structure, buffer)


def _get_signature(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, and apply `function` to every other value that is not a plain scalar."""
    if isinstance(value, dict):
        result = copy.copy(value)  # keeps the type, and the `_metadata` attribute of a `state_dict`
        for key, item in value.items():
            if type(item) not in _IMMUTABLE_TYPES:
                result[key] = _map_leaves(item, function)
        return result
    if type(value) in (list, tuple):
        return type(value)([item if type(item) in _IMMUTABLE_TYPES else _map_leaves(item, function) for item in value])
    return function(value)
