"""The self-test of the training graph and the fused batch norm. It runs in a subprocess, without Lightning."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.settings import LossGains, Optimization
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.losses.masks import GRID_SIDE
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.detection_model import DetectionModel, calibrate_batch_norm
from sa_yolo.models.factory import build_from_spec
from sa_yolo.models.layers.blocks import build_batch_norm, set_fused_batch_norm
from sa_yolo.system import hardware
from sa_yolo.system.self_test import SelfTestMeasurement
from sa_yolo.training import optimization
from sa_yolo.training.distillation import Teacher
from sa_yolo.training.distillation_step import DistillationStep
from sa_yolo.training.ema import WeightAverage
from sa_yolo.training.graph_step import GraphStep, WeightUpdate
from sa_yolo.training.step import ImageNormalizer, TrainingStep
from sa_yolo_kernels import batch_norm_silu

TRAINING_GRAPH = "CUDA graph for training"
FUSED_BATCH_NORM = "fused batch norm"

_CLASS_COUNT = 3
_MAX_GRADIENT_NORM = 10.0
# The progress and the learning rate of each step. They vary, so that a value that was frozen at capture shows.
_SCHEDULE = ((0.1, 1e-4), (0.2, 2e-4), (0.9, 8e-4))
# A stale input or rate gives an error of 0.75 or more. Gradients differ a little, because atomics sum in any order.
_GRAPH_TOLERANCE = 0.25
_BATCH_NORM_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_BATCH_NORM_SHAPES = ((4, 32, 96, 96), (3, 200, 13, 9))


class _TrainingReplica:
    """A copy of a network with its optimizer and EMA, which trains eagerly or through a graph."""

    def __init__(
        self, network: DetectionModel, teacher: Teacher | None, optimizer_name: Any, dtype: torch.dtype
    ) -> None:
        self.network = copy.deepcopy(network)
        kind = next(network.parameters()).device.type
        self.autocast = partial(torch.autocast, kind, dtype, dtype != torch.float32, cache_enabled=False)
        arguments: tuple[Any, LossGains, ImageNormalizer, bool] = (
            self.network,
            LossGains(),
            lambda images: images / 255,
            False,
        )
        self.step = DistillationStep(*arguments, teacher, None) if teacher else TrainingStep(*arguments)
        settings = Optimization(optimizer_name, ema_decay=0.9, ema_ramp_steps=2)
        self.update = WeightUpdate(
            self._record_and_clip_gradients,
            optimization.build_optimizer(settings, self.network, fused=True),
            WeightAverage(self.network, settings),
        )
        self.graph_step = GraphStep(self.step, self.update)
        self.recorded_gradients: list[Tensor] = []  # of the latest step, before clipping
        self.substitute_gradients: list[Tensor] = []  # if any, the optimizer applies these instead

    def _record_and_clip_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
        self.recorded_gradients = self.recorded_gradients or list(map(torch.empty_like, gradients))
        torch._foreach_copy_(self.recorded_gradients, gradients)
        if self.substitute_gradients:
            torch._foreach_copy_(gradients, self.substitute_gradients)
        optimization.clip_gradients(self.network, _MAX_GRADIENT_NORM)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.update.optimizer.param_groups:
            group["lr"] = rate

    def train_eagerly(self, batch: DetectionBatch, progress: float) -> Tensor:
        clip_gradients, optimizer, average = self.update
        optimizer.zero_grad()
        with self.autocast():
            targets = batch.get_targets(progress)
            terms = torch.stack(list(self.step.compute_losses(batch.images, targets, len(batch.images)).values()))
        (terms.sum() * len(batch.images)).backward()
        clip_gradients()
        optimizer.step()
        average.update(average.get_next_weight())
        average.update_count += 1
        return terms.detach()

    def train_through_graph(self, batch: DetectionBatch, progress: float) -> Tensor:
        self.graph_step.zero_gradients()
        with self.autocast():
            return torch.stack(list(self.graph_step.run(batch, progress, updates_weights=True).values()))

    def list_state(self) -> list[list[Tensor]]:
        """Return the weights, the running statistics and the EMA."""
        buffers = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        return [list(self.network.parameters()), buffers, list(self.update.average.state.values())]


def measure_paths(
    device: torch.device,
    spec: dict[str, Any],
    teacher: str | dict[str, Any] | None,
    optimizer: str,
    dtype: str,
    backend: Any,
    deterministic_mode: int,
    tests_batch_norm: bool,
    batch_shape: Sequence[int] = (4, 3, 256, 320),
) -> Iterator[SelfTestMeasurement]:
    """Yield the measurement of `TRAINING_GRAPH` and then of `FUSED_BATCH_NORM`, on random weights and data.

    Args:
        device: Where to run.
        spec: The fields of the network's `ModelSpec`.
        teacher: The teacher's timm architecture, or the fields of its `ModelSpec`, or None.
        optimizer: muon, adamw or sgd.
        dtype: The feature maps' dtype, float32 or bfloat16.
        backend: What runs SimAMWS.
        deterministic_mode: The run's `torch.get_deterministic_debug_mode()`.
        tests_batch_norm: Whether to measure the second path.
        batch_shape: (batch, 3, height, width) of the test images.
    """
    torch.manual_seed(0)
    torch.set_deterministic_debug_mode(deterministic_mode)
    feature_dtype = getattr(torch, dtype)
    layout = hardware.select_memory_format(device.type, feature_dtype != torch.float32)
    network = build_from_spec(ModelSpec(**spec), _CLASS_COUNT, backend).to(device, memory_format=layout)  # type: ignore[call-overload]
    network.enable_small_box_mode()
    batches = [_make_batch(batch_shape, device, layout, network.spec.masks) for _ in _SCHEDULE]
    random_teacher = _build_teacher(teacher, batches[0].images / 255, layout) if teacher else None
    create_replica = partial(_TrainingReplica, network, random_teacher, optimizer, feature_dtype)
    eager, graphed = create_replica(), create_replica()

    errors = []
    for batch, (progress, rate) in zip(batches, _SCHEDULE, strict=True):
        errors += _compare_step(eager, graphed, batch, progress, rate)
    eager_seconds = hardware.measure_seconds(partial(eager.train_eagerly, batches[0], 0.5), device, 2)
    graph_seconds = hardware.measure_seconds(partial(graphed.train_through_graph, batches[0], 0.5), device)
    yield SelfTestMeasurement(_find_worst(errors), _GRAPH_TOLERANCE, eager_seconds, graph_seconds)
    if not tests_batch_norm:
        return

    # A deep random network amplifies rounding, so the op is compared by itself, and only timed in the network.
    errors = [_compare_batch_norm(shape, device, feature_dtype, layout) for shape in _BATCH_NORM_SHAPES]
    fused = create_replica()
    set_fused_batch_norm(fused.network, True)
    errors += [0 * fused.train_through_graph(batch, 0.5).sum() for batch in batches]  # NaN unless the loss is finite
    fused_seconds = hardware.measure_seconds(partial(fused.train_through_graph, batches[0], 0.5), device)
    yield SelfTestMeasurement(_find_worst(errors), _BATCH_NORM_TOLERANCES[feature_dtype], graph_seconds, fused_seconds)


def _make_batch(
    shape: Sequence[int], device: torch.device, layout: torch.memory_format, has_masks: bool = False
) -> DetectionBatch:
    batch_size, _, height, width = shape
    images = torch.randint(256, shape, dtype=torch.uint8).to(device, memory_format=layout)
    corners, sizes = torch.rand(2, batch_size, 32, 2) * torch.tensor([width, height]) / 2
    boxes = torch.cat([corners, corners + sizes + 4], 2)
    labels = torch.randint(-1, _CLASS_COUNT, (batch_size, 32))
    masks = torch.randint(-1, 2, (batch_size, 32, GRID_SIDE**2), dtype=torch.int8).to(device) if has_masks else None
    return DetectionBatch(images, boxes.to(device), labels.to(device), torch.arange(batch_size), masks)


def _build_teacher(architecture: str | dict[str, Any], images: Tensor, layout: torch.memory_format) -> Teacher:
    backbone: Any
    if isinstance(architecture, str):
        backbone = TimmFeatures(architecture).to(images.device)
    else:
        backbone = build_from_spec(ModelSpec(**architecture), _CLASS_COUNT).backbone.to(images.device)
    calibrate_batch_norm(backbone, images)
    return Teacher("random weights", backbone.eval().requires_grad_(False).to(memory_format=layout), [])


def _compare_step(
    eager: _TrainingReplica, graphed: _TrainingReplica, batch: DetectionBatch, progress: float, rate: float
) -> list[Tensor]:
    """Take one step from the same weights, and return the errors of the loss, the gradient and each change of state.

    Both optimizers apply the graph's gradient, because Adam and Muon amplify rounding noise in small gradients.
    """
    with torch.no_grad():
        for targets, sources in zip(graphed.list_state(), eager.list_state(), strict=True):
            torch._foreach_copy_(targets, sources)
    before = list(map(_flatten, eager.list_state()))
    eager.set_learning_rate(rate)
    graphed.set_learning_rate(rate)
    graphed_terms = graphed.train_through_graph(batch, progress)
    eager.substitute_gradients = graphed.recorded_gradients
    errors = [_compute_error(graphed_terms, eager.train_eagerly(batch, progress))]
    errors.append(_compute_error(_flatten(graphed.recorded_gradients), _flatten(eager.recorded_gradients)))
    for start, actual, expected in zip(before, graphed.list_state(), eager.list_state(), strict=True):
        errors.append(_compute_error(_flatten(actual) - start, _flatten(expected) - start))
    return errors


def _compare_batch_norm(
    shape: Sequence[int], device: torch.device, dtype: torch.dtype, layout: torch.memory_format
) -> Tensor:
    """Return the worst error of the output, the gradients and the running statistics, against float64."""
    x, gradient = (torch.randn(shape).add_(1).to(device, dtype, memory_format=layout) for _ in range(2))
    norm = build_batch_norm(shape[1]).to(device)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    reference = copy.deepcopy(norm).double()
    x, x64 = x.requires_grad_(), x.detach().double().requires_grad_()

    def list_results(output: Tensor, source: Tensor, layer: nn.BatchNorm2d) -> list[Any]:
        gradients = torch.autograd.grad(output, [source, *layer.parameters()], gradient.to(output.dtype))
        return [output.detach(), *gradients, layer.running_mean, layer.running_var]

    actual = list_results(batch_norm_silu(x, norm), x, norm)
    expected = list_results(functional.silu(reference(x64)), x64, reference)
    return torch.stack(list(map(_compute_error, actual, expected))).max()


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _compute_error(actual: Tensor, expected: Tensor) -> Tensor:
    return ((actual - expected).norm() / expected.norm()).float()


def _find_worst(errors: list[Tensor]) -> float:
    """Return the largest error. Unlike Python's `max`, this keeps a NaN."""
    return torch.stack(errors).max().item()
