from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import coco, cocoeval

from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation.coco_files import write_coco_files
from sa_yolo.evaluation.error_gallery import find_detection_errors
from sa_yolo.evaluation.intervals import compute_threshold_metrics
from sa_yolo.evaluation.matching import compute_confusion_matrix
from sa_yolo.evaluation.metrics import HEADLINE_METRICS, evaluate_detections
from tests.support import build_detections, build_labelled_image

CLASS_NAMES = ["leak", "absent", "rust", "crack"]
CLASS_THRESHOLDS = [ClassThreshold(threshold) for threshold in (0.4, 0.2, 0.1, 0.6)]


def create_random_split(seed):
    rng, images, detections = np.random.default_rng(seed), [], []
    for index in range(25):
        count = rng.integers(0, 9)
        corners = rng.uniform(0, 400, (count, 2))
        boxes = np.hstack(
            [corners, corners + np.exp(rng.uniform(2, 5.4, (count, 1))) * rng.uniform(0.8, 1.2, (count, 2))]
        )
        labels = rng.choice([0, 2, 3], count)
        predicted_boxes = np.repeat(boxes, 3, 0)
        predicted_boxes += rng.normal(0, 0.1, predicted_boxes.shape) * (
            predicted_boxes[:, 2:3] - predicted_boxes[:, :1]
        )
        predicted_labels = np.where(rng.random(3 * count) < 0.8, np.repeat(labels, 3), rng.integers(4, size=3 * count))
        labelled = build_labelled_image(boxes, labels, (700, 700), f"/set/{index}.jpg")
        labelled.instances.ignored[:] = rng.random(count) < 0.2
        if index % 5 == 0:
            labelled = replace(labelled, instances=labelled.instances.select(labels != 2), unlabelled_classes=(2,))
        images.append(labelled)
        detections.append(build_detections(predicted_boxes, -np.sort(-rng.random(3 * count)), predicted_labels))
    return images, detections


