import csv
from pathlib import Path

import pytest
import yaml

from tests.models.weight_folders import write_weight_directory
from tests.support import TINY, run_cli, run_failing_cli


def build_fit_arguments(scenes, callbacks):
    entries = [
        {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": arguments}
        for name, arguments in callbacks.items()
    ]
    trainer = {"callbacks": entries, "limit_train_batches": 1, "log_every_n_steps": 1, "max_epochs": 1}
    Path("callbacks.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    return ["fit", scenes, *TINY, "--config=callbacks.yaml", "--trainer.precision=32", "--out=run"]


def test_stock_callbacks_run_with_pretrained_backbone(scenes):
    callbacks = {
        "LearningRateMonitor": {},
        "DeviceStatsMonitor": {},
        "ModelCheckpoint": {"dirpath": "extra"},
        "Timer": {"duration": "00:01:00:00"},
    }
    weights, _ = write_weight_directory("test_efficientnet")
    run_cli(
        *build_fit_arguments(scenes, callbacks), "--model.backbone=test_efficientnet", "--model.pretrained", weights
    )
    with open("run/logs/version_0/metrics.csv") as file:
        columns = next(csv.reader(file))
    assert {"lr-Muon/weights", "lr-Muon/pretrained_weights"} <= set(columns)
    assert any(column.startswith("DeviceStatsMonitor") for column in columns)
    assert len(list(Path("extra").glob("*.ckpt"))) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("EarlyStopping", {"monitor": "val_loss"}, "val/loss"),
        ("EarlyStopping", {"monitor": "val/loss", "mode": "lowest"}, "lowest"),
    ],
)
def test_misconfigured_callback_gives_one_line_error(scenes, capsys, name, arguments, expected):
    message = run_failing_cli(capsys, *build_fit_arguments(scenes, {name: arguments})).splitlines()[-1]
    assert all(text in message for text in (expected, "trainer.callbacks"))


def test_learning_rate_finder_sets_recorded_learning_rate(scenes):
    arguments = {"min_lr": 1e-6, "max_lr": 1e-4, "num_training_steps": 13, "early_stop_threshold": None}
    flags = ["--trainer.limit_train_batches=13", "--trainer.limit_val_batches=0", "--data.batch_size=2"]
    run_cli(*build_fit_arguments(scenes, {"LearningRateFinder": arguments}), *flags)
    optimization = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["optimization"]
    assert 1e-6 < optimization["learning_rate"] <= 1e-4
