"""The progress bar."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar


class ProgressBar(TQDMProgressBar):
    """Counts epochs from 1, as metrics.csv does, and shows a `DetectionModule`'s mean loss in the epoch."""

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_epoch_start(trainer)
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = pl_module.get_training_losses()["train/loss"]
        if loss:  # on a GPU, none is known until the first read
            self.train_progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.train_progress_bar.update()  # tqdm redraws at most ten times a second
