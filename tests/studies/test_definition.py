from pathlib import Path

import pytest

from sa_yolo.cli.study import parse_setting_overrides
from sa_yolo.config.shipped import STUDY_DIRECTORY, list_shipped_configs
from sa_yolo.studies.definition import read_study
from sa_yolo.studies.variants import resolve_variant_settings
from tests.support import run_cli, run_failing_cli


def read_shipped_study(name):
    return read_study(STUDY_DIRECTORY / f"{name}.yaml")


@pytest.mark.parametrize("name", list_shipped_configs(STUDY_DIRECTORY))
def test_shipped_study_has_distinct_variants(name):
    recipe, settings = resolve_variant_settings(read_shipped_study(name))
    assert len({(variant.model.build_spec(), variant.model.pretrained) for variant in settings.values()}) == len(
        settings
    )
    if name in ("modules", "pretraining"):
        assert recipe.startswith("default (100 epochs, image size from the data")
        return
    assert recipe.startswith("paper-b (300 epochs, 640 px" if "insulator" in name else "paper-a (150 epochs, 416 px")
    assert {variant.model.optimization.optimizer for variant in settings.values()} == {"sgd"}


def test_config_replaces_study_recipe():
    flags = ["--model.arch", "sa-yolo11n", "--trainer.max_epochs=2", "--model.gains.cls=2"]
    recipe, settings = resolve_variant_settings(
        read_shipped_study("ablation"), ["wandb", "default"], parse_setting_overrides(flags)
    )
    assert recipe == "default, changed (2 epochs, image size from the data, batch 8, model.gains.cls 2.0)"
    assert settings["Baseline"].trainer["accumulate_grad_batches"] == 1
    assert [settings[name].model.build_spec().name for name in ("Baseline", "SimAMWS + U-IoU")] == [
        "yolo11n",
        "sa-yolo11n",
    ]


def test_arch_option_sets_variant_scale():
    _, settings = resolve_variant_settings(read_shipped_study("compare"), ["wandb"], {"model.arch": "yolo11n"})
    assert [variant.model.arch for variant in settings.values()][1:5] == ["sa-yolo11n", "yolov8n", "yolov5n", "ssd"]


def test_printed_study_survives_windows_encoding(capsys):
    run_cli("study", "slicing", "--print")
    Path("slicing.yaml").write_text(capsys.readouterr().out, "utf-16", newline="\r\n")
    assert read_study(Path("slicing.yaml")) == read_shipped_study("slicing")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs `variants`"),
        ("variants: {a: {}, a: {}}", "twice"),
        ("variants: {a: {}, A!: {}}", "share a directory"),
        ("variants: {a: {seed_everything: 4}}", "share their images and seeds"),
        ("variants: {a: {}}\nseed: 2", "'seed' is not one"),
        ("variants: {a: {}}\nbaseline: b", "baseline cannot have 'b'"),
        ("variants: {a: {}}\ntrains: false", "columns cannot have 'precision'"),
        ("variants: {a: {model.gird: 2}}", "gird"),
        ("variants: {a: {model.attention: cbam}}", "cbam"),
        ("variants: {a: !!python/object/apply:os.getcwd []}", "constructor"),
        ("variants: {a: {}}", "Give --data"),
    ],
)
def test_invalid_study_is_rejected_before_writing(capsys, text, cause):
    Path("mine.yaml").write_text(text)
    assert cause in run_failing_cli(capsys, "study", "mine.yaml")
    assert not Path("runs").exists()


def test_option_overridden_by_every_variant_is_rejected(capsys):
    assert "varies" in run_failing_cli(capsys, "study", "slicing", "--model.grid=5")
