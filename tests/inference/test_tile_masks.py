"""Stitching the masks of tiles."""

from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sa_yolo.core.letterbox import Letterbox
from sa_yolo.inference.predictor import Predictor, PreparedImage
from tests.inference.mask_oracle import (
    IMAGE_SIZE,
    compute_mask_iou,
    create_ring_mask,
    detect_regions,
    paint_region,
    run_region_network,
)

WIDTH, HEIGHT = 600, 400


def run_tile_network(inputs, detects_overview=False, detects_interior=True, tile_score=0.9):
    """As `run_region_network`, with control over the whole image, and over tiles that lie inside a region."""
    boxes, scores, *mask_outputs = run_region_network(inputs)
    if inputs.shape[1] != inputs.shape[2]:
        scores *= detects_overview
    else:
        scores *= tile_score / 0.9
        scores[(inputs[..., 0] > 127).all((1, 2))] *= detects_interior
    return boxes, scores, *mask_outputs


def draw_polyline(points, thickness=30):
    return cv2.polylines(np.zeros((HEIGHT, WIDTH), np.uint8), [np.int32(points)], False, 1, thickness) > 0


def draw_ellipse(centre, axes):
    return cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), centre, axes, 0, 0, 360, 1, -1) > 0


SHAPES = {
    "ring": (create_ring_mask(WIDTH, HEIGHT), 2),
    "hairpin": (draw_polyline([[30, 20], [500, 20], [500, 70], [30, 70]], 16), 1),
    "spiral": (draw_polyline([[30, 30], [560, 40], [550, 360], [60, 350], [70, 90], [490, 100], [480, 290]]), 1),
    "whole image": (np.ones((HEIGHT, WIDTH), bool), 1),
    "within one tile": (draw_ellipse((150, 150), (30, 20)), 1),
}


def assert_single_instance(detections, mask, ring_count, min_iou=0.95):
    (rings,) = detections.polygons
    assert len(rings) == ring_count
    assert compute_mask_iou(rings, mask) > min_iou


@pytest.mark.parametrize("detects_overview", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_region_across_tiles_is_one_instance(shape, detects_overview):
    mask, ring_count = SHAPES[shape]
    network = partial(run_tile_network, detects_overview=detects_overview)
    assert_single_instance(detect_regions(mask, network, tile_size=IMAGE_SIZE), mask, ring_count)


@settings(max_examples=15, phases=[Phase.generate])
@given(st.lists(st.tuples(st.integers(0, WIDTH), st.integers(0, HEIGHT)), min_size=2, max_size=5, unique=True))
def test_any_connected_trail_is_one_instance(points):
    mask = draw_polyline(points, 40)
    (rings,) = detect_regions(mask, run_tile_network, tile_size=IMAGE_SIZE).polygons
    assert compute_mask_iou(rings, mask) > 0.9


def test_tiles_with_tta_map_reduced_image_to_original():
    mask = create_ring_mask(3 * WIDTH, 3 * HEIGHT)
    predictor = Predictor(run_tile_network, 4, 0.25, tile_size=450, uses_tta=True)
    letterbox = Letterbox(3 * WIDTH, 3 * HEIGHT, IMAGE_SIZE, "tight")
    (detections,) = predictor([PreparedImage(letterbox, paint_region(SHAPES["ring"][0]))])
    assert_single_instance(detections, mask, 2, 0.98)


@pytest.mark.parametrize("detects_overview", [False, True])
def test_undetected_interior_tiles_leave_no_hole(detects_overview):
    mask = draw_ellipse((300, 200), (280, 185))
    network = partial(run_tile_network, detects_overview=detects_overview, detects_interior=False)
    assert_single_instance(detect_regions(mask, network, tile_size=IMAGE_SIZE), mask, 1, 0.99)


def test_hole_larger_than_tile_is_kept():
    mask = draw_ellipse((300, 200), (290, 195)) & ~draw_ellipse((300, 200), (240, 150))
    assert_single_instance(detect_regions(mask, run_tile_network, tile_size=IMAGE_SIZE), mask, 2)


def test_parallel_regions_stay_separate():
    masks = [draw_polyline([[20, top], [560, top + 300]], 14) for top in (20, 60)]
    detections = detect_regions(masks[0] | masks[1], run_tile_network, tile_size=IMAGE_SIZE)
    detections = detections.select(detections.boxes[:, 1].argsort())
    for rings, mask in zip(detections.polygons, masks, strict=True):
        assert compute_mask_iou(rings, mask) > 0.85


def test_patch_of_large_region_is_dropped_but_region_in_its_hole_is_kept():
    ring, island = SHAPES["ring"][0], draw_ellipse((300, 200), (15, 12))

    def run_network(inputs):
        boxes, scores, coefficients, prototypes = run_tile_network(inputs)
        scores[(boxes[..., 2:] - boxes[..., :2]).max(2) < 40] *= 0.8
        boxes[:, -1], coefficients[:, -1] = (50, 50, 70, 70), coefficients[:, 0]
        scores[:, -1] = 0.6 * scores[:, 0] * (prototypes[:, 12:18, 12:18, :1] > 0).all((1, 2))
        return boxes, scores, coefficients, prototypes

    large, small = detect_regions(ring | island, run_network, tile_size=IMAGE_SIZE).polygons
    assert compute_mask_iou(large, ring) > 0.95
    assert compute_mask_iou(small, island) > 0.9


def test_overview_mask_gains_detail_of_replaced_fragments():
    mask = draw_ellipse((300, 200), (280, 185))
    mask[200:212, 48:60] = False  # smaller than a cell of the overview

    def run_network(inputs):
        boxes, scores, *mask_outputs = run_tile_network(inputs, detects_overview=True, tile_score=0.5)
        if inputs.shape[1] == inputs.shape[2]:  # only the tiles with the region's left edge detect it
            scores[(boxes[..., 0] == 0) | (boxes[..., 0] > 25)] = 0
        return boxes, scores, *mask_outputs

    assert_single_instance(detect_regions(mask, run_network, tile_size=IMAGE_SIZE), mask, 2)
