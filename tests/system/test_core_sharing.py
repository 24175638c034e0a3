"""Training yields CPU cores to other processes, and reclaims them when those exit."""

from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from sa_yolo.system import cpu_load
from sa_yolo.system.threads import limit_threads
from sa_yolo.training.core_sharing import CoreSharing


@pytest.fixture
def simulate_load(monkeypatch):
    """Simulate eight cores. `run(others)` advances the clock while other processes use `others` cores."""
    totals = {"clock": 0.0, "busy_seconds": 0.0, "process_seconds": 0.0}

    def run(others, seconds=1):
        used_cores = min(torch.get_num_threads(), 8 - others)
        totals["clock"] += seconds
        totals["process_seconds"] += used_cores * seconds
        totals["busy_seconds"] += (used_cores + others) * seconds

    monkeypatch.setattr(cpu_load, "_sample_cpu_times", lambda: cpu_load._CpuSample(core_count=8, **totals))
    monkeypatch.setattr(cpu_load, "time", SimpleNamespace(monotonic=lambda: totals["clock"]))
    with limit_threads(1):  # restores the thread count afterwards
        torch.set_num_threads(4)
        monkeypatch.delenv("OMP_NUM_THREADS")
        yield run
        monkeypatch.undo()


def record_thread_counts(run, loads):
    thread_counts = []

    class Model(BoringModel):
        def training_step(self, batch, index):
            thread_counts.append(torch.get_num_threads())
            run(*loads[index])
            return super().training_step(batch, index)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=len(loads), limit_val_batches=0, callbacks=CoreSharing(), **quiet)
    trainer.fit(Model())
    return thread_counts


def test_thread_count_follows_free_cores(simulate_load):
    loads = [(0,), (8, 0.25), (0,), (4.3,), (6,), (7.9,), (0,), (0,), (0,), (7,), (7,)]
    assert record_thread_counts(simulate_load, loads) == [4, 4, 4, 4, 4, 2, 1, 1, 1, 4, 1]
    assert torch.get_num_threads() == 4


def test_thread_count_is_restored_after_error(simulate_load):
    with pytest.raises(TypeError):
        record_thread_counts(simulate_load, [(7,), ()])
    assert torch.get_num_threads() == 4


def test_explicit_thread_count_is_preserved(simulate_load, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert record_thread_counts(simulate_load, [(7,)] * 3) == [4, 4, 4]


def test_cpu_sample_includes_own_load():
    before = cpu_load._sample_cpu_times()
    while cpu_load._sample_cpu_times().process_seconds < before.process_seconds + 0.1:
        pass
    assert cpu_load._sample_cpu_times().busy_seconds >= before.busy_seconds + 0.05
