"""The callback that validates and saves the EMA of the weights."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sa_yolo.config.settings import Optimization
from sa_yolo.training.ema import WeightAverage


class EmaCallback(Callback):
    """Writes the keys of Lightning's `WeightAveraging`, which is not used because it waits for the GPU at each step."""

    def __init__(self, optimization: Optimization) -> None:
        self.optimization = optimization
        self.average: WeightAverage | None = None  # set when training starts
        self._resumed_state: dict[str, Tensor] = {}
        self._resumed_update_count = 0

    @property
    def update_count(self) -> int:
        """The number of optimizer steps that the average includes."""
        return self.average.update_count if self.average else self._resumed_update_count

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.average = WeightAverage(pl_module, self.optimization, self._resumed_state, self.update_count)
        self._resumed_state = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.average and trainer.global_step > self.update_count:  # otherwise a CUDA graph has made the update
            self.average.update(self.average.get_next_weight())
            self.average.update_count = trainer.global_step

    def on_train_end(self, *_: Any) -> None:
        """Leave the module with the EMA weights, which are the ones that were validated."""
        if self.average:
            self.average.copy_to_module()

    def on_validation_epoch_start(self, *_: Any) -> None:
        if self.average:
            self.average.swap()

    def on_validation_epoch_end(self, *_: Any) -> None:
        if self.average:
            self.average.swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["current_model_state"] = checkpoint["state_dict"]
        checkpoint["state_dict"] = checkpoint["state_dict"] | (self.average.state if self.average else {})
        checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self.update_count)}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return  # evaluation uses the EMA, which is the `state_dict`
        self._resumed_state = dict(checkpoint["state_dict"])
        self._resumed_update_count = int(checkpoint["averaging_state"]["n_averaged"])
        pl_module.load_state_dict(checkpoint["current_model_state"])
