"""Resolve a box loss by name, and adapt a user's function to the `BoxLoss` signature."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sa_yolo.config.registry import BOX_LOSS_REGISTRY
from sa_yolo.core.errors import UserError
from sa_yolo.losses.iou import BOX_LOSSES, BoxLoss
from sa_yolo.losses.terms import Progress


def resolve_box_loss(name: str) -> BoxLoss:
    """Return the built-in, registered or installed box loss `name`."""
    return BOX_LOSSES[name] if name in BOX_LOSSES else CustomBoxLoss(name, BOX_LOSS_REGISTRY.load_custom(name))


class CustomBoxLoss:
    """Calls a user's function on the matched pairs only.

    Padding has zero-area boxes, on which most IoU variants give NaN, and it would bias any batch statistic. Dropping it
    makes shapes data-dependent, so this loss cannot be part of a CUDA graph.
    """

    def __init__(self, name: str, function: Callable[..., Tensor]) -> None:
        self.name = name
        self.function = function
        self._progress_parameter = _find_progress_parameter(name, function)

    def __call__(self, predicted: Tensor, target: Tensor, progress: Progress, is_matched: Tensor | None) -> Tensor:
        predicted, target = torch.broadcast_tensors(predicted, target)
        if is_matched is None:
            is_matched = torch.ones_like(predicted[..., 0], dtype=torch.bool)
        predicted, target = predicted[is_matched].float(), target[is_matched].float()
        # With no pair, the empty sum keeps the result in the autograd graph.
        losses = self._compute_pair_losses(predicted, target, float(progress)) if len(predicted) else predicted.sum(1)
        return losses.new_zeros(is_matched.shape).masked_scatter(is_matched, losses)

    def _compute_pair_losses(self, predicted: Tensor, target: Tensor, progress: float) -> Tensor:
        parameter = self._progress_parameter
        if parameter is None:
            losses = self.function(predicted, target)
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            losses = self.function(predicted, target, progress)
        else:
            losses = self.function(predicted, target, **{parameter.name: progress})
        pair_count = len(predicted)
        if not isinstance(losses, Tensor) or losses.shape not in ((pair_count,), (pair_count, 1)):
            actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise UserError(
                f"The box loss {self.name!r} must return a tensor of shape ({pair_count},) for {pair_count} pairs of "
                f"boxes, got {actual}. Return one value for each pair, with no reduction over the pairs."
            )
        return losses.flatten()


def _find_progress_parameter(name: str, function: Callable[..., Tensor]) -> inspect.Parameter | None:
    """Return the parameter named `progress`, or else a third required one. An optional third one is often `eps`."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a function that is implemented in C may have no signature
        return None
    parameters = signature.parameters.values()
    required = [
        parameter
        for parameter in list(parameters)[2:]
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    progress = signature.parameters.get("progress")
    if progress is None and required and required[0].kind is not inspect.Parameter.KEYWORD_ONLY:
        progress = required[0]
    try:
        if progress is None:
            signature.bind(None, None)
        elif progress.kind is progress.POSITIONAL_ONLY:
            signature.bind(None, None, None)
        else:
            signature.bind(None, None, **{progress.name: None})
    except TypeError:
        raise UserError(
            f"The box loss {name!r} must accept (predicted, target) or (predicted, target, progress), got {signature}. "
            "Bind other parameters with functools.partial."
        ) from None
    return progress
