"""Replay a whole training step as one CUDA graph: forward, loss, backward, clipping, optimizer and EMA."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.system.cuda_graph import CudaGraphRunner, is_capturing
from sa_yolo.training.ema import WeightAverage
from sa_yolo.training.step import TrainingStep, pad_boxes_for_graph


class WeightUpdate(NamedTuple):
    """What follows the backward pass of a batch that ends a gradient accumulation window."""

    clip_gradients: Callable[[], None]
    optimizer: torch.optim.Optimizer  # fused, because only then can it read its learning rates from the device
    average: WeightAverage


class GraphStep:
    """Run `step` and its backward pass, and optionally `update`, through CUDA graphs.

    Values that change at every step (progress, learning rates, EMA weight) are inputs of the graph. Other Python state
    that the step depends on is part of the graph's signature, so a callback that freezes a layer or changes a
    hyperparameter gets a new graph.
    """

    def __init__(self, step: TrainingStep, update: WeightUpdate) -> None:
        self.step = step
        self.update = update
        self._parameters = list(step.network.parameters())
        self._modules = list(step.network.modules())
        self._device = self._parameters[0].device
        self.runner = CudaGraphRunner(self._execute, self._device)
        self._gradients: dict[Tensor, Tensor] = {}  # by parameter; static buffers, shared by all graphs
        self._loss_names: list[str] = []

    def zero_gradients(self) -> None:
        """Start a gradient accumulation window."""
        if self._gradients:
            torch._foreach_zero_(list(self._gradients.values()))

    def attach_gradients(self) -> None:
        """Set each trained parameter's `grad` to its accumulated gradient."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient if parameter.requires_grad else None

    def run(self, batch: DetectionBatch, progress: float, updates_weights: bool) -> LossTerms:
        """Accumulate the gradient of the loss summed over the batch's images, and return the detached loss terms.

        Args:
            batch: The labelled images, on the device.
            progress: The finished fraction of training.
            updates_weights: Whether to apply `update` too, at the optimizer's current learning rates.
        """
        labelled_count = len(batch.images)
        batch = pad_boxes_for_graph(self.step.extend_batch(batch))
        rates = [group["lr"] for group in self.update.optimizer.param_groups]
        values = [progress, self.update.average.get_next_weight(), *rates]
        scalars = torch.tensor(values, dtype=torch.float32, pin_memory=self._device.type == "cuda")
        frozen_state = self._get_frozen_state(updates_weights)
        (terms,) = self.runner(*batch[:3], batch.masks, scalars, labelled_count, updates_weights, frozen_state)
        if updates_weights:
            self.update.average.update_count += 1
        return dict(zip(self._loss_names, terms.clone(), strict=True))

    def _get_frozen_state(self, updates_weights: bool) -> Hashable:
        groups = self.update.optimizer.param_groups if updates_weights else []
        return (
            tuple(parameter.requires_grad for parameter in self._parameters),
            tuple(module.training for module in self._modules),
            repr([[value for key, value in group.items() if key not in ("params", "lr")] for group in groups]),
        )

    def _execute(
        self,
        images: Tensor,
        boxes: Tensor,
        labels: Tensor,
        masks: Tensor | None,
        scalars: Tensor,
        labelled_count: int,
        updates_weights: bool,
        _frozen_state: Hashable,
    ) -> Sequence[Tensor]:
        progress, average_weight, *rates = scalars
        kind = self._device.type
        # Autocast's cached casts of the weights would be left out of the graph, and go stale.
        with torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False):
            losses = self.step.compute_losses(images, Targets(boxes, labels, progress, masks), labelled_count)
        self._loss_names = list(losses)
        terms = torch.stack(list(losses.values()))
        with torch.autocast(kind, enabled=False):
            self._accumulate_gradients(terms.sum() * labelled_count)
            if updates_weights:
                self.attach_gradients()
                self.update.clip_gradients()
                with _use_device_rates(self.update.optimizer, rates):
                    self.update.optimizer.step()
                self.update.average.update(average_weight)
        return [terms.detach()]

    def _accumulate_gradients(self, loss: Tensor) -> None:
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        buffers, gradients = [], []
        for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True):
            if gradient is None:
                continue
            if parameter not in self._gradients:  # only in an eager call, so the buffer is outside the graphs' pool
                self._gradients[parameter] = torch.zeros_like(parameter)
            buffers.append(self._gradients[parameter])
            # One tensor with other strides would make the foreach operator launch a kernel for each tensor.
            is_aligned = _has_same_layout(gradient, parameter)
            gradients.append(gradient if is_aligned else torch.empty_like(parameter).copy_(gradient))
        torch._foreach_add_(buffers, gradients)


def _has_same_layout(first: Tensor, second: Tensor) -> bool:
    return all(first.stride(axis) == second.stride(axis) for axis, size in enumerate(first.shape) if size > 1)


@contextmanager
def _use_device_rates(optimizer: torch.optim.Optimizer, rates: Sequence[Tensor]) -> Iterator[None]:
    """Outside the block the groups hold Python floats, which is what callbacks and checkpoints expect."""
    originals = [dict(group) for group in optimizer.param_groups]
    try:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = is_capturing()  # a fused step ignores it, but PyTorch checks it
        yield
    finally:
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            group.update(original)
