"""Every branch of the decision that `auto` makes, with a scripted suite in a real subprocess and no GPU."""

import logging
import math
from pathlib import Path

import pytest
import torch

from sa_yolo.system import nvidia, self_test
from sa_yolo.system.self_test import (
    SelfTestDecision,
    SelfTestMeasurement,
    SelfTestSuite,
    decide_fast_path,
    get_enabled_paths,
    list_cached_decisions,
)

SUITE = SelfTestSuite("scripted_suite", ("first path", "second path"))
CPU = torch.device("cpu")
SUITE_SOURCE = """
import os, signal, torch

def measure_paths(device, outcomes):
    for outcome in outcomes:
        if outcome == "exception":
            raise RuntimeError("operation not permitted when stream is capturing\\nmore advice")
        if outcome == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if outcome == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"fast": (0.0, 0.1, 0.004, 0.001), "slow": (0.0, 0.1, 0.001, 0.004)}[outcome]
"""


@pytest.fixture
def subprocess_runs(monkeypatch, tmp_path):
    """Install the suite and an empty cache, and return a list of each self-test run's arguments."""
    Path("scripted_suite.py").write_text(SUITE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SA_YOLO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "RTX 4070")
    monkeypatch.setattr(nvidia, "find_gpus", lambda: [nvidia.NvidiaGpu("RTX 4070", "580.1")])
    runs = []
    run_suite = self_test._run_suite
    monkeypatch.setattr(self_test, "_run_suite", lambda *arguments: runs.append(arguments) or run_suite(*arguments))
    return runs


def run_self_test(*matches):
    return get_enabled_paths(SUITE, CPU, "sa-yolo11s", {"outcomes": matches})


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [
        (SelfTestMeasurement(0.01, 0.1, 0.02, 0.005), SelfTestDecision(True, "5.0 ms against 20.0 ms without it")),
        (
            SelfTestMeasurement(0.01, 0.1, 0.005, 0.02),
            SelfTestDecision(False, "it is slower, at 20.0 ms against 5.0 ms without it"),
        ),
        (
            SelfTestMeasurement(0.5, 0.1, 0.02, 0.005),
            SelfTestDecision(False, "its error is 0.5, over the limit of 0.1"),
        ),
        (
            SelfTestMeasurement(math.nan, 0.1, 0.02, 0.005),
            SelfTestDecision(False, "its error is nan, over the limit of 0.1"),
        ),
    ],
)
def test_decide_requires_correct_faster_path(measurement, expected):
    assert decide_fast_path(measurement) == expected


@pytest.mark.parametrize(
    ("outcome", "reason", "is_cached"),
    [
        ("slow", "it is slower, at 4.0 ms against 1.0 ms without it", True),
        ("exception", "the self-test failed (RuntimeError: operation not permitted when stream is capturing)", True),
        ("out of memory", "the self-test ran out of GPU memory", False),
        ("kill", "the self-test was killed by signal 9", False),
    ],
)
def test_failing_path_is_disabled_with_one_line(subprocess_runs, caplog, outcome, reason, is_cached):
    with caplog.at_level(logging.WARNING):
        assert run_self_test("fast", outcome) == {"first path"}
    assert [message for message in caplog.messages if " is off" in message] == [f"The second path is off: {reason}."]
    cached = [("sa-yolo11s", "second path", SelfTestDecision(False, reason))]
    assert list_cached_decisions(CPU)[1:] == (cached if is_cached else [])


def test_unwritable_cache_only_repeats_the_self_test(subprocess_runs, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("SA_YOLO_CACHE", "file")
    assert run_self_test("fast", "fast") == set(SUITE.paths)
    assert list_cached_decisions(CPU) == []


def test_timeout_disables_all_paths_without_caching(subprocess_runs, monkeypatch, caplog):
    monkeypatch.setattr(self_test, "TIMEOUT_SECONDS", 0.01)
    assert run_self_test("fast", "fast") == set()
    assert "timed out after 0.01 s" in caplog.text
    assert list_cached_decisions(CPU) == []


@pytest.mark.parametrize("change", ["nothing", "gpu", "driver", "torch", "format", "arguments", "corrupt cache"])
def test_cache_is_reused_until_its_key_changes(subprocess_runs, monkeypatch, change):
    passed = dict.fromkeys(SUITE.paths, SelfTestDecision(True, "faster"))
    monkeypatch.setattr(self_test, "_run_suite", lambda *_: subprocess_runs.append(None) or (passed, True))
    run_self_test("fast")
    changes = {
        "gpu": lambda: monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "RTX 5090"),
        "driver": lambda: monkeypatch.setattr(nvidia, "find_gpus", lambda: [nvidia.NvidiaGpu("RTX 4070", "590.1")]),
        "torch": lambda: monkeypatch.setattr(torch, "__version__", "9.0"),
        "format": lambda: monkeypatch.setattr(self_test, "FORMAT_VERSION", 0),
        "corrupt cache": lambda: next(self_test.get_cache_directory().iterdir()).write_text("{"),
    }
    changes.get(change, lambda: None)()
    assert len(list_cached_decisions(CPU)) == (0 if change in changes else 2)
    assert run_self_test("other" if change == "arguments" else "fast") == set(SUITE.paths)
    assert len(subprocess_runs) == (1 if change == "nothing" else 2)
