"""Exports of a model with masks."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import sa_yolo
from sa_yolo.export import exporter, verification
from sa_yolo.export.end_to_end.client import EndToEndClient
from sa_yolo.inference.runtimes import open_runtime, probe
from tests.models.untrained import create_small_scenes
from tests.support import draw_stain_scene, run_failing_cli


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_export_gives_polygons_of_checkpoint(mask_model, format):
    checkpoint, path = mask_model.export(True, format=format)
    images = [draw_stain_scene(seed)[0][:200] for seed in range(2)]
    expected, actual = (list(sa_yolo.load(model).predict(images, conf=0)) for model in (checkpoint, path))
    assert all(prediction.has_polygons.any() for prediction in actual)
    assert verification.compute_mask_agreement(expected, actual) > 0.9
    assert json.loads(Path(f"{path}.report.json").read_text())["mask_iou"] > 0.9


def test_probe_detects_wrong_masks(mask_model):
    runtime = open_runtime(mask_model.export(True)[1])
    stored = runtime.metadata.export[probe.PROBE_KEY]
    tolerance = probe.PROBE_TOLERANCES["float32"]
    assert probe.compare_with_probe(runtime, stored).is_within(tolerance)
    assert not probe.compare_with_probe(runtime, stored | {"masks": np.negative(stored["masks"])}).is_within(tolerance)


def test_export_with_wrong_masks_is_discarded(mask_model, monkeypatch, capsys):
    mask_model.reuse_conversion(monkeypatch)
    network = exporter.convert_to_onnx()
    (weight,) = (tensor for tensor in network.graph.initializer if tensor.name.endswith("prototypes.weight"))
    weight.raw_data = np.negative(numpy_helper.to_array(weight)).tobytes()
    monkeypatch.setattr(exporter, "convert_to_onnx", lambda *_: network)
    message = run_failing_cli(capsys, "export", mask_model.checkpoint.path, "--out=m.onnx")
    assert "the masks have an IoU of only" in message
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("name", "end_to_end"), [("m.onnx", True), pytest.param("m.xml", False, marks=pytest.mark.thorough)]
)
def test_int8_keeps_mask_outputs_in_float(mask_model, monkeypatch, name, end_to_end):
    mask_model.reuse_conversion(monkeypatch)
    scenes = create_small_scenes(2)
    exporter.write_model(mask_model.checkpoint, Path(name), 1, np.split(scenes, 2), end_to_end)
    assert sum(path.stat().st_size for path in Path().glob("m.*")) < 0.5 * mask_model.network.ByteSize()
    detector = sa_yolo.load(name)
    for output in detector.runtime(scenes[:1])[2:]:
        assert len(np.unique(output)) > 0.9 * output.size
    if end_to_end:
        expected, actual = list(detector.predict(scenes[0])), [EndToEndClient(Path(name)).detect_objects(scenes[0])]
        assert actual[0].has_polygons.any()
        assert verification.compute_agreement(expected, actual, 0.01) > 0.95
