"""`auto` selects the kernels only where they have passed their self-check."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from sa_yolo_kernels import backends, resolve_backend, runtime, simam_ws, why_no_kernel
from sa_yolo_kernels.simam import backend_selection, launch, reference, self_check
from tests.kernels.test_values import DEVICE

GPU = torch.device("cuda", 0)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="triton-windows bundles a compiler")


@pytest.fixture(autouse=True)
def empty_check_cache(monkeypatch):
    monkeypatch.setattr(backend_selection, "_check_results", {})
    monkeypatch.setattr(backend_selection, "_logged_reasons", set())


@pytest.fixture
def checked_devices(monkeypatch):
    """The devices that were checked, by a mock that reports no error."""
    devices = []
    monkeypatch.setattr(self_check, "find_kernel_error", lambda device, dtype: devices.append(device))
    return devices


@pytest.mark.parametrize("dtype", backends.KERNEL_DTYPES)
def test_self_check_is_isolated_from_caller_state(dtype):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16), FakeTensorMode(), torch.device("meta"):
        assert why_no_kernel(DEVICE, dtype) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", backends.KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("forward", "backward", "expected_message"),
    [
        (lambda x, grid, lam: reference.forward(x, 1, lam), lambda grad, *_: grad, "their output"),
        (lambda *arguments: reference.forward(*arguments), lambda grad, *_: grad * 0.66, "their gradient"),
        (lambda *arguments: reference.forward(*arguments), lambda grad, *_: grad * torch.nan, "nan"),
    ],
    ids=["no slices", "no statistics", "nan"],
)
def test_self_check_detects_wrong_kernel(monkeypatch, dtype, forward, backward, expected_message):
    monkeypatch.setattr(launch, "forward", forward)
    monkeypatch.setattr(launch, "backward", backward)
    assert expected_message in why_no_kernel(DEVICE, dtype)


def raise_launch_error(*_):
    raise RuntimeError("no kernel image is available\nand pages more")


@pytest.mark.parametrize(
    ("inject_error", "expected_message"),
    [
        pytest.param(lambda patch: patch.setenv("CC", "no-such-compiler"), "a C compiler", marks=on_linux),
        pytest.param(lambda patch: patch.setattr(sysconfig, "get_path", lambda *_: "."), "Python.h", marks=on_linux),
        (lambda patch: patch.setattr(backends, "_has_triton", lambda: False), "Triton is not installed"),
        (
            lambda patch: patch.setattr(self_check, "find_kernel_error", raise_launch_error),
            "no kernel image is available)",
        ),
    ],
    ids=["compiler", "header", "triton", "launch"],
)
def test_auto_logs_fallback_reason_once(monkeypatch, caplog, inject_error, expected_message):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("CPATH", raising=False)
    inject_error(monkeypatch)
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        assert resolve_backend("auto", GPU, dtype) == "torch"
    (message,) = caplog.messages
    assert expected_message in message
    assert "\n" not in message


def test_threads_share_one_check(checked_devices):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: resolve_backend("auto", GPU, torch.float32), range(32))) == {"triton"}
    assert checked_devices == [GPU]


def test_self_check_is_deferred_during_graph_capture(checked_devices, monkeypatch):
    monkeypatch.setattr(backend_selection, "_is_capturing_graph", lambda: True)
    assert resolve_backend("auto", GPU, torch.float32) == "torch"
    assert not checked_devices
    assert why_no_kernel(GPU) is None
    assert resolve_backend("auto", GPU, torch.float32) == "triton"


def test_self_check_is_skipped_where_kernels_cannot_run(checked_devices, caplog):
    with FakeTensorMode():
        assert simam_ws(torch.empty(1, 8, 9, 9, device=GPU)).device == GPU
    assert resolve_backend("auto", torch.device("cpu"), torch.float32) == "torch"
    assert resolve_backend("auto", GPU, torch.float64) == "torch"
    assert not checked_devices
    assert not caplog.messages


def test_cpu_requires_interpreter(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    assert "TRITON_INTERPRET=1" in why_no_kernel("cpu")
    with pytest.raises(ValueError, match="need a CUDA device"):
        simam_ws(torch.zeros(1, 1, 3, 3), backend="triton")


@pytest.mark.cuda
def test_auto_selects_triton_on_gpu():
    assert why_no_kernel(GPU) is None
    assert resolve_backend("auto", GPU, torch.float32) == "triton"
