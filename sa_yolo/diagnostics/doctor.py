"""Collect versions, devices and check results for a bug report. The machine and exports are covered without torch."""

import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sa_yolo.inference.runtimes import Runtime, is_export, open_runtime, probe
from sa_yolo.system import nvidia
from sa_yolo.system.process import count_usable_cores, describe_cpu

if TYPE_CHECKING:
    import torch

_PACKAGES = (
    "sa-yolo",
    "torch",
    "torchvision",
    "triton",
    "triton-windows",
    "lightning",
    "timm",
    "onnxruntime",
    "openvino",
    "numpy",
    "opencv-python-headless",
    "opencv-python",
    "pillow",
    "av",
)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")


class DiagnosticRow(NamedTuple):
    """One line of the report."""

    title: str
    text: str
    failed: bool = False


def examine_machine() -> list[DiagnosticRow]:
    """Return rows for the system, the packages, the devices, and the kernels' self-check on each GPU."""
    rows = [DiagnosticRow("system", platform.platform()), DiagnosticRow("python", platform.python_version())]
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            rows.append(DiagnosticRow(package, installed.version))
    rows += [DiagnosticRow(name, repr(os.environ[name])) for name in _VARIABLES if name in os.environ]
    rows.append(DiagnosticRow("cpu", describe_cpu(count_usable_cores())))
    rows += [DiagnosticRow("nvidia", f"{gpu.name}, driver {gpu.driver or 'missing'}") for gpu in nvidia.find_gpus()]
    return rows + _examine_torch()


def examine_model(path: Path, device: str = "auto") -> list[DiagnosticRow]:
    """Run a model once, and compare its output with a reference.

    Args:
        path: An export, whose reference is the output stored in it, or a checkpoint, whose reference is its own output
            in float32 on the CPU.
        device: The device for a checkpoint.
    """
    runtime = open_runtime(path, device)
    rows = [
        DiagnosticRow("model", f"{path.absolute().name}, {runtime.metadata.image_size} px"),
        DiagnosticRow("runtime", runtime.description),
    ]
    return [*rows, _check_export(runtime) if is_export(path) else _check_checkpoint(runtime, path)]


def _examine_torch() -> list[DiagnosticRow]:
    if importlib.util.find_spec("torch") is None:
        return [DiagnosticRow("kernel", "not used: torch is not installed, so only exports run here")]
    try:
        import torch
    except (ImportError, OSError) as error:  # such as a missing DLL
        return [DiagnosticRow("torch", f"cannot be imported: {error}", failed=True)]
    from sa_yolo.system import hardware
    from sa_yolo_kernels import why_no_kernel
    from sa_yolo_kernels.backends import KERNEL_DTYPES, find_unmet_requirement

    cpu = torch.device("cpu")
    rows = [
        DiagnosticRow("cpu bfloat16", "yes" if hardware.has_fast_bfloat16("cpu") else "no"),
        DiagnosticRow("torch's CUDA", torch.version.cuda or "none"),
    ]
    advice = hardware.diagnose_unused_gpu()
    if advice is not None:
        rows.append(DiagnosticRow("advice", advice))

    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():  # device_count includes GPUs that fail to initialize
        devices = []
    for device in devices:
        gpu = torch.cuda.get_device_properties(device)
        rows.append(
            DiagnosticRow(str(device), f"{gpu.name}, sm {gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
        )
    if not devices and "TRITON_INTERPRET" in os.environ and find_unmet_requirement(cpu, torch.float32) is None:
        devices = [cpu]
    if not devices:
        rows.append(DiagnosticRow("kernel", "not used: torch sees no CUDA device, so SimAMWS runs in PyTorch"))

    for device in devices:
        for dtype in KERNEL_DTYPES:
            case = f"{str(dtype).removeprefix('torch.')} on {device}"
            reason = why_no_kernel(device, dtype)
            text = f"{case} matches the formula, forward and backward" if reason is None else f"{case}: {reason}"
            rows.append(DiagnosticRow("kernel", text, failed=reason is not None))
    return rows + [row for device in devices if device.type == "cuda" for row in _list_self_tests(device)]


def _list_self_tests(device: "torch.device") -> list[DiagnosticRow]:
    """Return a row for each cached decision of `auto`. A disabled path is not a failure: eager PyTorch runs."""
    from sa_yolo.system import self_test

    rows = [
        DiagnosticRow("self-test", f"{model} on {device}: the {path} is {'on' if is_enabled else 'off'} ({reason})")
        for model, path, (is_enabled, reason) in self_test.list_cached_decisions(device)
    ]
    if not rows:
        return [DiagnosticRow("self-test", f"none yet on {device}; the first `fit` or `predict` runs it")]
    return [*rows, DiagnosticRow("self-test", f"to repeat, delete {self_test.get_cache_directory()}")]


def _check_export(runtime: Runtime) -> DiagnosticRow:
    export_metadata = runtime.metadata.export
    if probe.PROBE_KEY not in export_metadata:
        probe.record_probe(runtime)
        return DiagnosticRow(
            "output", "it runs, but this older export stores no output to compare. Export it again to get one."
        )
    difference = probe.compare_with_probe(runtime, export_metadata[probe.PROBE_KEY])
    remedy = "Copy the export again, or export it in the other format or without --int8."
    return _judge_difference(
        difference, probe.PROBE_TOLERANCES[export_metadata["numbers"]], "the output stored at export", remedy
    )


def _check_checkpoint(runtime: Runtime, path: Path) -> DiagnosticRow:
    from sa_yolo.models.checkpoint import read_checkpoint
    from sa_yolo.torch_inference.runtime import TorchRuntime

    if runtime.metadata.spec["family"] == "faster-rcnn":
        probe.record_probe(runtime)
        return DiagnosticRow(
            "output", "it runs. Faster R-CNN selects its own proposals, so its outputs cannot be compared."
        )
    network = read_checkpoint(path).load_model()
    reference = probe.record_probe(TorchRuntime(network, runtime.metadata, "cpu", exact=True))
    difference = probe.compare_with_probe(runtime, reference)
    return _judge_difference(difference, probe.PROBE_TOLERANCES["float32"], "float32 on the CPU", "Please report this.")


def _judge_difference(
    difference: probe.ProbeDifference, limit: probe.ProbeDifference, reference: str, remedy: str
) -> DiagnosticRow:
    summary = (
        f"boxes differ by {difference.boxes:.1%} (limit {limit.boxes:.0%}), "
        f"logits by {difference.logits:.2f} (limit {limit.logits})"
    )
    if difference.masks:
        summary += f", mask logits by {difference.masks:.1%} (limit {limit.masks:.0%})"
    if difference.is_within(limit):
        return DiagnosticRow("output", f"matches {reference}: {summary}")
    return DiagnosticRow("output", f"does not match {reference}: {summary}. {remedy}", failed=True)
