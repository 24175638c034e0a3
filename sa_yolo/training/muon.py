"""Muon (Jordan et al., 2024): each weight matrix steps along its momentum with all singular values set near 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sa_yolo.system import hardware
from sa_yolo.system.cuda_graph import run_concurrently

# In sequence, these odd polynomials map singular values from 0.003 up to between 0.78 and 1.22. Each is the best
# fit to 1 over the previous output range, with a 2% margin for rounding, as in Polar Express (Amsel et al., 2025).
_POLYNOMIALS = (
    (8.2218, -23.3469, 16.6338),
    (3.9728, -2.8449, 0.517),
    (3.4735, -2.5057, 0.481),
    (2.5044, -1.7907, 0.4071),
)
_UPDATE_RMS = 0.28  # for a learning rate of 1; AdamW's is about 0.2
# The stem, depthwise convolutions and few-class outputs are too narrow to orthogonalize.
_MIN_INPUT_CHANNELS = 4
_MIN_OUTPUT_CHANNELS = 9


def _compute_updates(same_shape_weights: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the orthogonalized gradient of each weight in `same_shape_weights`, which share one shape."""
    # With the inputs last, a channels-last weight is a matrix without a copy.
    stack = torch.stack([weight.grad.movedim(1, -1).flatten(1) for weight in same_shape_weights])  # type: ignore[union-attr]
    updates = _orthogonalize(stack.mT).mT.contiguous() if _is_tall(stack) else _orthogonalize(stack)
    return updates.view(-1, *same_shape_weights[0].movedim(1, -1).shape).movedim(-1, 2).unbind()


def _is_tall(stack: Tensor) -> bool:
    return stack.shape[1] > stack.shape[2]


def _orthogonalize(wide: Tensor) -> Tensor:
    x = wide.to(torch.bfloat16 if hardware.has_fast_bfloat16(wide.device.type) else torch.float32)
    gram = x @ x.mT
    # This bounds the largest singular value more tightly than the matrix's own norm does, and takes less work.
    bound = (gram.norm(dim=(1, 2), keepdim=True) + 1e-16).sqrt()
    x = x / bound
    gram = gram / bound / bound
    for step, (linear, cubic, quintic) in enumerate(_POLYNOMIALS):
        if step:
            gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mul_(_UPDATE_RMS * x.shape[2] ** 0.5).to(wide.dtype)


class Muon(torch.optim.AdamW):
    """Uses AdamW for non-matrix parameters. PyTorch's Muon rejects convolutions, and does not batch matrices."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None and _is_matrix(weight):
                    by_shape.setdefault(weight.shape, []).append(weight)
            if by_shape:
                with torch.autocast(group["params"][0].device.type, enabled=False):
                    self._step_matrices(list(by_shape.values()), group)
        super().step()
        return loss

    def _step_matrices(self, weights_by_shape: list[list[Tensor]], group: dict[str, Any]) -> None:
        weights = [weight for same_shape_weights in weights_by_shape for weight in same_shape_weights]
        beta = group["betas"][0]
        for weight in weights:
            if not self.state[weight]:
                # AdamW expects a step count in every state that it loads.
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        gradients: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        torch._foreach_lerp_(gradients, momenta, beta)  # Nesterov's lookahead
        updates_by_shape = run_concurrently(
            [partial(_compute_updates, same_shape_weights) for same_shape_weights in weights_by_shape],
            weights[0].device,
        )
        updates = [update for shape_updates in updates_by_shape for update in shape_updates]
        learning_rate = group["lr"]
        torch._foreach_mul_(weights, 1 - learning_rate * group["weight_decay"])
        if isinstance(learning_rate, Tensor):  # in a CUDA graph, where `alpha` would be read on the host
            torch._foreach_mul_(updates, learning_rate)
            learning_rate = 1
        torch._foreach_add_(weights, updates, alpha=-learning_rate)
        for weight in weights:
            weight.grad = None  # so that AdamW skips it


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.shape[0] >= _MIN_OUTPUT_CHANNELS and weight.shape[1] >= _MIN_INPUT_CHANNELS
