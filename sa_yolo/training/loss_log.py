"""Accumulate an epoch's training losses on the device, and read them several batches at a time."""

import math

import torch
from torch import Tensor

from sa_yolo.core.errors import UserError


class DivergenceError(UserError):
    """Training produced NaN or infinite values."""


class LossLog:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._unread: list[Tensor] = []
        self._sums: dict[str, float] = {}
        self._batch_count = 0

    def add(self, names: list[str], terms: Tensor) -> None:
        self._names = names
        self._unread.append(terms.detach())

    def read(self) -> None:
        """Synchronize with the device. Raise DivergenceError for the first batch whose loss is not finite."""
        rows = torch.stack(self._unread).tolist() if self._unread else []
        self._unread = []
        for row in rows:
            terms = dict(zip(self._names, row, strict=True))
            non_finite_names = [name for name, term in terms.items() if not math.isfinite(term)]
            if non_finite_names:
                raise DivergenceError(
                    f"the {' and '.join(non_finite_names)} loss of batch {self._batch_count + 1} is not finite"
                )
            self._batch_count += 1
            self._sums = {name: self._sums.get(name, 0.0) + term for name, term in terms.items()}

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each term over the batches that have been read."""
        return {name: total / self._batch_count for name, total in self._sums.items()}


def name_losses(split: str, losses: dict[str, float]) -> dict[str, float]:
    """Return each term and their sum, under their metric names."""
    return {f"{split}/{term}_loss": value for term, value in losses.items()} | {f"{split}/loss": sum(losses.values())}
