"""Tests of the warning about a model with poor val results."""

import json
from pathlib import Path

import pytest
import torch

import sa_yolo
from sa_yolo.core.metadata import METADATA_KEY, ClassThreshold, ModelMetadata
from tests.data.sets import make_random_image
from tests.support import run_cli


@pytest.mark.parametrize(
    ("val_map50", "true_positive_count", "evidence"),
    [(0.07, 30, "mAP50 is 0.07"), (0.5, 4, "4 of the 40"), (None, 4, "4 of the 40"), (0.5, 30, None), (None, 30, None)],
)
def test_accuracy_warning_survives_storage_and_excludes_equipment(val_map50, true_positive_count, evidence):
    thresholds = (ClassThreshold(0.5, None, 100, 100), ClassThreshold(0.1, None, 40, true_positive_count))
    metadata = ModelMetadata(
        {}, ["tank", "oil"], 64, fitted_thresholds=thresholds, equipment=["tank"], val_map50=val_map50
    )
    warning = ModelMetadata.from_dict(metadata.as_dict(), Path("model.onnx")).get_accuracy_warning()
    assert warning is None if evidence is None else evidence in warning


def test_older_checkpoint_warns_from_its_history(trained, capsys):
    content = torch.load(trained / "best.ckpt", weights_only=True)
    content[METADATA_KEY].pop("val_map50", None)
    last_epoch = content["callbacks"]["RunRecorder"]["history"][-1]
    assert "val/map50" in last_epoch
    last_epoch["val/map50"] = 0.07
    torch.save(content, "weak.ckpt")
    make_random_image(0).save("a.jpg")
    with pytest.warns(UserWarning, match="mAP50 is 0.07"):
        sa_yolo.load("weak.ckpt").predict("a.jpg")
    run_cli("predict", "weak.ckpt", "a.jpg", "--out=out")
    (warning,) = json.loads(Path("out/detections.json").read_text())["cautions"]
    assert warning in "".join(capsys.readouterr())
    assert "mAP50 is 0.07" in Path("out/report.html").read_text("utf-8")
