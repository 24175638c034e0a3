"""`test --conf` and `validate --conf`."""

from pathlib import Path

import pytest

import sa_yolo
from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.evaluation.scores import Scores
from tests.support import run_cli, run_failing_cli

CLASS_NAME = "oil stain (synthetic)"


@pytest.mark.parametrize(
    ("command", "is_export", "flags"),
    [("validate", False, ["--conf", "0.02"]), ("test", True, [f"--conf={CLASS_NAME}=0.02", "--conf", "0.9"])],
)
def test_conf_counts_the_boxes_of_predict(trained, exports, demo_scenes, capsys, command, is_export, flags):
    model = exports["onnx"] if is_export else trained / "best.ckpt"
    run_cli(command, model, *flags, demo_scenes, "--out=scores", *([] if is_export else ["--trainer.precision=32"]))
    assert "fitted to these images" not in capsys.readouterr().out
    scores = Scores.read("scores")
    assert scores.alarms["per_class"][CLASS_NAME]["threshold"] == 0.02
    predictions = sa_yolo.load(model).predict(Path(demo_scenes, "images", scores.split), conf=0.02)
    assert scores.found + scores.false_alarms == pytest.approx(sum(map(len, predictions)), abs=1)


@pytest.mark.parametrize(
    ("conf", "expected"),
    [(None, {}), (0, {"a": 0, "b": 0}), ({"b": 0.2}, {"b": 0.2}), ({"b": 0.2, None: 0.5}, {"a": 0.5, "b": 0.2})],
)
def test_parse_threshold_overrides(conf, expected):
    assert ModelMetadata({}, ["a", "b"], 64).parse_threshold_overrides(conf) == expected


@pytest.mark.parametrize(
    ("command", "value", "expected"),
    [
        ("test", "high", "CLASS=SCORE"),
        ("test", "30", "from 0 to 1"),
        ("test", "0", "0.001 or more"),
        ("validate", "rust=0.3", CLASS_NAME),
        ("calibrate", "0.3", "fits the thresholds"),
    ],
)
def test_invalid_conf_is_rejected(trained, capsys, command, value, expected):
    assert expected in run_failing_cli(capsys, command, trained / "best.ckpt", "--conf", value)


def test_evaluate_validates_conf(trained):
    with pytest.raises(UserError, match="conf names 'rust'"):
        sa_yolo.evaluate(trained / "best.ckpt", conf={"rust": 0.3})
