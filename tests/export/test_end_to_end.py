"""End-to-end exports, and the programs in docs/export.md."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import sa_yolo
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.instances import Instances
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.core.polygons import fill_polygons
from sa_yolo.export import verification
from sa_yolo.export.end_to_end import graph, postprocessing
from sa_yolo.export.end_to_end.client import EndToEndClient
from sa_yolo.io.images import decode_image
from sa_yolo.system.offline import import_offline
from tests.support import ROOT, draw_stain_scene, run_cli, run_failing_cli

pytestmark = pytest.mark.filterwarnings("ignore:This model is unreliable")
END_TO_END_PROGRAM, PLAIN_PROGRAM = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.S
)
# One size for each combination of resize steps, at an image size of 64.
SIZES = [(64, 48), (128, 96), (100, 77), (90, 201), (37, 21), (166, 140)]


def create_image(width, height):
    return cv2.resize(draw_stain_scene(width)[0], (width, height))


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected) > 1
    is_match = compute_pairwise_iou(actual.boxes, expected.boxes) > 0.98
    is_match &= (actual.labels[:, None] == expected.labels) & np.isclose(actual.scores[:, None], expected.scores, 0.01)
    assert is_match.any(0).all()
    assert (np.diff(actual.scores) <= 0).all()


def run_program(source, model_path, pixels):
    """Run a program of the manual on `pixels`, and return its variables."""
    shutil.copyfile(model_path, "model.onnx")
    Image.fromarray(pixels).save("photo.jpg", "PNG")  # lossless, and never decoded at a reduced size
    import_offline("onnxruntime")
    variables = {}
    exec(source, variables)
    return variables


@pytest.mark.parametrize("uses_tta", [False, True])
def test_graph_gives_boxes_and_masks_of_predict(mask_model, uses_tta):
    checkpoint, path = mask_model.export(uses_tta, end_to_end=True)
    client, detector = EndToEndClient(path), sa_yolo.load(checkpoint)
    for size in SIZES:
        pixels = create_image(*size)
        actual, (expected,) = client.detect_objects(pixels), detector.predict(pixels)
        assert_same_detections(actual, expected)
        assert verification.compute_mask_agreement([expected], [actual]) > 0.9
        assert actual.has_polygons[actual.labels == 0].any()
        assert not (uses_tta and actual.has_polygons[actual.labels == 1].any())


def test_graph_has_documented_interface(mask_model):
    _, path = mask_model.export(True, end_to_end=True)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [value.name for value in model.graph.input] == ["image"]
    assert [value.name for value in model.graph.output] == ["boxes", "scores", "labels", "masks"]
    assert path.stat().st_size < 1.1 * mask_model.network.ByteSize(), "both passes must share the weights"
    assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.parametrize("uses_tta", [False, True])
def test_graph_returns_empty_outputs(mask_model, uses_tta):
    metadata = replace(
        mask_model.checkpoint.metadata, second_look=uses_tta, fitted_thresholds=(ClassThreshold(1.1),) * 2
    )
    model = graph.wrap_network(mask_model.network, metadata)
    session = import_offline("onnxruntime").InferenceSession(model.SerializeToString())
    for shape in ((1, 1, 3), (3, 900, 3)):
        outputs = session.run(None, {"image": np.zeros(shape, np.uint8)})
        assert [output.shape for output in outputs] == [(0, 4), (0,), (0,), (0, 128, 128)]


@pytest.mark.parametrize("padding", ["tight", "square"])
def test_graph_input_matches_letterbox(mask_model, padding):
    metadata = replace(mask_model.checkpoint.metadata, image_size=96, padding=padding)
    model = onnx.utils.Extractor(graph.wrap_network(mask_model.network, metadata)).extract_model(["image"], ["frames"])
    session = import_offline("onnxruntime").InferenceSession(model.SerializeToString())

    @given(st.integers(1, 250), st.integers(1, 250), st.sampled_from([1, 2, 4]))
    @example(192, 13, 1)  # the height scales to 6.5
    def compare_inputs(width, height, factor):
        pixels = np.random.default_rng(0).integers(256, size=(height * factor, width * factor, 3), dtype=np.uint8)
        expected = Letterbox(width * factor, height * factor, 96, padding).create_input(pixels)
        tolerance = 2 if max(pixels.shape) >= 4 * 96 else 1  # OpenCV rounds after each of several halvings
        np.testing.assert_allclose(session.run(None, {"image": pixels})[0][0], expected.astype(int), atol=tolerance)

    compare_inputs()
    Image.fromarray(create_image(768, 768)).convert("L").save("a.jpg")
    (actual,) = session.run(None, {"image": decode_image("a.jpg")})
    assert actual.mean() == pytest.approx(decode_image("a.jpg", 96).mean(), abs=0.15), "as a JPEG's reduced decode"


def test_commands_run_the_embedded_network(mask_model, capsys):
    checkpoint, path = mask_model.export(True, end_to_end=True)
    pixels = create_image(200, 150)
    (actual,), (expected,) = (sa_yolo.load(model).predict(pixels, conf={"a": 0}) for model in (path, checkpoint))
    assert_same_detections(actual, expected)
    run_cli("doctor", path)
    assert "matches the output stored at export" in capsys.readouterr().out


def test_end_to_end_program_of_manual(mask_model):
    checkpoint, path = mask_model.export(True, end_to_end=True)
    pixels = create_image(100, 77)
    variables = run_program(END_TO_END_PROGRAM, path, pixels)
    (expected,) = sa_yolo.load(checkpoint).predict(pixels)
    assert_same_detections(Instances(*(variables[name] for name in ("boxes", "labels", "scores"))), expected)


@pytest.mark.parametrize("size", [*SIZES, (512, 320)])
def test_plain_program_of_manual(mask_model, size):
    """The export is of a model with TTA, and the program must give the boxes of one pass at their own thresholds."""
    _, path = mask_model.export(True)
    pixels = create_image(*size)
    variables = run_program(PLAIN_PROGRAM, path, pixels)
    actual = Instances(*(variables[name] for name in ("boxes", "labels", "scores")))
    thresholds = mask_model.checkpoint.metadata.single_pass_thresholds
    (expected,) = sa_yolo.load(mask_model.save_checkpoint("one-pass", fitted_thresholds=thresholds)).predict(pixels)
    assert_same_detections(actual, expected)

    index = np.nanargmax(expected.area_px)
    coefficients, prototypes = variables["mask_outputs"]
    anchor = variables["anchors"][variables["kept"][index]]
    logits = cv2.resize(prototypes @ coefficients[anchor], variables["padded"])
    logits = cv2.resize(Letterbox(*size, 64, "tight").remove_padding(logits), size)
    box_mask = fill_polygons([expected.boxes[index][[[0, 1], [2, 1], [2, 3], [0, 3]]]], *size)
    mask, expected_mask = (logits > 0) & box_mask, fill_polygons(expected.polygons[index], *size)
    assert (mask & expected_mask).sum() > 0.8 * (mask | expected_mask).sum()


def test_plain_program_of_manual_accepts_no_detection(mask_model):
    source = PLAIN_PROGRAM.replace('row["threshold"]', "1.1")
    assert run_program(source, mask_model.export(True)[1], create_image(64, 48))["boxes"].shape == (0, 4)


def test_node_client_gives_boxes_of_predict(mask_model):
    lookup = ["node", "--eval", "require.resolve('onnxruntime-node')"]
    if not shutil.which("node") or subprocess.run(lookup, capture_output=True).returncode:
        pytest.skip("needs Node.js, with onnxruntime-node in NODE_PATH")
    checkpoint, path = mask_model.export(True, end_to_end=True)
    pixels = create_image(100, 77)
    pixels.tofile("pixels.rgb")
    command = ["node", Path(__file__).with_name("client.mjs"), path, "pixels.rgb", "77", "100"]
    outputs = json.loads(subprocess.check_output(command))
    actual = Instances(np.reshape(outputs["boxes"], (-1, 4)), np.array(outputs["labels"]), np.array(outputs["scores"]))
    assert_same_detections(actual, *sa_yolo.load(checkpoint).predict(pixels))


def test_verification_discards_faulty_graph(mask_model, monkeypatch, capsys):
    mask_model.reuse_conversion(monkeypatch)
    map_to_original = postprocessing.map_to_original
    monkeypatch.setattr(postprocessing, "map_to_original", lambda *args, **kwargs: map_to_original(*args, **kwargs) / 2)
    message = run_failing_cli(capsys, "export", mask_model.checkpoint.path, "--end-to-end", "--out=m.onnx")
    assert "in the end-to-end graph, only" in message
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("tile_size", "flag", "expected"),
    [
        (256, "--format=onnx", "tiles of 256 px"),
        (None, "--format=openvino", "--format onnx"),
        (None, "--batch=2", "--batch 2"),
    ],
)
def test_end_to_end_rejects_unsupported_settings(mask_model, capsys, tile_size, flag, expected):
    checkpoint = mask_model.save_checkpoint("rejected", tile_size=tile_size)
    assert expected in run_failing_cli(capsys, "export", checkpoint, "--end-to-end", flag)
