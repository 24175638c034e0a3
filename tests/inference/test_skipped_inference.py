"""`near` and `skip_frames`, which skip inference on some tiles and video frames."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sa_yolo
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.motion import transform_boxes
from sa_yolo.inference.key_frames import KeyFrameSelector
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.inference.tiling import compute_tile_windows, select_tiles_near
from tests.inference.test_tiling import TILE_SIZE, paint_boxes, run_oracle_network
from tests.support import draw_stain_scene, run_cli, run_failing_cli, write_video

NEAR_BOX, FAR_BOX = (240, 145, 260, 165), (500, 300, 520, 320)
BACKGROUND = cv2.resize(np.random.default_rng(0).integers(60, 200, (30, 60, 3), np.uint8), (1200, 600))


@given(st.integers(0, 2990), st.integers(0, 1990), st.integers(1, 100), st.integers(1, 100))
def test_small_box_fits_in_one_selected_tile(left, top, width, height):
    windows = compute_tile_windows(3000, 2000, 640)
    box = np.float32([left, top, min(left + width, 3000), min(top + height, 2000)])
    selected = windows[select_tiles_near(windows, box[None])]
    assert len(selected) <= 4
    assert ((selected[:, :2] <= box[:2]) & (selected[:, 2:] >= box[2:])).all(1).any()


@pytest.mark.parametrize(
    ("hint_scores", "expected", "skips_tiles"),
    [
        ((0.05, 0), [NEAR_BOX], True),  # far below the threshold, but enough to select tiles
        ((0, 0), [NEAR_BOX, FAR_BOX], False),
        ((0, 0.9), [NEAR_BOX, FAR_BOX], False),  # no equipment
    ],
)
def test_near_restricts_tiles_to_equipment(hint_scores, expected, skips_tiles):
    letterbox = Letterbox(600, 400, TILE_SIZE)
    whole_image_outputs = [(letterbox.map_to_input(np.float32([[[230, 135, 270, 175]]])), np.float32([[hint_scores]]))]
    tiles_run = []

    def run_network(inputs):
        if whole_image_outputs:  # the first call is for the whole image
            return whole_image_outputs.pop()
        tiles_run.extend(inputs)
        boxes, scores = run_oracle_network(inputs)
        return boxes, np.concatenate([0 * scores, scores], 2)

    (detections,) = Predictor(run_network, 3, 0.25, TILE_SIZE, near_labels=(0,))(
        [PreparedImage(letterbox, paint_boxes([NEAR_BOX, FAR_BOX]))]
    )
    assert sorted(map(tuple, detections.boxes.round().tolist())) == expected
    assert len(tiles_run) == (1 if skips_tiles else len(compute_tile_windows(600, 400, TILE_SIZE)))


def crop_background(left, top=100):
    return BACKGROUND[top : top + 360, left : left + 640].copy()


def create_primed_selector():
    selector = KeyFrameSelector()
    assert selector.classify_frame(crop_background(100), is_due=False) is None
    return selector


@given(st.integers(-20, 20), st.integers(-10, 10))
def test_small_pan_skips_frame(right, down):
    motion = create_primed_selector().classify_frame(crop_background(100 + right, 100 + down), is_due=False)
    box = np.float32([300, 100, 340, 130])
    np.testing.assert_allclose(transform_boxes(box, motion), box - [right, down] * 2, atol=0.7)


@pytest.mark.parametrize(
    "next_frame",
    [
        pytest.param(crop_background(180), id="a wide pan"),
        pytest.param(crop_background(100)[::-1].copy(), id="a cut"),
        pytest.param(cv2.resize(crop_background(100)[18:-18, 32:-32], (640, 360)), id="a zoom"),
        pytest.param(cv2.resize(crop_background(100), (1280, 720)), id="another size"),
        pytest.param(cv2.circle(crop_background(100), (400, 200), 5, (0, 0, 0), -1), id="a new spot"),
    ],
)
def test_new_content_forces_key_frame(next_frame):
    selector = create_primed_selector()
    assert selector.classify_frame(next_frame, is_due=False) is None
    assert selector.classify_frame(next_frame, is_due=False) is not None
    assert selector.classify_frame(next_frame, is_due=True) is None


def test_skipped_frames_match_full_inference(trained, monkeypatch):
    wide = cv2.copyMakeBorder(draw_stain_scene()[0], 0, 0, 0, 30, cv2.BORDER_REFLECT)
    write_video("a.mp4", [wide[:, step : step + 256] for step in range(24)], fps=25)
    detector = sa_yolo.load(trained / "best.ckpt")
    full = list(detector.predict("a.mp4"))
    network_inputs = []
    run = type(detector.runtime).__call__
    monkeypatch.setattr(type(detector.runtime), "__call__", lambda self, x: network_inputs.extend(x) or run(self, x))
    skipping = list(detector.predict("a.mp4", skip_frames=True, keep_pixels=True))
    assert 2 <= len(network_inputs) <= 6
    for expected, actual in zip(full, skipping, strict=True):
        assert (expected.frame, expected.seconds, actual.image().shape) == (actual.frame, actual.seconds, (256, 256, 3))
        assert compute_pairwise_iou(expected.boxes[:1], actual.boxes).max() > 0.7


def test_predict_records_skipping_options(trained, capsys):
    model = trained / "best.ckpt"
    (name,) = sa_yolo.load(model).class_names
    write_video("a.mp4", [draw_stain_scene()[0]] * 4)
    Image.fromarray(draw_stain_scene(2)[0]).save("b.jpg")
    run_cli("predict", model, "a.mp4", "b.jpg", "--skip-frames", "--tile-size=256", "--near", name, "--out=out")
    run = json.loads(Path("out/detections.json").read_text())
    assert (run["settings"]["near"], run["settings"]["skip_frames"], len(run["images"])) == ([name], True, 5)
    report = Path("out/report.html").read_text()
    assert f"only near {name}" in report
    assert "frames that showed nothing new" in report


def test_predict_rejects_invalid_near(trained, capsys):
    model = trained / "best.ckpt"
    (name,) = sa_yolo.load(model).class_names
    Image.fromarray(draw_stain_scene(2)[0]).save("b.jpg")
    assert "requires tiled inference" in run_failing_cli(capsys, "predict", model, "b.jpg", "--near", name)
    assert f"classes are {name}" in run_failing_cli(capsys, "predict", model, "b.jpg", "--tile", "--near=tower")
