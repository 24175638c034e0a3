"""Mask decoding for whole images."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import sa_yolo
from sa_yolo.core import lazy_masks
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import compute_polygon_bounds, fill_polygons
from sa_yolo.core.postprocessing import select_detections
from sa_yolo.explain import Explainer
from sa_yolo.inference.detector import Detector
from sa_yolo.inference.key_frames import SkippedFrame, propagate_boxes
from sa_yolo.inference.pipeline import InferencePipeline
from sa_yolo.inference.predictor import Predictor
from tests.inference.mask_oracle import (
    IMAGE_SIZE,
    OracleRuntime,
    compute_mask_iou,
    create_ring_mask,
    detect_regions,
    paint_region,
    run_region_network,
)
from tests.models.untrained import create_small_scenes, save_untrained_model

RING = create_ring_mask(128, 96)


@given(st.integers(0, 1000), st.integers(0, 40), st.integers(0, 40), st.integers(1, 24), st.integers(1, 24))
def test_polygon_equals_upsampled_logits_within_box(seed, left, top, width, height):
    rng = np.random.default_rng(seed)
    prototypes = functional.interpolate(torch.tensor(rng.normal(size=(1, 3, 5, 5))), 16, mode="bicubic").float()
    coefficients = rng.normal(size=(1, 3)).astype(np.float32)
    box = np.float32([[left, top, left + width, top + height]])
    outputs = coefficients, prototypes[0].permute(1, 2, 0).numpy()
    detections = select_detections(Letterbox(64, 64, 64), box, np.ones((1, 1), np.float32), 0.5, 1, outputs)
    (rings,) = lazy_masks.trace_masks(detections).polygons

    logits = functional.interpolate(prototypes, 64, mode="bilinear")[0].permute(1, 2, 0).numpy() @ coefficients[0]
    is_in_box = np.zeros((64, 64), bool)
    is_in_box[top : top + height, left : left + width] = True
    is_different = fill_polygons(rings or [], 64, 64) != (is_in_box & (logits > 0))
    assert not is_different[~is_in_box | (np.abs(logits) > 0.1 * logits.std())].any()


@pytest.mark.parametrize("uses_tta", [False, True])
@pytest.mark.parametrize("padding", ["tight", "square"])
@pytest.mark.parametrize("size", [(128, 96), (701, 433), (250, 611), (60, 50)])
def test_polygon_keeps_hole_in_original_coordinates(size, padding, uses_tta):
    mask = create_ring_mask(*size)
    detections = detect_regions(mask, padding=padding, uses_tta=uses_tta)
    (rings,) = detections.polygons
    assert len(rings) == 2
    assert compute_mask_iou(rings, mask) > 0.94
    assert detections.area_px[0] == pytest.approx(mask.sum(), rel=0.03)


def test_polygon_keeps_several_parts():
    mask = RING.copy()
    mask[8:32, 100:124] = True
    (rings,) = detect_regions(mask, partial(run_region_network, joins_parts=True)).polygons
    assert len(rings) == 3
    assert compute_mask_iou(rings, mask) > 0.95


def test_tta_blends_logits_of_both_passes():
    def run_network(inputs):
        """The logits fall from left to right of the original image, and cross 0 at x = 40 or, mirrored, at x = 70."""
        _, height, width, _ = inputs.shape
        x = (np.arange(width // 4, dtype=np.float32) + 0.5) * 4 * IMAGE_SIZE / width
        logits = 40 - x if width == IMAGE_SIZE else (70 - x)[::-1]
        ones = np.ones((1, 1, 1), np.float32)
        return np.float32([[[0, 0, width, height]]]), ones, ones, np.tile(logits[:, None], (1, height // 4, 1, 1))

    (rings,) = detect_regions(np.zeros((128, 128), bool), run_network, uses_tta=True).polygons
    np.testing.assert_allclose(compute_polygon_bounds(rings), [0, 0, 50, 128], atol=0.1)


def run_empty_mask_network(inputs):
    boxes, scores, coefficients, prototypes = run_region_network(inputs)
    return boxes, scores, coefficients, -np.abs(prototypes)


@pytest.mark.parametrize("options", [{}, {"uses_tta": True}, {"tile_size": 64}])
@pytest.mark.parametrize(
    "cause", [{"network": run_empty_mask_network}, {"decodes_masks": False}, {"box_only_labels": (0,)}]
)
def test_detection_without_mask_keeps_box(cause, options):
    detections = detect_regions(RING, **cause, **options)
    np.testing.assert_allclose(detections.boxes[:1], detect_regions(RING, **options).boxes, atol=1)
    assert not detections.has_polygons.any()
    assert np.isnan(detections.area_px).all()


@pytest.mark.parametrize(("box_only_classes", "expected"), [(["oil"], False), (["rust"], True)])
def test_predict_honours_box_only_classes(box_only_classes, expected):
    (prediction,) = Detector(OracleRuntime(box_only_classes=box_only_classes)).predict(paint_region(RING))
    assert prediction.has_polygons.tolist() == [expected]


def test_pipeline_traces_neither_near_misses_nor_duplicates(monkeypatch):
    def run_network(inputs):
        boxes, scores, coefficients, prototypes = run_region_network(inputs)
        boxes[0, 1:3] = boxes[0, 0] + [0, 0, -32, 0], [100, 0, 120, 20]
        scores[0, 1:3, 0] = 0.8, 0.1
        return boxes, scores, coefficients, prototypes

    calls = []
    trace_grid = lazy_masks.trace_grid
    monkeypatch.setattr(lazy_masks, "trace_grid", lambda *arguments: calls.append(arguments) or trace_grid(*arguments))
    predictor = Predictor(run_network, 1, 0.25, threshold_scale=0.25)
    (prediction,) = InferencePipeline(OracleRuntime(), predictor).iterate_results(paint_region(RING))
    assert (len(calls), len(prediction), prediction.near_misses.polygons.tolist()) == (1, 1, [None])


@pytest.mark.parametrize("shift", [10, 60])
def test_skipped_frame_moves_polygon(shift):
    (key_frame,) = Detector(OracleRuntime()).predict(paint_region(RING))
    _, moved = propagate_boxes([key_frame, SkippedFrame(np.array([[1.0, 0, shift], [0, 1, 0]]), {})])
    expected = np.pad(RING, [(0, 0), (shift, 0)])[:, :128]
    assert compute_mask_iou(moved.polygons[0], expected) > 0.95
    assert moved.area_px[0] == pytest.approx(expected.sum(), rel=0.03)


def test_draw_fills_region_translucently_except_hole():
    pixels = paint_region(RING)
    (prediction,) = Detector(OracleRuntime()).predict(pixels, keep_pixels=True)
    drawn = np.asarray(prediction.draw())
    assert 0 < drawn[60, 25, 1] < 30  # the class colour has a green value of 59
    assert not drawn[48, 64].any()
    assert not drawn[82, 12].any()
    np.testing.assert_array_equal(pixels, paint_region(RING))


@pytest.mark.filterwarnings("ignore:An image reached the cap")
def test_checkpoint_with_masks_predicts_polygons_within_boxes():
    detector = sa_yolo.load(save_untrained_model("sa-yolo11n", masks=True), "cpu")
    predictions = list(detector.predict(list(create_small_scenes(2)), conf=0.001, max_detections=20))
    for prediction in predictions:
        traced = prediction.select(prediction.has_polygons)
        bounds = np.array(list(map(compute_polygon_bounds, traced.polygons)))
        assert len(traced) > 0
        assert ((bounds - traced.boxes) * [1, 1, -1, -1] > -1e-3).all()


def test_grad_cam_explains_checkpoint_with_masks():
    explainer = Explainer(save_untrained_model("sa-yolo11n", masks=True), "cpu")
    (image,) = create_small_scenes(1)
    assert explainer.explain(image).heat.max() == 1
    assert explainer.explain(image, list(explainer.layers())).heat.max() == 1
    assert explainer.attention_maps(image)
