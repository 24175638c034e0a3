import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import coco, cocoeval
from pycocotools import mask as coco_masks

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.core.polygons import compute_polygon_bounds, create_polygon_column, trace_polygons
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.drawing.boxes import iterate_box_crops
from sa_yolo.evaluation.coco_files import COCO_GROUND_TRUTH_FILE, COCO_MASK_GROUND_TRUTH_FILE, write_coco_files
from sa_yolo.evaluation.error_gallery import find_mask_errors
from sa_yolo.evaluation.masks import encode_rle
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.evaluation.report import EvaluationContext, write_scores
from sa_yolo.evaluation.scores import MASK_METRICS, Scores

CLASS_NAMES = ["leak", "absent", "rust"]
THRESHOLDS = [ClassThreshold(0.5)] * 3
DATASET = DetectionDataset(Path("/set"), "yolo", CLASS_NAMES, {}, [], Path())
TRIANGLE = np.float32([[0, 0], [40, 0], [0, 40]])


def build_instances(polygons, labels=None, scores=()):
    boxes = np.float32(list(map(compute_polygon_bounds, polygons))).reshape(-1, 4)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.int64(labels)
    return Instances(boxes, labels, np.float32(scores), polygons=create_polygon_column(polygons))


def build_image(instances, size=(120, 90), path="/set/a.jpg"):
    return LabelledImage(Path(path), *size, instances)


def create_star(rng, centre, radius, point_count=12):
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    radii = radius * rng.uniform(0.7, 1, (point_count, 1))
    return np.float32(centre + radii * np.column_stack([np.cos(angles), np.sin(angles)]))


def create_random_split(seed, box_only_fraction):
    rng, images, detections = np.random.default_rng(seed), [], []
    for index in range(6):
        polygons = []
        for _ in range(rng.integers(0 if index else 2, 5)):
            centre, radius = rng.uniform((0, 0), (120, 90)), rng.uniform(4, 25)
            rings = [
                create_star(rng, centre + offset, size) for offset, size in ((0, radius), (0, radius / 3), (25, 4))
            ]
            polygons.append(rings[: rng.integers(1, 4)])
        labels = rng.choice([0, 2], len(polygons))
        targets = build_instances(polygons, labels)
        if index:
            targets.ignored[:] = rng.random(len(labels)) < 0.15
            targets.polygons[rng.random(len(labels)) < box_only_fraction] = None
        images.append(replace(build_image(targets, path=f"/set/{index}.jpg"), unlabelled_classes=(1,) * (index == 3)))
        predicted = [
            [ring + np.float32(rng.normal(0, deviation, 2)) for ring in rings]
            for rings in polygons
            for deviation in (0.3, 2, 20)
        ]
        predicted_labels = np.where(rng.random(len(predicted)) < 0.8, labels.repeat(3), rng.integers(3))
        instances = build_instances(predicted, predicted_labels, rng.random(len(predicted)).round(1))  # with ties
        instances.polygons[rng.random(len(predicted)) < 0.1] = None  # an empty mask
        detections.append(instances.select(np.argsort(-instances.scores)))
    return images, detections


def run_pycocotools(name, iou_type):
    targets = coco.COCO(name)
    reference = cocoeval.COCOeval(targets, targets.loadRes("coco_results.json"), iou_type)
    reference.evaluate(), reference.accumulate(), reference.summarize()
    return reference


@settings(max_examples=16)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.4]))
def test_mask_ap_equals_pycocotools(seed, box_only_fraction):
    evaluation = evaluate_detections(*create_random_split(seed, box_only_fraction), CLASS_NAMES, THRESHOLDS)
    metrics = evaluation.metrics
    write_coco_files(Path(), evaluation, DATASET)
    is_mixed = metrics["masks"] < metrics["boxes"]
    reference = run_pycocotools(COCO_MASK_GROUND_TRUTH_FILE if is_mixed else COCO_GROUND_TRUTH_FILE, "segm")
    assert [metrics["mask_map50_95"], metrics["mask_map50"]] == pytest.approx(reference.stats[:2], abs=1e-9)
    for label, row in enumerate(metrics["per_class"].values()):
        precision = reference.eval["precision"][:, :, label, 0, -1]
        expected = [precision[0].mean(), precision.mean()] if row["masks"] else [None, None]
        assert [row["mask_map50"], row["mask_map50_95"]] == pytest.approx(expected, abs=1e-9)
    assert metrics["map50_95"] == pytest.approx(run_pycocotools(COCO_GROUND_TRUTH_FILE, "bbox").stats[0], abs=1e-6)