def run_pycocotools(evaluation):
    write_coco_files(Path(), evaluation, DetectionDataset(Path("/set"), "yolo", CLASS_NAMES, {}, [], Path()))
    targets = coco.COCO("coco_ground_truth.json")
    reference = cocoeval.COCOeval(targets, targets.loadRes("coco_results.json"), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    return reference


@pytest.mark.parametrize("seed", range(3))
def test_counts_match_pycocotools(seed):
    evaluation = evaluate_detections(*create_random_split(seed), CLASS_NAMES, CLASS_THRESHOLDS)
    reference = run_pycocotools(replace(evaluation, detections=evaluation.reported))
    ignored = 0
    for label, row in enumerate(evaluation.metrics["per_class"].values()):
        images = [
            record
            for record in reference.evalImgs
            if record and record["category_id"] == label + 1 and record["aRng"] == [0, 1e10]
        ]
        is_matched = np.concatenate([record["dtMatches"][0] > 0 for record in images])
        is_ignored = np.concatenate([record["dtIgnore"][0] > 0 for record in images])
        assert row["found"] == (is_matched & ~is_ignored).sum()
        assert row["false_alarms"] == (~is_matched).sum()
        assert row["boxes"] == sum((record["gtIgnore"] == 0).sum() for record in images)
        ignored += is_ignored.sum()
    assert ignored > 5


@given(st.integers(0, 10**6), st.lists(st.floats(0, 1), min_size=4, max_size=4))
@settings(max_examples=10)
def test_all_outputs_share_counts(seed, thresholds):
    evaluation = evaluate_detections(
        *create_random_split(seed), CLASS_NAMES, [ClassThreshold(threshold) for threshold in thresholds]
    )
    matrix = evaluation.compute_confusion_matrix()
    threshold_metrics = compute_threshold_metrics(evaluation)
    for label, (name, row) in enumerate(evaluation.metrics["per_class"].items()):
        assert matrix[label, label] == row["found"]
        assert matrix[label].sum() == row["boxes"]
        assert matrix[:, label].sum() == row["found"] + row["false_alarms"]
        assert threshold_metrics["per_class"][name]["recall"] == row["recall"]
    metrics = evaluation.metrics
    assert threshold_metrics["recall"] == metrics["recall"]
    assert threshold_metrics["false_alarms_per_100"] == 4 * metrics["false_alarms"]
    assert len(find_detection_errors(evaluation)[0]) == metrics["boxes"] - metrics["found"]
    assert sum(row["false_alarms"] for row in metrics["per_size"].values()) == metrics["false_alarms"]


def test_absent_class_counts_false_positives():
    boxes = [[x, 0, x + 20, 20] for x in (0, 40, 80, 120)]
    detections = build_detections(boxes, [0.9, 0.8, 0.7, 0.6], [0, 1, 1, 1])
    metrics = evaluate_detections(
        [build_labelled_image(boxes[:1], [0])], [detections], ["a", "b", "c"], [ClassThreshold(0.5)] * 3
    ).metrics
    assert (metrics["precision"], metrics["class_mean"]["precision"], metrics["recall"]) == (0.25, 0.5, 1)
    assert [row["precision"] for row in metrics["per_class"].values()] == [1, 0, None]


def test_ignored_regions_absorb_detections():
    crowded = build_labelled_image([[0, 0, 200, 200], [10, 10, 30, 30]], [0, 0])
    crowded.instances.ignored[0] = True
    boxes = [[50, 50, 70, 70], [90, 90, 110, 110], [10, 10, 30, 30], [50, 50, 70, 70]]
    detections = [build_detections(boxes, [0.9, 0.8, 0.7, 0.6], [0, 0, 0, 1])]
    metrics = evaluate_detections([crowded], detections, ["a", "b"], [ClassThreshold(0.5)] * 2).metrics
    assert [metrics[key] for key in ("boxes", "found", "false_alarms", "map50")] == pytest.approx([1, 1, 1, 1])
    joined = evaluate_detections(
        [replace(crowded, unlabelled_classes=(1,))], detections, ["a", "b"], [ClassThreshold(0.5)] * 2
    )
    assert joined.metrics["precision"] == 1
    assert find_detection_errors(joined) == ([], [])


@pytest.mark.parametrize("seed", range(3))
def test_map_matches_pycocotools(seed):
    evaluation = evaluate_detections(*create_random_split(seed), CLASS_NAMES, CLASS_THRESHOLDS)
    reference = run_pycocotools(evaluation)

    metrics = evaluation.metrics
    actual = [metrics["map50_95"], metrics["map50"], *(row["map50_95"] for row in metrics["per_size"].values())]
    assert actual == pytest.approx(reference.stats[[0, 1, 3, 4, 5]], abs=1e-9)
    assert metrics["per_class"]["absent"]["map50"] is None
    for label in (0, 2, 3):
        row, table = metrics["per_class"][CLASS_NAMES[label]], reference.eval["precision"][:, :, label, 0, -1]
        assert [row["map50"], row["map50_95"]] == pytest.approx([table[0].mean(), table.mean()], abs=1e-9)


def test_undetected_class_has_zero_precision():
    image = build_labelled_image([[0, 0, 20, 20], [50, 50, 200, 200]], [0, 1])
    metrics = evaluate_detections([image], [build_detections([[0, 0, 20, 20]], [0.9], [0])], ["a", "b"]).metrics
    assert [metrics["per_class"]["b"][key] for key in HEADLINE_METRICS] == [0] * 5
    assert (metrics["class_mean"]["precision"], metrics["recall"], metrics["map50"]) == pytest.approx((0.5, 0.5, 0.5))
    assert [row["recall"] for row in metrics["per_size"].values()] == [1, None, 0]


def test_evaluate_handles_empty_inputs():
    no_detections, box = build_detections([], [], []), [[0, 0, 20, 20]]
    assert evaluate_detections([build_labelled_image(box, [0])], [no_detections], ["a"]).metrics["map50"] == 0
    assert (
        evaluate_detections([build_labelled_image([], [])], [build_detections(box, [0.5], [0])], ["a"]).metrics["map50"]
        is None
    )
    assert evaluate_detections([build_labelled_image([], [])], [no_detections], ["a"]).metrics["map50"] is None


def test_map_is_exact_for_many_small_distant_boxes():
    boxes = [[3001 + 25 * (k % 16), 25 * (k // 16), 3021 + 25 * (k % 16), 20 + 25 * (k // 16)] for k in range(250)]
    detections = build_detections(boxes, np.linspace(0.9, 0.5, 250), [0] * 250)
    assert evaluate_detections([build_labelled_image(boxes, [0] * 250, (4000, 3000))], [detections], ["a"]).metrics[
        "map50_95"
    ] == pytest.approx(1)


def test_single_threshold_separates_true_from_false_positives():
    boxes = [[0, 0, 20, 20], [40, 0, 60, 20], [80, 0, 99, 20]]
    split = [build_labelled_image(boxes[:2], [0, 0])], [build_detections(boxes, [0.9, 0.7, 0.3], [0, 0, 0])], ["a"]
    confidence = evaluate_detections(*split).metrics["confidence"]
    f1 = evaluate_detections(*split, [ClassThreshold(confidence)]).metrics["f1"]
    assert (confidence, f1) == pytest.approx((0.5, 1))


def test_confusion_matrix_counts():
    a, b, c, d = ([x, 0, x + 20, 20] for x in (0, 40, 80, 120))
    detections = build_detections([a, a, b, d, c], [0.9, 0.8, 0.7, 0.6, 0.1], [1, 0, 0, 1, 1])
    counts = compute_confusion_matrix(
        [build_labelled_image([a, b, c], [0, 1, 1])], [detections.select(detections.scores > 0.25)], 2
    )
    assert counts.tolist() == [[1, 0, 0], [1, 0, 1], [0, 2, 0]]


def test_chunked_evaluation_matches_unchunked(monkeypatch):
    rng = np.random.default_rng(0)
    corners = np.tile(rng.uniform(0, 300, (6, 9, 2)), 2) + np.array([0, 0, 40, 40])
    labels = rng.integers(4, size=(6, 9))
    images = [build_labelled_image(boxes[:6], names[:6] % 3) for boxes, names in zip(corners, labels, strict=True)]
    detections = [
        build_detections(boxes + 3, np.linspace(0.9, 0.1, 9), names)
        for boxes, names in zip(corners, labels, strict=True)
    ]
    unchunked = evaluate_detections(images, detections, list("abcde")).metrics
    monkeypatch.setattr("sa_yolo.evaluation.average_precision._MAX_CHUNK_DETECTIONS", 5)
    assert evaluate_detections(images, detections, list("abcde")).metrics == unchunked
    assert 0 < unchunked["map50"] < 1
