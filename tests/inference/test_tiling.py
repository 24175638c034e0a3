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
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.inference.tiling import TILE_OVERLAP, compute_tile_windows
from tests.support import draw_stain_scene, run_cli, run_failing_cli

TILE_SIZE = 128


def paint_boxes(boxes, size=(600, 400)):
    """Fill each box with a unique color. Later boxes occlude earlier ones."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for color_id, (left, top, right, bottom) in enumerate(boxes, 1):
        pixels[top:bottom, left:right] = (color_id % 256, 255, color_id // 256)
    return pixels


def run_oracle_network(inputs):
    """Act as an oracle network that detects each color in a tile, and nothing in the downscaled whole image."""
    boxes, scores = np.zeros((len(inputs), 400, 4), np.float32), np.zeros((len(inputs), 400, 1), np.float32)
    for row, input_image in enumerate(inputs):
        color_ids = input_image[..., 0] + 256 * input_image[..., 2].astype(int)
        for anchor_index, color_id in enumerate(
            np.unique(color_ids[input_image[..., 1] == 255]) if (input_image != 114).any(2).all() else []
        ):
            x, y, width, height = cv2.boundingRect((color_ids == color_id).astype(np.uint8))
            boxes[row, anchor_index], scores[row, anchor_index] = (
                (x, y, x + width, y + height),
                0.6 + (x + color_id) % 7 / 20,
            )
    return boxes, scores


def detect_painted_boxes(boxes, network=run_oracle_network):
    return Predictor(network, 3, 0.25, TILE_SIZE)([PreparedImage(Letterbox(600, 400, TILE_SIZE), paint_boxes(boxes))])[
        0
    ]


def assert_detects_exactly(boxes):
    detections = detect_painted_boxes(boxes)
    assert sorted(detections.boxes.round().tolist()) == sorted(map(list, boxes))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(100, 2000))
def test_tile_windows_cover_image_with_overlap(width, height, size):
    windows = compute_tile_windows(width, height, size)
    assert (windows.min(0)[:2].tolist(), windows.max(0)[2:].tolist()) == ([0, 0], [width, height])
    assert np.unique(windows[:, 2:] - windows[:, :2], axis=0).tolist() == [[min(width, size), min(height, size)]]
    assert all((np.diff(np.unique(windows[:, axis])) <= size * (1 - TILE_OVERLAP) + 1).all() for axis in (0, 1))


@given(st.integers(0, 300), st.integers(0, 200), st.integers(6, 300), st.integers(6, 200))
def test_truncated_object_merges_into_one_box(left, top, width, height):
    assert_detects_exactly([(left, top, left + width, top + height)])


@given(st.integers(0, 200), st.integers(10, 190), st.integers(10, 190), st.integers(0, 4))
def test_adjacent_objects_stay_separate(left, first, second, gap):
    assert_detects_exactly([(left, 90, left + first, 150), (left + first + gap, 90, left + first + gap + second, 150)])


@given(st.integers(60, 330), st.integers(50, 250))
def test_nested_box_is_preserved(left, top):
    assert_detects_exactly([(50, 40, 360, 280), (left, top, left + 14, top + 14)])


def test_max_detections_applies_per_tile():
    assert_detects_exactly([(x, y, x + 10, y + 10) for x in range(3, 590, 20) for y in range(3, 390, 20)])


def test_overview_detects_large_object():
    def run_overview_only_network(inputs):
        is_whole = (inputs == 114).all(3).any((1, 2))
        return np.tile(np.float32([16, 32, 96, 96]), (len(inputs), 1, 1)), np.float32(is_whole)[:, None, None] * 0.9

    np.testing.assert_allclose(detect_painted_boxes([], run_overview_only_network).boxes, [[75, 52, 450, 353]], atol=1)


@pytest.mark.parametrize("model", ["checkpoint", "onnx", "openvino"])
def test_tiling_detects_small_object(trained, exports, model):
    (pixels, box), image = draw_stain_scene(), np.full((1100, 3000, 3), 150, np.uint8)
    image[500:756, 1900:2156] = pixels
    Image.fromarray(image).save("a.jpg", quality=95)
    detector = sa_yolo.load(exports.get(model, trained / "best.ckpt"))
    for tiling, is_detected in (({}, False), ({"tile_size": 256}, True)):
        (detections,) = detector.predict("a.jpg", **tiling)
        assert (
            compute_pairwise_iou(detections.boxes, (box + np.array([1900, 500] * 2))[None]) > 0.5
        ).sum() == is_detected


def test_stored_tile_size_is_overridable_default(scenes, capsys):
    options = ["--model.arch=yolo11n", "--data.image_size=64", "--trainer.max_epochs=1", "--out=run"]
    run_cli("fit", "--data.path", scenes, "--model.pretrained=none", *options, "--tile-size=160")
    for flags, expected in (
        ([], 160),
        (["--tile"], 160),
        (["--no-tile"], None),
        (["--tile", "--tile-size", "200"], 200),
    ):
        run_cli("test", "--ckpt_path=run/best.ckpt", *flags, f"--out=test{len(flags)}{expected}")
        assert json.loads(Path(f"test{len(flags)}{expected}/metrics.json").read_text())["tile_size"] == expected
    detector, pixels = sa_yolo.load("run/best.ckpt"), draw_stain_scene()[0]
    default, tiled, untiled = (
        len(next(detector.predict(pixels, 0, **options))) for options in ({}, {"tile_size": 160}, {"tile": False})
    )
    assert default == tiled > untiled

    Image.new("RGB", (4000, 4000)).save("a.jpg")
    assert "limit of 5000 tiles" in run_failing_cli(capsys, "predict", "run/best.ckpt", "a.jpg", "--tile-size=64")
    assert "64 or more" in run_failing_cli(capsys, "predict", "run/best.ckpt", "a.jpg", "--tile-size=0")
