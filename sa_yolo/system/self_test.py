"""Decide which fast GPU paths `auto` enables, from a cached self-test on the user's GPU.

The self-test runs in a subprocess, so a crash or a corrupt CUDA context cannot affect the caller. A suite is a module
with a generator `measure_paths(device, **arguments)`, which yields one `SelfTestMeasurement` for each fast path.
"""

import hashlib
import importlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sa_yolo.io import files
from sa_yolo.system import nvidia

FORMAT_VERSION = 1  # increment it when a fast path changes, so that cached results are measured again
TIMEOUT_SECONDS = 300
_CACHE_NAME = "self-test"
_OUT_OF_MEMORY_STATUS = 75  # EX_TEMPFAIL

_logger = logging.getLogger(__name__)


class SelfTestSuite(NamedTuple):
    """The module that measures some fast paths, and their names in the order in which it yields them."""

    module: str
    paths: tuple[str, ...]


class SelfTestMeasurement(NamedTuple):
    """A fast path's relative error against the path that it replaces, and the seconds that each takes."""

    error: float
    tolerance: float
    baseline_seconds: float
    fast_seconds: float


class SelfTestDecision(NamedTuple):
    """Whether `auto` uses a fast path, and why."""

    is_enabled: bool
    reason: str


def decide_fast_path(measurement: SelfTestMeasurement) -> SelfTestDecision:
    """Enable a fast path if it is correct and not slower."""
    if not measurement.error <= measurement.tolerance:  # also true for NaN
        return SelfTestDecision(
            False, f"its error is {measurement.error:.2g}, over the limit of {measurement.tolerance:g}"
        )
    times = f"{measurement.fast_seconds * 1000:.1f} ms against {measurement.baseline_seconds * 1000:.1f} ms without it"
    if measurement.fast_seconds > measurement.baseline_seconds:
        return SelfTestDecision(False, f"it is slower, at {times}")
    return SelfTestDecision(True, times)


def get_enabled_paths(
    suite: SelfTestSuite, device: torch.device, model_name: str, arguments: Mapping[str, Any]
) -> set[str]:
    """Return the paths of `suite` that pass on `device`, and log one line for each that does not.

    Args:
        suite: The fast paths to test.
        device: A CUDA device.
        model_name: The architecture's name, for messages.
        arguments: JSON-serializable keyword arguments of the suite's `measure_paths`. They are part of the cache key.
    """
    key = {"format_version": FORMAT_VERSION, "suite": suite.module, "arguments": arguments}
    key |= {"environment": describe_environment(device)}
    digest = hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=16).hexdigest()
    decisions = {}
    with suppress(OSError):  # with no cache directory, the self-test runs every time
        decisions = _read_decisions(get_cache_directory() / f"{digest}.json")
    if set(decisions) != set(suite.paths):
        _logger.warning("Self-testing the fast GPU paths for %s. `sa-yolo doctor` shows the result.", model_name)
        decisions, is_conclusive = _run_suite(suite, device, arguments)
        if is_conclusive:
            with suppress(OSError):
                record = key | {"model": model_name, "decisions": decisions}
                files.write_json(get_cache_directory() / f"{digest}.json", record)
    for path, decision in decisions.items():
        if not decision.is_enabled:
            _logger.warning("The %s is off: %s.", path, decision.reason)
    return {path for path, decision in decisions.items() if decision.is_enabled}


def list_cached_decisions(device: torch.device) -> list[tuple[str, str, SelfTestDecision]]:
    """Return (model name, path, decision) for each cached self-test that is valid on `device`."""
    expected = {"format_version": FORMAT_VERSION, "environment": describe_environment(device)}
    rows = []
    cache_paths = []
    with suppress(OSError):
        cache_paths = list(get_cache_directory().glob("*.json"))
    for cache_path in cache_paths:
        with suppress(OSError, ValueError):
            record = json.loads(cache_path.read_bytes())
            if expected.items() <= record.items():
                rows += [(record["model"], path, decision) for path, decision in _read_decisions(cache_path).items()]
    return sorted(rows)


def get_cache_directory() -> Path:
    """Return the directory of cached decisions. Deleting it repeats the self-tests."""
    return files.get_cache_directory(_CACHE_NAME)


def describe_environment(device: torch.device) -> dict[str, Any]:
    """Return the hardware and software for which a decision holds."""
    return {
        "gpu": torch.cuda.get_device_name(device),
        "drivers": sorted({gpu.driver or "" for gpu in nvidia.find_gpus()}),
        "torch": str(torch.__version__),
        "triton": [
            distribution.version
            for name in ("triton", "triton-windows")
            for distribution in importlib.metadata.distributions(name=name)
        ],
    }


def _read_decisions(cache_path: Path) -> dict[str, SelfTestDecision]:
    try:
        return {path: SelfTestDecision(*row) for path, row in json.loads(cache_path.read_bytes())["decisions"].items()}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _run_suite(
    suite: SelfTestSuite, device: torch.device, arguments: Mapping[str, Any]
) -> tuple[dict[str, SelfTestDecision], bool]:
    """Return each path's decision, and whether to cache them. Low memory, a timeout or a kill may not recur."""
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "measurements.jsonl")
        results_path.touch()
        # -P keeps the working directory out of the import path; PYTHONPATH gives the subprocess this process's own.
        command = [sys.executable, "-P", "-m", __name__, suite.module, str(device), json.dumps(arguments), results_path]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            process = subprocess.run(
                list(map(str, command)),
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
            failure, is_conclusive = _describe_failure(process)
        except subprocess.TimeoutExpired:
            failure, is_conclusive = f"timed out after {TIMEOUT_SECONDS} s", False
        measurements = [SelfTestMeasurement(*json.loads(line)) for line in results_path.read_text().splitlines()]
    decisions = dict.fromkeys(suite.paths, SelfTestDecision(False, f"the self-test {failure}"))
    decisions |= zip(suite.paths, map(decide_fast_path, measurements), strict=False)
    return decisions, is_conclusive or len(measurements) == len(suite.paths)


def _describe_failure(process: subprocess.CompletedProcess[str]) -> tuple[str, bool]:
    if process.returncode == _OUT_OF_MEMORY_STATUS:
        return "ran out of GPU memory", False
    if process.returncode < 0:
        return f"was killed by signal {-process.returncode}", False
    last_lines = process.stdout.strip().splitlines() or [f"exit status {process.returncode}"]
    return f"failed ({last_lines[-1][:300]})", True


def _measure_suite(module_name: str, device_name: str, arguments: str, results_path: str) -> int:
    """Append each measurement as it is made, so that a later crash keeps it. Print the cause of a failure."""
    try:
        module = importlib.import_module(module_name)
        for measurement in module.measure_paths(torch.device(device_name), **json.loads(arguments)):
            with open(results_path, "a") as results:
                print(json.dumps(measurement), file=results)
    except Exception as error:  # CUDA, cuDNN and Triton errors share no narrower base class
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            return _OUT_OF_MEMORY_STATUS
        first_line, _, _ = str(error).strip().partition("\n")
        print(f"{type(error).__name__}: {first_line}")
        raise
    return 0


if __name__ == "__main__":
    sys.exit(_measure_suite(*sys.argv[1:]))
