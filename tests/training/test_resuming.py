"""A resume changes nothing that it was not asked to change, and loses nothing."""

import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback

import sa_yolo
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.system import hardware
from sa_yolo.training import best_epoch
from tests.support import TINY, TINY_SETTINGS, read_history, run_cli, run_failing_cli, start_python


@pytest.fixture(scope="module")
def one_epoch_run(scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one-epoch")
    sa_yolo.fit(
        scenes, **TINY_SETTINGS, epochs=1, out=directory, trainer={"accelerator": "cpu", "precision": "32-true"}
    )
    return directory


def test_resume_converts_optimizer_state_layout(one_epoch_run, monkeypatch):
    class Check(Callback):
        def on_train_batch_start(self, trainer, *_):
            moments = [
                (weight, state["momentum"])
                for weight, state in trainer.optimizers[0].state.items()
                if "momentum" in state
            ]
            assert any(weight.shape[2:] == (3, 3) for weight, _ in moments)
            assert all(moment.stride() == weight.stride() for weight, moment in moments)
            assert all(weight.is_contiguous() for weight, _ in moments)
            assert trainer.precision == "32-true"

    shutil.copytree(one_epoch_run, "run")
    monkeypatch.setattr(hardware, "select_memory_format", lambda *_: torch.contiguous_format)  # as on a GPU in float32
    assert len(sa_yolo.fit(resume="run/last.ckpt", epochs=2, callbacks=[Check()]).history) == 2


def test_resume_after_max_steps_logs_no_duplicate_epoch(scenes, one_epoch_run, capsys):
    run_cli("fit", scenes, *TINY, "--model.init", one_epoch_run / "best.ckpt", "--trainer.max_steps=4", "--out=run")
    assert "--trainer.max_steps" in run_failing_cli(capsys, "fit", "--ckpt_path=run/last.ckpt")
    for steps in (6, 10):
        run_cli("fit", "--ckpt_path=run/last.ckpt", f"--trainer.max_steps={steps}")
    rows = read_history("run")
    assert [row["epoch"] for row in rows] == list(range(1, len(rows) + 1))
    assert [row["step"] for row in rows] == sorted({row["step"] for row in rows})
    assert rows[-1]["step"] == 10
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init"] == str(one_epoch_run / "best.ckpt")


@pytest.mark.parametrize("val_changes", [False, True])
def test_resume_keeps_best_over_worse_epoch(trained, demo_scenes, val_changes):
    shutil.copytree(trained, "run")
    shutil.copytree(demo_scenes, "photos")
    if val_changes:
        next(Path("photos/images/val").rglob("*.*")).unlink()
    best = read_checkpoint("run/best.ckpt")

    class CorruptWeights(Callback):
        def on_validation_batch_start(self, trainer, module, *_):
            module.network.head.bins.data.zero_()

    trainer = {"limit_train_batches": 1}
    run = sa_yolo.fit("photos", resume="run/last.ckpt", epochs=15, trainer=trainer, callbacks=[CorruptWeights()])
    assert run.history[-1]["val/map50"] == 0
    assert (run.best_epoch, run.val["images"]) == (best.completed_epochs, 21 - val_changes)
    assert run.val["map50"] > 0.5
    torch.testing.assert_close(read_checkpoint(run.best).weights, best.weights, rtol=0, atol=0)


def test_resume_reevaluates_best_after_label_change(one_epoch_run, scenes):
    shutil.copytree(one_epoch_run, "run")
    content = torch.load("run/best.ckpt")
    content["callbacks"]["RunRecorder"]["best"]["fitness"] = 1.0
    torch.save(content, "run/best.ckpt")
    assert sa_yolo.fit(resume="run/last.ckpt", epochs=2).best_epoch == 1

    shutil.copytree(scenes, "photos")
    next(Path("photos/labels/val").rglob("*.txt")).write_text("0 0.5 0.5 0.2 0.2")
    sa_yolo.fit("photos", resume="run/last.ckpt", epochs=3)
    assert best_epoch.NOT_VALIDATED < torch.load("run/last.ckpt")["callbacks"]["RunRecorder"]["best"]["fitness"] < 1


def test_fit_writes_fallback_for_locked_file(scenes, monkeypatch):
    replace = os.replace

    def replace_as_on_windows(source, target):
        if Path(target).name in ("metrics.csv", "last.ckpt") and Path(target).exists():
            raise PermissionError(13, "The process cannot access the file")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    run = sa_yolo.fit(scenes, **TINY_SETTINGS, epochs=2, out="run")
    assert (run.last.name, read_checkpoint(run.last).completed_epochs) == ("last.new.ckpt", 2)
    assert len(Path("run/metrics.new.csv").read_text().splitlines()) == 3
    assert "metrics.new.csv" in "".join(run.notes)


def test_fit_locks_output_directory_until_sigterm(scenes, capsys):
    class ConcurrentRun(Callback):
        def on_fit_start(self, *_):  # nothing has been written yet
            assert "locked by another process" in run_failing_cli(capsys, "fit", scenes, *TINY, "--out=run")

        def on_train_batch_end(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        sa_yolo.fit(scenes, **TINY_SETTINGS, out="run", callbacks=[ConcurrentRun()])
    assert stop.value.code == 143


def launch_two_nodes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    fit = ["-m", "sa_yolo", "fit", "--trainer.num_nodes=2", "--trainer.accelerator=cpu", *arguments]
    return [start_python(*torchrun, f"--node-rank={node}", *fit, GLOO_SOCKET_IFNAME="lo") for node in range(2)]


@pytest.mark.skipif(not Path("/sys/class/net/lo").exists(), reason="names Linux's loopback interface")
def test_torchrun_nodes_resume_in_one_directory(scenes):
    nodes = launch_two_nodes(scenes, *TINY, "--epochs=500")
    try:
        while not Path("runs/fit-1/last.ckpt").exists():
            assert all(node.poll() is None for node in nodes), [node.communicate() for node in nodes]
            time.sleep(0.05)
    finally:
        for node in nodes:
            node.terminate()
    for node in nodes:
        node.communicate()
    assert all(node.returncode for node in nodes)

    epochs = read_checkpoint("runs/fit-1/last.ckpt").completed_epochs + 1
    for node in launch_two_nodes("--ckpt_path=runs/fit-1/last.ckpt", f"--epochs={epochs}"):
        output = node.communicate()
        assert node.returncode == 0, output
    assert [path.name for path in Path("runs").glob("fit*")] == ["fit-1"]
    assert [row["step"] for row in read_history("runs/fit-1")] == [2 * epoch for epoch in range(1, epochs + 1)]
