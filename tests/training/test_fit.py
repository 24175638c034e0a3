import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import sa_yolo
from sa_yolo.config.shipped import list_shipped_configs
from sa_yolo.losses.iou import BOX_LOSSES
from sa_yolo.models.checkpoint import read_checkpoint
from tests.support import TINY, TINY_SETTINGS, read_history, run_cli, run_python


def read_metrics(directory):
    return json.loads((Path(directory) / "metrics.json").read_text())


def test_fit_writes_trained_run_directory(trained):
    rows = read_history(trained)
    assert [row["epoch"] for row in rows] == list(range(1, 15))
    assert rows[-1]["val/map50"] > 0.5 > rows[0]["val/map50"]
    assert rows[0]["uiou_scale"] > 1.4 > 0.51 > rows[-1]["uiou_scale"]
    plots = {"training.png", "val_pr_curves.png", "val_confusion_matrix.png", "val_samples.png"}
    assert {"config.yaml", "best.ckpt", "last.ckpt", *plots} <= {path.name for path in trained.iterdir()}


def test_checkpoint_is_sufficient_for_evaluation(trained):
    shutil.copy(trained / "best.ckpt", "moved.ckpt")
    run_cli("validate", "--ckpt_path=moved.ckpt", "--trainer.enable_progress_bar=true")
    run_cli("test", "--ckpt_path=moved.ckpt")
    val, test = read_metrics("runs/validate-1"), read_metrics("runs/test-1")
    best = read_history(trained)[read_checkpoint("moved.ckpt").completed_epochs - 1]
    assert val["map50_95"] == pytest.approx(best["val/map50_95"], abs=0.03)
    assert best["val/map50_95"] > max(row["val/map50_95"] for row in read_history(trained)) - 0.02
    assert test["map50"] > 0.5
    assert test["fps"] > 0
    assert test["synthetic"] is True
    assert test["confidence"] == read_checkpoint("moved.ckpt").metadata.confidence, (
        "the threshold is val's, not test's own"
    )


def test_distributed_evaluation_matches_single_process(trained):
    """21 images in batches of 8 do not shard evenly."""
    options = ["--ckpt_path", trained / "best.ckpt", "--trainer.accelerator=cpu", "--trainer.precision=32"]
    run_cli("test", *options, "--out=one")
    run_python("-m", "sa_yolo", "test", *options, "--trainer.devices=2", "--out=two")
    one, two = read_metrics("one"), read_metrics("two")
    assert one["images"] == two["images"] == 21
    for key in ("precision", "recall", "f1", "map50", "map50_95"):
        assert two[key] == pytest.approx(one[key], abs=1e-6)
        assert one[key] > 0


@pytest.mark.parametrize("name", [name for name in list_shipped_configs() if name != "wandb"])
def test_shipped_config_trains(name, scenes):
    run_cli("fit", "--config", name, "--data.path", scenes, *TINY, "--trainer.max_epochs=1", "--out=run")
    assert len(read_history("run")) == 1
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["model"]["optimization"]["optimizer"] == "sgd") == name.startswith("paper")


def test_saved_config_reproduces_run(scenes):
    run_cli(
        "fit",
        "--data.path",
        scenes,
        *TINY,
        "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu",
        "--seed_everything=true",
    )
    run_cli("fit", "--config=runs/fit-1/config.yaml")
    first, second = (read_checkpoint(f"runs/fit-{number}/last.ckpt").weights for number in (1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_box_loss_receives_progress_only_in_training(scenes, monkeypatch):
    progress_values, real = {True: [], False: []}, BOX_LOSSES["uiou"]
    monkeypatch.setitem(
        BOX_LOSSES, "uiou", lambda *a: progress_values[torch.is_grad_enabled()].append(a[2]) or real(*a)
    )
    run_cli("fit", "--data.path", scenes, *TINY, "--trainer.max_epochs=2")
    assert progress_values == {True: [step / 8 for step in range(8)], False: [0.5, 0.5]}


@pytest.mark.parametrize(("batch_size", "is_measured"), [(16, True), (2, False)])
def test_batch_norm_recalibration_requires_enough_images(scenes, batch_size, is_measured):
    run = sa_yolo.fit(scenes, **TINY_SETTINGS, batch_size=batch_size, epochs=1, trainer={"limit_train_batches": 1})
    variance = read_checkpoint(run.best).weights["backbone.stem.norm.running_var"].mean().item()
    # One step leaves the running variance near its start of 1, and the stem's real one is far smaller.
    assert (variance < 0.5) == is_measured
