"""Describe the device, precision and attention backend on which a network runs."""

import torch
from torch import nn

from sa_yolo.core.errors import UserError
from sa_yolo.system import hardware
from sa_yolo_kernels import SimAMWS, resolve_backend, why_no_kernel


def describe_runtime(network: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    """Return a description such as "PyTorch on cuda:0 (NVIDIA GeForce RTX 4070), bfloat16, SimAMWS in Triton".

    Args:
        network: Its SimAMWS layers, if any, hold the requested backend.
        device: The device on which it runs.
        dtype: The dtype of its feature maps. In mixed precision, the lower one.
    """
    location = "the CPU" if device.type == "cpu" else str(device)
    parts = [f"PyTorch on {location} ({hardware.get_device_name(device)})", str(dtype).removeprefix("torch.")]
    layers = [module for module in network.modules() if isinstance(module, SimAMWS)]
    if not layers:
        parts.append("no SimAMWS")
    elif resolve_backend(layers[0].backend, device, dtype) == "torch":
        parts.append("SimAMWS in PyTorch")
    elif device.type == "cpu":
        parts.append("SimAMWS in Triton's interpreter")
    else:
        parts.append("SimAMWS in Triton")
    return ", ".join(parts)


def format_device_line(network: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    """Return `describe_runtime` as a sentence, and a remedy on a second line if torch cannot use an NVIDIA GPU."""
    line = f"Using {describe_runtime(network, device, dtype)}."
    advice = hardware.diagnose_unused_gpu()
    return line if advice is None else f"{line}\n{advice}"


def require_backend(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raise a UserError if `backend` is "triton" and its kernels cannot run on `device` in `dtype`."""
    if backend != "triton":
        return
    reason = why_no_kernel(device, dtype)
    if reason is not None:
        raise UserError(f"--model.backend triton cannot run its kernels: {reason}. Omit the option to use PyTorch.")
