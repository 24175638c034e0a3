"""Limit CPU training to the cores that other processes are not using."""

import os
from collections import deque
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from sa_yolo.system.cpu_load import CpuLoadMeter

_INTERVAL_SECONDS = 1.0  # shorter bursts of load are ignored
_FIRST_INTERVAL_SECONDS = 0.4  # ends before the first step; less is unreliable with the system's 10 ms ticks
_WINDOW_SIZE = 3  # a core is reused only if it was free in this many intervals


class CoreSharing(Callback):
    """Limits torch's thread count to the number of free cores, and restores it at the end.

    An operator's threads spin-wait for each other thousands of times in a step. If one is descheduled, all of them spin
    until it runs again, and a step takes ten times as long.

    The thread count changes the summation order, and so a seeded run's last digits. It is therefore left unchanged if
    `--threads` or OMP_NUM_THREADS has set it, or if the Trainer is `deterministic`.
    """

    def __init__(self) -> None:
        self._meter: CpuLoadMeter | None = None
        self._max_thread_count = 1
        self._free_cores: deque[float] = deque(maxlen=_WINDOW_SIZE)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._max_thread_count = torch.get_num_threads()
        is_fixed = "OMP_NUM_THREADS" in os.environ or torch.are_deterministic_algorithms_enabled()
        if trainer.strategy.root_device.type == "cpu" and self._max_thread_count > 1 and not is_fixed:
            self._meter = CpuLoadMeter()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._adjust_thread_count()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._adjust_thread_count()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._restore_thread_count()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._restore_thread_count()

    def _adjust_thread_count(self) -> None:
        if self._meter is None:
            return
        free = self._meter.measure_free_cores(_INTERVAL_SECONDS if self._free_cores else _FIRST_INTERVAL_SECONDS)
        if free is not None:
            self._free_cores.append(free)
            thread_count = max(1, round(min(self._free_cores)))
            self._set_thread_count(min(thread_count, self._max_thread_count))

    def _restore_thread_count(self) -> None:
        if self._meter is not None:
            self._meter = None
            self._free_cores.clear()
            self._set_thread_count(self._max_thread_count)

    def _set_thread_count(self, thread_count: int) -> None:
        if thread_count != torch.get_num_threads():  # setting it empties oneDNN's cache
            torch.set_num_threads(thread_count)
