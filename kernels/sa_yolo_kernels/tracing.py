"""Detect exporting and tracing."""

import torch


def is_exporting() -> bool:
    """Return True under non-strict `torch.export`. torch 2.11's own function is also True under `torch.compile`."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def has_storage(x: torch.Tensor) -> bool:
    """Return False for meta tensors, and for subclasses such as fake tensors."""
    return type(x) is torch.Tensor and not x.is_meta
