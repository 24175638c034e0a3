"""The device description, and the remedy for an NVIDIA GPU that torch cannot use."""

import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sa_yolo import UserError
from sa_yolo.system import hardware, nvidia
from sa_yolo.system.device_description import format_device_line, require_backend
from sa_yolo_kernels import SimAMWS

CPU = torch.device("cpu")


@pytest.fixture
def get_mocked_line(monkeypatch, tmp_path):
    """Return a function from nvidia-smi's output (None if missing) and torch's CUDA version to the device line."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(nvidia, "_PCI_DEVICES", tmp_path)

    def get_line(smi_output, cuda):
        def run(*_, **__):
            if smi_output is None:
                raise FileNotFoundError
            return SimpleNamespace(stdout=smi_output)

        monkeypatch.setattr(nvidia, "subprocess", SimpleNamespace(run=run, SubprocessError=subprocess.SubprocessError))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        return format_device_line(SimAMWS(), CPU, torch.float32)

    return get_line


@pytest.mark.parametrize(
    ("layer", "expected"),
    [(nn.Identity(), "no SimAMWS"), (SimAMWS(), "SimAMWS in PyTorch"), (SimAMWS(backend="triton"), "interpreter")],
)
def test_device_line_describes_runtime(layer, expected):
    line = format_device_line(nn.Sequential(layer), CPU, torch.bfloat16).splitlines()[0]
    assert "on the CPU" in line
    assert "bfloat16" in line
    assert expected in line


@pytest.mark.parametrize(
    ("driver", "cuda", "phrases"),
    [
        ("581.29", None, ["has no CUDA", "whl/cu130"]),
        ("560.94", None, ["has no CUDA", "whl/cu126"]),
        ("472.12", None, ["has no CUDA", "Update the NVIDIA driver"]),
        ("550.54.14", "13.0", ["needs driver 580 or later, not 550.54.14", "whl/cu126"]),
        ("470.57", "13.0", ["Update the NVIDIA driver."]),
        ("590.44", "13.0", ["cannot start CUDA 13.0"]),
    ],
)
def test_unused_gpu_reports_remedy(get_mocked_line, driver, cuda, phrases):
    advice = get_mocked_line(f"NVIDIA GeForce RTX 4070, {driver}\n", cuda).splitlines()[1]
    for phrase in ["RTX 4070", *phrases]:
        assert phrase in advice


def test_requesting_unused_gpu_reports_remedy(get_mocked_line):
    get_mocked_line("NVIDIA GeForce RTX 4070, 581.29\n", None)
    with pytest.raises(UserError, match="whl/cu130"):
        hardware.resolve_device("cuda:99")


def test_hidden_gpu_reports_environment_variable(get_mocked_line, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES hides it" in get_mocked_line("NVIDIA GeForce RTX 4070, 581.29\n", "13.0")


def test_driverless_gpu_is_found_on_pci_bus(get_mocked_line, tmp_path):
    assert "\n" not in get_mocked_line(None, "13.0")
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x10de\n")
    (tmp_path / "slot/class").write_text("0x030000\n")
    assert "no NVIDIA driver responds" in get_mocked_line(None, "13.0")


def test_require_backend_rejects_only_forced_kernel():
    require_backend("auto", CPU, torch.float64)
    with pytest.raises(UserError, match=r"model\.backend triton .* not float64"):
        require_backend("triton", CPU, torch.float64)
