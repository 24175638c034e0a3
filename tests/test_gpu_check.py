"""The GPU check's logic, with mock steps. `--rehearsal` runs the real steps, which takes minutes."""

import json
from argparse import Namespace
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import steps, verdicts
from benchmarks.gpu_check.steps import CheckStep
from benchmarks.harness import runner
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport

HANGS_WITH_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
print(child.pid)
time.sleep(60)
"""
WRITES_RESULTS = """
import pathlib
directory = pathlib.Path("out/work/good")
directory.mkdir()
(directory / "x.tables.json").write_text('{"Speed": [["form", "ms"], ["<b>eager", "1.5"]]}')
(directory / "x.png").write_bytes(b"picture")
"""


def build_python_step(name, seconds, code):
    Path(f"{name}_step.py").write_text(code)
    return CheckStep(name, f"The {name} step", seconds, [f"{name}_step"])


@pytest.fixture
def run_check(monkeypatch):
    """Return a function that runs one of the provided parts into `out`, on a mock GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: {"device": "RTX <mock>"})
    monkeypatch.setattr(gpu_check, "DEFAULT_DATASETS", [])

    def run_part(part, **parts):
        monkeypatch.setattr(gpu_check, "build_parts", lambda *_: parts)
        return gpu_check.main(["--out=out", f"--part={part}"])

    return run_part


def read_statuses():
    return {step["name"]: step["status"] for step in json.loads(Path("out/summary.json").read_text())["steps"]}


def test_check_reports_hanging_or_failing_steps(run_check):
    slow = build_python_step("slow", 2, HANGS_WITH_A_CHILD)
    bad = build_python_step("bad", 20, "raise ValueError('<script> broke')")
    assert run_check("basics", basics=[slow, bad, build_python_step("good", 20, WRITES_RESULTS)]) == 1
    assert read_statuses() == {"slow": "out of time", "bad": "failed", "good": "passed"}

    child = int(Path("out/work/slow.log").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    page = Path("out/report.html").read_text()
    for text in ("RTX &lt;mock&gt;", "&lt;script&gt; broke", "<td>&lt;b&gt;eager</td>", "base64,cGljdHVyZQ=="):
        assert text in page


def test_check_shares_report_only_on_one_machine(run_check, monkeypatch):
    parts = {"basics": [build_python_step("good", 20, WRITES_RESULTS)], "speed": [build_python_step("other", 20, "")]}
    for part in ("basics", "speed", "basics"):
        assert run_check(part, **parts) == 0
    assert read_statuses() == {"good": "passed", "other": "passed"}
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: {"device": "another"})
    assert "another machine" in run_check("speed", **parts)


@pytest.mark.parametrize(("map50", "status"), [(0.01, 1), (0.3, 0)])
def test_check_fails_below_minimum_map50(run_check, map50, status):
    metrics = json.dumps({"map50": map50, "synthetic": False, "images": 72})
    code = f"import os; os.mkdir('out/work/test'); open('out/work/test/metrics.json', 'w').write({metrics!r})"
    assert run_check("basics", basics=[build_python_step("test", 20, code)]) == status
    assert f"Test mAP50 is {map50:.3f} on 72 images" in Path("out/report.html").read_text()


def test_check_requires_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a CUDA GPU" in gpu_check.main([])
    assert not Path("runs").exists()


def test_parts_fit_time_limit():
    parts = steps.build_parts(Path("work"), Path("photos"))
    assert all(sum(step.timeout_seconds for step in part) <= steps.PART_SECONDS for part in parts.values())
    names = [step.name for part in parts.values() for step in part]
    assert len(set(names)) == len(names)
    fit, test, *_ = parts["basics"]
    assert {"fit", "--data.path=photos", "--model.backend=triton", "--model.pretrained=none"} <= set(fit.arguments)
    assert {"test", "--model.backend=triton"} <= set(test.arguments)


@pytest.mark.parametrize(("ratio", "is_met"), [(4.2, True), (3.9, False), (1200.0, True)])
def test_judge_target_reads_benchmark_table(ratio, is_met):
    target = verdicts.TARGETS[0]
    assert verdicts.judge_target(target, Path()).is_met is None
    rows = [
        {"side": SA_YOLO, "variant": "eager", "epoch_s": 9.0},
        {"side": SA_YOLO, "variant": "defaults", "epoch_s": 1.0},
        {"side": ULTRALYTICS, "variant": "defaults", "epoch_s": ratio},
    ]
    report = BenchmarkReport("training", Namespace(out=Path(target.step), wandb=None))
    report.save(rows, {"Speedup over the baseline, for one epoch": runner.compute_speedups(rows, "epoch_s")})
    assert verdicts.judge_target(target, Path()).is_met is is_met