@given(st.integers(0, 2**32))
def test_encode_rle_equals_pycocotools_rings_combined_by_xor(seed):
    rings = list(np.random.default_rng(seed).uniform(-10, 130, (3, 5, 2)).astype(np.float32))
    ring_masks = coco_masks.decode(coco_masks.frPyObjects([ring.ravel().tolist() for ring in rings], 90, 120))
    assert (coco_masks.decode(encode_rle(rings, build_image(None))) == ring_masks.sum(2) % 2).all()


@given(arrays(bool, (7, 9)))
def test_encode_rle_restores_traced_mask(mask):
    assert (coco_masks.decode(encode_rle(trace_polygons(mask), build_image(None, (9, 7)))) == mask).all()


@pytest.mark.parametrize("is_oriented", [False, True])
def test_mask_metrics_ignore_box_only_ground_truth(is_oriented):
    polygons = [[TRIANGLE + 45], [TRIANGLE]]
    targets = build_instances(polygons)
    targets.oriented[0] = is_oriented
    targets.polygons[0] = targets.polygons[0] if is_oriented else None
    for rows in ([0, 1], [1]):
        detections = build_instances(polygons, scores=[0.9, 0.8]).select(np.array(rows))
        metrics = evaluate_detections([build_image(targets)], [detections], CLASS_NAMES, THRESHOLDS).metrics
        assert [metrics[key] for key in ("masks", *MASK_METRICS)] == pytest.approx([1, 1, 1, 1, 0])


def test_mask_iou_and_area_error_cover_reported_true_positives():
    images = [build_image(build_instances([[TRIANGLE]]))] * 4
    detections = [build_instances([[TRIANGLE]], scores=[score]) for score in (0.9, 0.9, 0.9, 0.1)]
    detections[1].polygons[0] = [TRIANGLE / np.float32([1, 2])]
    detections[2].polygons[0] = None
    evaluation = evaluate_detections(images, detections, CLASS_NAMES, THRESHOLDS)
    metrics = evaluation.metrics
    areas = [error.caption.partition("area ")[2] for error in find_mask_errors(evaluation)]
    assert areas == ["", "-100%", "", "-50%", "", "+0%"]
    assert metrics["mask_iou"] == pytest.approx((1 + 0.5 + 0) / 3, abs=0.01)
    assert metrics["area_error"] == pytest.approx(0.5)


@pytest.mark.parametrize(("masks", "expected"), [(True, 0), (False, None)])
def test_write_scores_has_mask_keys_only_with_masks(masks, expected):
    Image.new("RGB", (120, 90)).save("a.jpg")
    image = build_image(build_instances([[TRIANGLE]]), path=Path("a.jpg").absolute())
    evaluation = evaluate_detections([image], [Instances.create_empty()], CLASS_NAMES, THRESHOLDS, masks=masks)
    scores = write_scores(Path(), evaluation, DATASET, EvaluationContext("test", 9.0, "CPU", "32-true", 64, 1, 0))
    assert Scores.read(".") == scores
    assert scores.mask_map50 == json.loads(Path("metrics.json").read_text()).get("mask_map50") == expected
    assert ("mask mAP50" in str(scores)) == ("mask" in Path("metrics.json").read_text()) == masks
    assert Path("test_worst_masks.png").exists() == masks


def test_box_crop_shows_polygon():
    rings = [TRIANGLE * 4 + (300, 100)]
    boxes = compute_polygon_bounds(rings)[None]
    (crop,) = iterate_box_crops(np.zeros((400, 400, 3), np.uint8), (800, 800), boxes, [0], 90, [rings])
    assert crop.getpixel((30, 30)) != crop.getpixel((60, 60)) == (0, 0, 0)


def test_mask_metrics_allocate_no_image_sized_array():
    rng = np.random.default_rng(0)
    polygons = [[create_star(rng, rng.uniform(1500, 3500, 2), 1200)] for _ in range(300)]
    detections = build_instances(polygons, scores=np.linspace(1, 0.01, 300))
    arguments = ([build_image(build_instances(polygons[:5]), (7360, 4912))], [detections], CLASS_NAMES, THRESHOLDS)
    evaluate_detections(*arguments, masks=False)  # imports the libraries
    tracemalloc.start()
    metrics = evaluate_detections(*arguments).metrics
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert metrics["mask_map50_95"] == pytest.approx(1)
    assert peak_bytes < 7360 * 4912 / 2
