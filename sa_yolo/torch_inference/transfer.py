"""Asynchronous copies to the device through pinned memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_DTYPES = {"B": torch.uint8, "f": torch.float32, np.dtype(np.int64).char: torch.int64}


def upload_arrays(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack uint8, float32 or int64 arrays of one shape on `device`, without waiting for it.

    PyTorch caches the pinned buffer, and reuses it only after the copy has completed.
    """
    shape = (len(arrays), *arrays[0].shape)
    buffer = torch.empty(shape, dtype=_DTYPES[arrays[0].dtype.char], pin_memory=device.type == "cuda")
    for target, source in zip(buffer.numpy(), arrays, strict=True):
        target[...] = source
    return buffer.to(device, non_blocking=True)
