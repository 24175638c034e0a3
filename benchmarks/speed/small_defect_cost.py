"""The latency and training memory that the insulator paper's modules add to YOLOv5s with P2, at 640 px."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

import sa_yolo
from benchmarks.harness import timing
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.harness.timing import DEVICE
from sa_yolo.config.settings import LossGains
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.losses.terms import Targets
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.inference_wrapper import compute_model_statistics
from sa_yolo.system import hardware
from sa_yolo.torch_inference.runtime import TorchRuntime

MODULES = ("p2", "p2-asff", "p2-asff-dam", "p2-asff-edam")
STEP_ROUNDS = {"full": 3, "quick": 1, "tiny": 1}
LATENCY_ROUNDS = {"full": 60, "quick": 15, "tiny": 1}
_CLASS_COUNT = 3
_HALF = hardware.has_fast_bfloat16(DEVICE.type)
_LAYOUT = hardware.select_memory_format(DEVICE.type, _HALF)


def build_timing_model(arch: str) -> DetectionModel:
    """Build an untrained model with the run time of a trained one."""
    network = sa_yolo.build_model(arch, _CLASS_COUNT).to(DEVICE, memory_format=_LAYOUT)
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # real statistics, or activations decay to slow denormal numbers
        elif name.endswith("control"):
            torch.nn.init.normal_(layer.weight, std=0.1)  # sampling offsets of a pixel or two, as trained ones may
    return network


def run_training_step(network: DetectionModel, images: Tensor) -> None:
    """Run forward and backward, with one small box in each image."""
    box = images.new_tensor([0.14, 0.14, 0.2, 0.19]) * images.shape[-1]
    labels = torch.zeros(len(images), 1, dtype=torch.long, device=DEVICE)
    targets = Targets(box.repeat(len(images), 1, 1), labels, 0)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=_HALF):
        terms = network.compute_losses(images, targets, LossGains())
    sum(terms.values()).backward()
    network.zero_grad()


def _format_table_row(row: Row, baseline: Row) -> Row:
    titles = {"gflops": "GFLOPs", "p50_ms": "latency, ms", "step_ms": "a step, ms", "step_peak_mb": "its peak MB"}
    cells = {title: f"{row[key]:.1f} ({row[key] / baseline[key] - 1:+.0%})" for key, title in titles.items()}
    return {"arch": row["arch"]} | cells


def main(arguments: list[str] | None = None) -> None:
    options = build_argument_parser(__doc__).parse_args(arguments)
    report = BenchmarkReport("small_defect_cost", options)
    is_tiny = options.effort == "tiny"
    family = "yolov5n" if is_tiny else "yolov5s"
    size = 64 if is_tiny else 640
    batch = 2 if is_tiny else 8
    architectures = [f"{family}-{modules}" for modules in MODULES]
    networks = {arch: build_timing_model(arch) for arch in architectures}
    images = torch.rand(batch, 3, size, size, device=DEVICE).contiguous(memory_format=_LAYOUT)

    steps = {arch: partial(run_training_step, network, images) for arch, network in networks.items()}
    step_times = timing.time_interleaved(steps, STEP_ROUNDS[options.effort])
    step_peaks = {arch: timing.measure_peak_megabytes(step) for arch, step in steps.items()}

    # A runtime modifies its model for inference, so this follows the training steps.
    runtimes = {arch: TorchRuntime(network, ModelMetadata({}, [], size)) for arch, network in networks.items()}
    image = (255 * images[:1]).permute(0, 2, 3, 1).byte().cpu().numpy()
    predictions = {arch: partial(runtime, image) for arch, runtime in runtimes.items()}
    latencies = timing.time_interleaved(predictions, LATENCY_ROUNDS[options.effort])

    rows = [
        {
            "arch": arch,
            "gflops": compute_model_statistics(network.spec, _CLASS_COUNT, size)["gflops"],
            **timing.compute_percentiles(latencies[arch]),
            "step_ms": float(np.median(step_times[arch])),
            "step_peak_mb": step_peaks[arch],
        }
        for arch, network in networks.items()
    ]
    title = f"One image's latency at {size} px, and a training step at batch {batch}"
    report.finish(rows, {title: [_format_table_row(row, rows[0]) for row in rows]})


if __name__ == "__main__":
    main()
