import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import sa_yolo
from sa_yolo.core import progress
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.evaluation.average_precision import compute_bootstrap_map50
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.export import calibration, exporter, verification
from sa_yolo.system.offline import import_offline
from tests.evaluation.test_metrics import CLASS_NAMES, create_random_split
from tests.support import ROOT, draw_stain_scene, run_cli, run_failing_cli

both_formats = pytest.mark.parametrize("format", ["onnx", "openvino"])


@both_formats
def test_export_matches_checkpoint(trained, demo_scenes, exports, format):
    original, exported = sa_yolo.load(trained / "best.ckpt"), sa_yolo.load(exports[format])
    assert (exported.class_names, exported.confidence, exported.image_size) == (
        original.class_names,
        original.confidence,
        128,
    )
    images = [draw_stain_scene(seed)[0][: 256 - 10 * seed] for seed in range(3)]
    for expected, actual in zip(
        original.predict(images, conf=0.05), exported.predict(images, conf=0.05, batch_size=3), strict=True
    ):
        np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=2)
        np.testing.assert_allclose(actual.scores[0], expected.scores[0], atol=0.05)
    run_cli("test", "--ckpt_path", trained / "best.ckpt", "--out=before")
    run_cli("test", "--ckpt_path", exports[format], "--data.path", demo_scenes, "--out=after")
    before, after = (json.loads(Path(directory, "metrics.json").read_text()) for directory in ("before", "after"))
    assert after.keys() == before.keys()
    assert after["map50"] == pytest.approx(before["map50"], abs=0.03)


def test_onnx_file_is_portable(exports, demo_scenes):
    onnx = import_offline("onnx")
    model = onnx.load(exports["onnx"])
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert not any(str(path).encode() in exports["onnx"].read_bytes() for path in (ROOT, demo_scenes))
    report = json.loads(Path(f"{exports['onnx']}.report.json").read_text())
    assert report["agreement"] > 0.999
    scores = report["per_class"]["oil stain (synthetic)"]["map50"]
    assert scores["export"] == pytest.approx(scores["checkpoint"], abs=1e-4)


@both_formats
def test_int8_export_keeps_float_decoding(trained, demo_scenes, exports, format, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "CALIBRATION_IMAGE_COUNT", 32)
    monkeypatch.setattr(progress, "_FIRST_RECORD_SECONDS", 0)
    run_cli("export", trained / "best.ckpt", "--int8", "--format", format, "--data", demo_scenes, "--out=int8")
    log = capsys.readouterr().err
    positions = [log.index(stage) for stage in ("Preparing", "Tracing", "Quantizing", "Verifying", "Comparing")]
    assert positions == sorted(positions)
    assert "Calibrating INT8 ranges: 1 of" in log
    assert "Running the export: " in log
    assert sum(path.stat().st_size for path in Path("int8").iterdir()) < 0.45 * exports["onnx"].stat().st_size
    boxes, scores = sa_yolo.load("int8" if format == "openvino" else "int8/model.onnx").runtime(
        draw_stain_scene()[0][None, ::2, ::2].copy()
    )
    assert len(np.unique(boxes)) > 0.9 * boxes.size, "eight bits, or bfloat16, would leave a few hundred values"
    assert scores.max() > 0.1


def test_export_model_prints_nothing(trained, capfd):
    exported = sa_yolo.export_model(trained / "best.ckpt", out="model.onnx")
    assert exported.path.is_file()
    assert capfd.readouterr() == ("", "")


def test_mismatched_export_is_discarded(trained, demo_scenes, monkeypatch, capsys):
    convert = exporter.convert_to_onnx

    def convert_with_wider_boxes(checkpoint, batch):
        return convert(replace(checkpoint, weights=checkpoint.weights | {"head.bins": torch.arange(16.0) * 1.6}), batch)

    monkeypatch.setattr(exporter, "convert_to_onnx", convert_with_wider_boxes)
    message = run_failing_cli(capsys, "export", trained / "best.ckpt", "--data", demo_scenes, "--out=m.onnx")
    assert "detections agree" in message
    assert "points of mAP50" in message
    assert [path.name for path in Path().glob("*onnx*")] == ["m.onnx.report.json"]


@pytest.mark.parametrize("seed", range(2))
def test_bootstrap_map_matches_torchmetrics(seed):
    images, detections = create_random_split(seed)
    indices = np.random.default_rng(seed).integers(len(images), size=len(images))
    expected = evaluate_detections(
        [images[index] for index in indices], [detections[index] for index in indices], CLASS_NAMES
    ).metrics["map50"]
    counts = np.bincount(indices, minlength=len(images))[None]
    assert compute_bootstrap_map50(images, detections, counts) == pytest.approx([expected])


def test_single_image_loss_is_within_interval():
    images, detections = create_random_split(0)
    densest_index = np.argmax([len(image.instances) for image in images])
    degraded = [
        instances.select(np.full(len(instances), index != densest_index)) for index, instances in enumerate(detections)
    ]
    accuracy = verification.compare_accuracy(images, detections, degraded, CLASS_NAMES)
    assert accuracy["map50"]["checkpoint"] - accuracy["map50"]["export"] > 0.005 >= accuracy["map50_loss_interval"][0]


def test_export_rejects_invalid_arguments(trained, exports, capsys):
    checkpoint = trained / "best.ckpt"
    assert "--data" in run_failing_cli(capsys, "export", checkpoint, "--int8")
    assert "already holds" in run_failing_cli(capsys, "export", checkpoint, "--out", exports["onnx"])
    assert ".xml" in run_failing_cli(capsys, "export", checkpoint, "--format=openvino", "--out=m.onnx")
    for name in ("x.onnx", "x.xml"):
        Path(name).write_text("no")
        assert f"{name} is not an sa_yolo" in run_failing_cli(capsys, "info", name)
    assert "--data.path" in run_failing_cli(capsys, "test", "--ckpt_path", exports["onnx"])


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_export_accepts_varying_input_shapes(trained, exports, format):
    pixels = draw_stain_scene()[0]
    images = [pixels[:200], pixels, pixels[:, :100], pixels[:20], pixels[:200], pixels[:150]]
    original, exported = (sa_yolo.load(model) for model in (trained / "best.ckpt", exports[format]))
    for expected, actual in zip(original.predict(images, 0), exported.predict(images, 0), strict=True):
        assert (expected.width, expected.height) == (actual.width, actual.height)
        assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.05)
        assert compute_pairwise_iou(expected.boxes[:1], actual.boxes[:10]).max() > 0.6
