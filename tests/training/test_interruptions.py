import time
from pathlib import Path

import pytest
import torch

from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.training import module
from sa_yolo.training.checkpoint_io import AtomicCheckpointIO
from tests.support import TINY, read_history, run_cli, run_failing_cli, start_python


def run_before_epoch(monkeypatch, epoch, action):
    real = module.DetectionModule.on_train_batch_start

    def hook(self, batch, index):
        if (self.current_epoch + 1, index) == (epoch, 1):
            action(self)
        return real(self, batch, index)

    monkeypatch.setattr(module.DetectionModule, "on_train_batch_start", hook)


def drop_timings(rows):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


@pytest.mark.parametrize(
    "options",
    [
        ["--data.workers=0"],
        [
            "--data.workers=1",
            "--config=paper-b",
            "--model.arch=sa-yolov5n-p2-asff-edam",
            "--trainer.accumulate_grad_batches=3",
        ],
    ],
)
def test_resume_matches_uninterrupted_run(scenes, monkeypatch, options):
    def simulate_crash(_):
        raise ZeroDivisionError

    fit = ["fit", "--data.path", scenes, *TINY, "--trainer.max_epochs=4", "--trainer.accelerator=cpu", *options]
    run_cli(*fit, "--out=whole")
    with monkeypatch.context() as patch:
        run_before_epoch(patch, 3, simulate_crash)
        with pytest.raises(ZeroDivisionError):
            run_cli(*fit, "--out=stopped")
    assert len(read_history("stopped")) == 2
    run_cli("fit", "--ckpt_path=stopped/last.ckpt", "--trainer.accelerator=cpu", options[0])

    whole, resumed = (torch.load(f"{directory}/last.ckpt", weights_only=True) for directory in ("whole", "stopped"))
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)
    assert drop_timings(read_history("stopped")) == drop_timings(read_history("whole"))
    assert not torch.equal(
        *(whole[key]["network.backbone.stem.conv.weight"] for key in ("state_dict", "current_model_state"))
    )


def test_finished_run_resumes_from_best_into_new_directory(scenes, capsys):
    run_cli("fit", "--data.path", scenes, *TINY, "--trainer.max_epochs=1", "--out=run")
    assert "max_epochs" in run_failing_cli(capsys, "fit", "--ckpt_path=run/last.ckpt")
    run_cli("fit", "--ckpt_path=run/best.ckpt", "--trainer.max_epochs=2")
    assert (len(read_history("run")), len(read_history("runs/fit-1"))) == (1, 2)
    assert Path("runs/fit-1/best.ckpt").exists()


def test_divergence_keeps_last_finite_checkpoint(scenes, monkeypatch, capsys):
    run_before_epoch(monkeypatch, 2, lambda self: self.network.backbone.stem.conv.weight.data.fill_(torch.inf))
    message = run_failing_cli(capsys, "fit", "--data.path", scenes, *TINY, "--trainer.max_epochs=3", "--out=run")
    assert all(
        words in message for words in ("epoch 2", "batch 2", "not finite", "last.ckpt keeps epoch 1", "learning_rate")
    )
    kept = read_checkpoint("run/last.ckpt")
    assert kept.completed_epochs == 1
    assert all(tensor.isfinite().all() for tensor in kept.weights.values())


def test_kill_during_save_leaves_loadable_checkpoints(scenes):
    process = start_python("-m", "sa_yolo", "fit", "--data.path", scenes, *TINY, "--data.workers=0", "--out=run")
    while not (Path("run/last.ckpt").exists() and any(Path("run").glob(".*.ckpt.*"))):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    process.kill()
    process.communicate()
    assert all(read_checkpoint(f"run/{name}.ckpt").completed_epochs >= 1 for name in ("best", "last"))


def test_failed_save_keeps_only_previous_file():
    AtomicCheckpointIO().save_checkpoint({"epoch": 1}, "last.ckpt")
    with pytest.raises(TypeError):
        AtomicCheckpointIO().save_checkpoint({"epoch": (number for number in [2])}, "last.ckpt")
    assert torch.load("last.ckpt") == {"epoch": 1}
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]
