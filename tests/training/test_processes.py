"""`fit` with loader workers and with several ranks."""

import pickle
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from lightning import Callback, Trainer

import sa_yolo
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.training import checkpoint_io, data_module
from sa_yolo.training.data_setup import resolve_data
from tests.support import TINY_SETTINGS, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires forked workers and the interface lo")
SHORT_RUN = {"accelerator": "cpu", "precision": "32-true", "limit_train_batches": 1}
SCRIPT = """
import time
import sa_yolo
from sa_yolo.training import checkpoint_io

write_checkpoint = checkpoint_io._write_checkpoint
checkpoint_io._write_checkpoint = lambda *arguments: time.sleep(2) or write_checkpoint(*arguments)
print("started", flush=True)
run = sa_yolo.fit({scenes!r}, **{settings}, epochs=1, workers=2, out="run", verbose=False, trainer={trainer})
print("exists", run.best.exists(), run.last.exists(), flush=True)
"""


def list_child_pids():
    return {child.pid for child in psutil.Process().children()}


def test_unguarded_script_returns_on_each_rank_after_checkpoints_exist(scenes):
    monitor = {"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}  # requires a logger on each rank
    trainer = SHORT_RUN | {"devices": 2, "callbacks": [monitor]}
    Path("train.py").write_text(SCRIPT.format(scenes=str(scenes), settings=TINY_SETTINGS, trainer=trainer))
    output = run_python("train.py", GLOO_SOCKET_IFNAME="lo")
    assert output.count("started") == 2  # once for each rank, and never for a worker
    assert output.count("exists True True") == 2


def test_interrupt_flushes_checkpoints_and_stops_workers(scenes, monkeypatch, request):
    # A shell starts a background job with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.current_epoch == 3:
                worker_pids.update(list_child_pids() - pids_before)
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(checkpoint_io, "_WRITE_INTERVAL_SECONDS", 600)
    pids_before, worker_pids = list_child_pids(), set()
    with pytest.raises(KeyboardInterrupt):
        sa_yolo.fit(scenes, **TINY_SETTINGS, epochs=5, workers=2, out="run", trainer=SHORT_RUN, callbacks=[Interrupt()])
    assert len(worker_pids) > 2  # two for train, and the others for val
    assert not worker_pids & list_child_pids()
    last = read_checkpoint("run/last.ckpt")
    assert last.completed_epochs == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_own_trainer_stops_workers(scenes):
    pids_before = list_child_pids()
    module = sa_yolo.DetectionModule(arch="sa-yolo11n", pretrained="none")
    data = sa_yolo.DetectionData(scenes, image_size=64, workers=2)
    data = pickle.loads(pickle.dumps(data))  # as under ddp_spawn
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, **SHORT_RUN)
    for run_stage in (trainer.fit, trainer.test):
        run_stage(module, datamodule=data)
        assert list_child_pids() <= pids_before


def test_gpu_gets_eight_workers(scenes, monkeypatch):
    data = sa_yolo.DetectionData(scenes, image_size=64)
    data.resolved = resolve_data(data.source, "fit")
    data.trainer = Trainer(max_epochs=1, logger=False, accelerator="cpu")
    monkeypatch.setattr(data_module, "count_usable_cores", lambda: 16)
    monkeypatch.setattr(data, "_is_on_gpu", lambda: True)
    assert data.train_dataloader().num_workers == 8
