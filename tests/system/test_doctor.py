"""The checks of `sa-yolo doctor`, including their failure cases."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sa_yolo.diagnostics import doctor
from sa_yolo.export.stored_probe import store_probe
from sa_yolo.inference.runtimes import open_runtime, probe
from sa_yolo.system import self_test
from sa_yolo_kernels.simam import backend_selection, self_check


@pytest.mark.parametrize("error", [None, "their output is wrong"])
def test_doctor_reports_kernel_self_check(monkeypatch, error):
    monkeypatch.setattr(backend_selection, "_check_results", {})
    monkeypatch.setattr(self_check, "find_kernel_error", lambda device, dtype: error)
    rows = doctor.examine_machine()
    assert torch.__version__.startswith({row.title: row.text for row in rows}["torch"])
    kernel_rows = [row for row in rows if row.title == "kernel"]
    assert len(kernel_rows) >= 3
    for row in kernel_rows:
        assert row.failed == (error is not None)
        assert (error or "matches the formula") in row.text


def test_doctor_lists_cached_self_test_decisions(monkeypatch):
    decisions = []
    monkeypatch.setattr(self_test, "list_cached_decisions", lambda _: decisions)
    device = torch.device("cuda:0")
    assert "none yet" in doctor._list_self_tests(device)[0].text
    decisions.append(("sa-yolo11s", "fused batch norm", self_test.SelfTestDecision(False, "it is slower")))
    decision, remedy = doctor._list_self_tests(device)
    assert decision == doctor.DiagnosticRow(
        "self-test", "sa-yolo11s on cuda:0: the fused batch norm is off (it is slower)"
    )
    assert str(self_test.get_cache_directory()) in remedy.text


def test_doctor_compares_checkpoint_with_float32(trained, monkeypatch):
    assert "matches float32" in doctor.examine_model(trained / "best.ckpt")[-1].text

    runtime = open_runtime(trained / "best.ckpt")
    runtime.network.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    monkeypatch.setattr(doctor, "open_runtime", lambda path, device: runtime)
    assert doctor.examine_model(trained / "best.ckpt")[-1].failed


def test_doctor_detects_damaged_export(exports):
    directory = Path(shutil.copytree(exports["openvino"], "copy"))
    store_probe(directory / "model.xml")
    assert "matches the output stored" in doctor.examine_model(directory)[-1].text

    constants = re.findall(r'offset="(\d+)" size="(\d{4,})"', (directory / "model.xml").read_text())
    offset, size = map(int, constants[0])
    weights = np.fromfile(directory / "model.bin", np.uint8)
    weights[offset : offset + size // 2] = 0  # half of the first convolution
    weights.tofile(directory / "model.bin")
    assert doctor.examine_model(directory)[-1].failed


def test_doctor_accepts_export_without_probe(exports, monkeypatch):
    runtime = open_runtime(exports["onnx"])
    older = {name: value for name, value in runtime.metadata.export.items() if name != probe.PROBE_KEY}
    runtime.metadata = replace(runtime.metadata, export=older)
    monkeypatch.setattr(doctor, "open_runtime", lambda path, device: runtime)
    result = doctor.examine_model(exports["onnx"])[-1]
    assert "Export it again" in result.text
    assert not result.failed
