"""Recalibrate batch norm statistics before the early validations."""

from collections import deque
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

_BATCH_COUNT = 4
_MIN_IMAGE_COUNT = 16  # statistics from fewer images are worse than the lagging ones


class BatchNormRecalibration(Callback):
    """Recomputes batch norm statistics before each early validation, on the last few training batches.

    The running statistics lag about 30 steps behind the weights, which lowers val metrics while those change quickly.
    This must follow `EmaCallback` in the callbacks, so that the statistics match the EMA weights.
    """

    def __init__(self, until_step: int) -> None:
        self.until_step = until_step
        self._image_batches: deque[Tensor] = deque(maxlen=_BATCH_COUNT)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._image_batches.clear()  # so that a resumed run uses the same batches

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, _: int
    ) -> None:
        if trainer.global_step < self.until_step:
            self._image_batches.append(batch.images)
        else:
            self._image_batches.clear()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if sum(map(len, self._image_batches)) >= _MIN_IMAGE_COUNT and trainer.state.fn == "fit":
            with trainer.precision_plugin.forward_context():
                torch.optim.swa_utils.update_bn(self._image_batches, pl_module)
