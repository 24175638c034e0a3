"""Find NVIDIA GPUs without torch, and diagnose why a torch build cannot use one."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_MIN_DRIVER_VERSIONS = {12: 528, 13: 580}  # by CUDA major version, the minimum driver for both Linux and Windows
_TORCH_BUILDS = {12: "cu126", 13: "cu130"}


class NvidiaGpu(NamedTuple):
    name: str
    driver: str | None  # the driver version; None if no driver responds


def find_gpus() -> list[NvidiaGpu]:
    """Return the GPUs that the driver reports or, without a working driver, those on the Linux PCI bus."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return [NvidiaGpu("NVIDIA GPU", None) for device in _PCI_DEVICES.glob("*") if _is_nvidia_gpu(device)]
    rows = [line.rpartition(",") for line in listing.splitlines() if "," in line]
    return [NvidiaGpu(name.strip(), driver.strip()) for name, _, driver in rows]


def explain_unused_gpu(gpu: NvidiaGpu, torch_cuda: str | None) -> str:
    """Return the cause and the remedy for a GPU that torch does not detect.

    Args:
        gpu: An element of `find_gpus()`.
        torch_cuda: The CUDA version of the torch build, such as "13.0", or None for a build without CUDA.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that variable to use it."
    if gpu.driver is None:
        return "no NVIDIA driver responds. Install the driver and restart, or give this container the GPU."

    major = gpu.driver.partition(".")[0]
    driver = int(major) if major.isdecimal() else 0
    supported_versions = [cuda for cuda, min_version in _MIN_DRIVER_VERSIONS.items() if driver >= min_version]
    if torch_cuda is None:
        if not supported_versions:
            return f"this torch has no CUDA. Update the NVIDIA driver, then {_format_reinstall(max(_TORCH_BUILDS))}."
        return f"this torch has no CUDA. To use it, {_format_reinstall(max(supported_versions))}."

    min_driver = _MIN_DRIVER_VERSIONS.get(int(torch_cuda.partition(".")[0]), 0)
    if driver < min_driver:
        cause = f"this torch is built for CUDA {torch_cuda}, which needs driver {min_driver} or later, not {gpu.driver}"
        if not supported_versions:
            return f"{cause}. Update the NVIDIA driver."
        return f"{cause}. Update the NVIDIA driver, or {_format_reinstall(max(supported_versions))}."
    return f"torch cannot start CUDA {torch_cuda} on driver {gpu.driver}. Check CUDA_VISIBLE_DEVICES, or restart."


def _format_reinstall(cuda: int) -> str:
    index = f"https://download.pytorch.org/whl/{_TORCH_BUILDS[cuda]}"
    return f"run `pip uninstall torch torchvision` and `pip install torch torchvision --index-url {index}`"


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor = (device / "vendor").read_text()
        device_class = (device / "class").read_text()
    except OSError:
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and device_class.startswith(_DISPLAY_CLASS)
