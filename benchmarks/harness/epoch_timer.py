"""A Lightning callback that times training epochs."""

from typing import Any

from lightning import Callback

from benchmarks.harness import threads
from benchmarks.harness.timer import Timer


class EpochTimer(Callback):
    """Times each epoch until the next one starts, so that validation and checkpointing are included."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.epoch_pixels = 0  # summed over the latest epoch's input images

    def on_train_start(self, *_: Any) -> None:
        threads.apply_target_count()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.timer.start()
        self.epoch_pixels = 0

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        self.epoch_pixels += batch.images.numel() // 3
        self.timer.record_threads()

    def on_train_end(self, *_: Any) -> None:
        self.timer.stop()
