import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sa_yolo
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.error_gallery import find_detection_errors
from sa_yolo.evaluation.intervals import compute_recall_interval, compute_threshold_metrics
from sa_yolo.evaluation.matching import MatchResults, match_split
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.evaluation.scores import Scores
from sa_yolo.evaluation.thresholds import fit_class_thresholds, fit_single_threshold, list_threshold_caveats
from sa_yolo.models.checkpoint import read_checkpoint
from tests.support import build_detections, build_labelled_image, draw_stain_scene, run_cli, run_failing_cli

TARGET_BOX, BACKGROUND_BOX = [0, 0, 20, 20], [100, 100, 120, 120]
SCORES = st.lists(st.floats(0.001, 1), max_size=5)


def build_evaluation(*rows):
    """Evaluate one image per row: its ground truth class or None, then its detections as (box, score, class)."""
    images = [
        build_labelled_image([] if label is None else [TARGET_BOX], [] if label is None else [label])
        for label, *_ in rows
    ]
    detections = [
        build_detections(*(zip(*rows_of_image, strict=True) if rows_of_image else ([], [], [])))
        for _, *rows_of_image in rows
    ]
    return evaluate_detections(images, detections, ["a", "b", "c"])


@pytest.fixture(scope="module")
def val():
    confident = [(0, (TARGET_BOX, score, 0)) for score in (0.9, 0.8, 0.7)]
    noise = [(None, (BACKGROUND_BOX, score, 0)) for score in (0.5, 0.4, 0.3)]
    return build_evaluation(
        *confident, *noise, (0, (TARGET_BOX, 0.2, 0)), (0,), (1, (TARGET_BOX, 0.06, 1), (BACKGROUND_BOX, 0.02, 1))
    )


def build_matches(*class_scores):
    """Build match results from each class's (true positive scores, false positive scores, ground truth count)."""
    rows = []
    for label, (true_scores, false_scores, _) in enumerate(class_scores):
        rows += [(score, label, 1) for score in true_scores] + [(score, label, 0) for score in false_scores]
    scores, labels, is_true_positive = np.reshape(rows, (-1, 3)).T
    true_labels = np.repeat(range(len(class_scores)), [target_count for _, _, target_count in class_scores])
    unused, true_unused = np.zeros(len(scores)), np.zeros(len(true_labels))
    return MatchResults(
        scores, labels.astype(int), is_true_positive > 0, unused, unused, true_labels, true_unused, true_unused
    )


def sample_class_scores(rng, target_count, mean_logit=0.0):
    """Sample scores with a recall of 0.8, and ten low-confidence false positives per ground truth box."""
    true_scores = rng.normal(mean_logit, 1.2, rng.binomial(target_count, 0.8))
    false_scores = rng.normal(mean_logit - 4, 1.2, 10 * target_count)
    return 1 / (1 + np.exp(-true_scores)), 1 / (1 + np.exp(-false_scores)), target_count


@pytest.mark.parametrize(("recall", "threshold"), [(0.3, 0.75), (0.4, 0.6), (0.6, 0.1), (1, 0.0452)])
def test_target_recall_sets_per_class_thresholds(val, recall, threshold):
    first, second, absent = fit_class_thresholds(val.matches, 3, recall)
    assert (first.threshold, second.threshold) == pytest.approx((threshold, 0.04))
    assert ("cannot be reached" in " ".join(list_threshold_caveats(first))) == (recall == 1)
    assert "too small" in list_threshold_caveats(first)[-1]
    assert absent.threshold == val.class_thresholds[2].threshold
    assert "val has no box" in list_threshold_caveats(absent)[0]
    assert not list_threshold_caveats(ClassThreshold(0.5, 0.9, 30, 27))


def test_target_recall_is_unbiased_for_few_boxes():
    rng = np.random.default_rng(0)
    splits = [build_matches((rng.random(5), [], 5)) for _ in range(200)]
    recalls = [1 - fit_class_thresholds(split, 1, 0.8)[0].threshold for split in splits]  # the scores are uniform
    assert np.mean(recalls) > 0.8


def test_target_recall_beyond_val_never_raises_threshold():
    matches = build_matches(([0.95, 0.9, 0.9], [0.85], 3))
    default, supported, unsupported = (
        fit_class_thresholds(matches, 1, recall)[0].threshold for recall in (None, 0.7, 0.9)
    )
    assert unsupported == default < 0.5 < supported


def test_rare_class_threshold_shrinks_toward_mean():
    rng = np.random.default_rng(0)
    common = sample_class_scores(rng, 100)
    rare_class = ([0.9, 0.88, 0.85], [0.6, 0.5, *sample_class_scores(rng, 4)[1]], 4)
    common_threshold, rare_threshold = fit_class_thresholds(build_matches(common, rare_class), 2, None)
    assert common_threshold.threshold < rare_threshold.threshold < 0.3
    assert fit_single_threshold(build_matches(rare_class)) > 0.7
    common_threshold, low_score_threshold = fit_class_thresholds(
        build_matches(common, sample_class_scores(rng, 300, mean_logit=-2)), 2, None
    )
    assert low_score_threshold.threshold < common_threshold.threshold / 4
    assert low_score_threshold.val_found > 200


@pytest.mark.parametrize(("copy_count", "expected_found"), [(1, 1), (50, 100)])
def test_prior_yields_only_to_enough_boxes(copy_count, expected_found):
    matches = build_matches(([0.9, 0.02] * copy_count, [0.01] * copy_count, 2 * copy_count))
    assert fit_class_thresholds(matches, 1, None)[0].val_found == expected_found


def test_prior_keeps_detections_of_low_scoring_model():
    matches = build_matches(([0.004, 0.005], [0.002], 5))
    assert fit_class_thresholds(matches, 1, None)[0].val_found > 0


def test_default_threshold_is_more_stable_than_best_f1():
    rng = np.random.default_rng(0)
    splits = [build_matches(sample_class_scores(rng, 8)) for _ in range(100)]
    fitted = np.array([fit_class_thresholds(split, 1, None)[0].threshold for split in splits])
    best_f1 = np.array([fit_single_threshold(split) for split in splits])
    assert fitted.mean() < best_f1.mean()
    assert fitted.std() < 0.7 * best_f1.std()


@given(st.lists(st.tuples(SCORES, SCORES, st.integers(0, 3)), min_size=1, max_size=3), st.none() | st.floats(0.01, 1))
def test_fitted_thresholds_are_always_valid(class_scores, recall):
    matches = build_matches(
        *((true_scores, false_scores, len(true_scores) + missed) for true_scores, false_scores, missed in class_scores)
    )
    for class_threshold, (true_scores, _, _) in zip(
        fit_class_thresholds(matches, len(class_scores), recall), class_scores, strict=True
    ):
        assert 0 < class_threshold.threshold <= 1
        assert class_threshold.val_found == sum(score >= class_threshold.threshold for score in true_scores)
        assert class_threshold.val_found >= min(len(true_scores), (recall or 0) * class_threshold.val_boxes - 1e-6)


def test_threshold_is_moderate_without_false_positives():
    (class_threshold,) = fit_class_thresholds(build_matches(([0.9] * 10, [], 10)), 1, None)
    assert 0.05 < class_threshold.threshold < 0.5


def test_error_metrics_use_class_thresholds(val):
    class_thresholds = [ClassThreshold(0.35), ClassThreshold(0.04), ClassThreshold(0.5)]
    threshold_metrics = compute_threshold_metrics(replace(val, class_thresholds=class_thresholds))
    first, second, absent = threshold_metrics["per_class"].values()
    assert (first["recall"], first["false_alarms_per_100"]) == pytest.approx((3 / 5, 200 / 9))
    assert (threshold_metrics["recall"], threshold_metrics["photos_with_no_box"]) == (
        4 / 6,
        {"photos": 3, "false_alarms": 2},
    )
    assert second["recall_interval"] == pytest.approx([0.025, 1]), "one true positive gives a wide interval"
    assert (absent["recall"], absent["false_alarms_interval"][1] > 30) == (None, True)
    false_negatives, false_positives = find_detection_errors(replace(val, class_thresholds=class_thresholds))
    assert [item.caption for item in false_negatives + false_positives] == [
        "no match",
        "best score 0.2",
        "score 0.50",
        "score 0.40",
    ]


def test_recall_interval_matches_binomial_width():
    threshold_metrics = compute_threshold_metrics(build_evaluation(*[(0, (TARGET_BOX, 0.9, 0)), (0,)] * 200))
    assert threshold_metrics["recall_interval"] == pytest.approx([0.5 - 0.049, 0.5 + 0.049], abs=0.006)


@pytest.mark.parametrize("image_count", [1, 3, 10, 40])
@pytest.mark.parametrize("concentration", [1, 100])
def test_recall_interval_covers_true_recall(image_count, concentration):
    """Each image has its own recall. At a low `concentration`, its objects are mostly found or missed together."""
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        true_image_indices = np.arange(image_count).repeat(rng.integers(1, 6, image_count))
        image_recalls = rng.beta(0.7 * concentration, 0.3 * concentration, image_count)
        matches = build_matches(([0.5] * len(true_image_indices), [], len(true_image_indices)))._replace(
            is_true_positive=rng.random(len(true_image_indices)) < image_recalls[true_image_indices],
            image_indices=true_image_indices,
            true_image_indices=true_image_indices,
        )
        low, high = compute_recall_interval(matches)
        is_covered.append(low <= 0.7 <= high)
    assert np.mean(is_covered) >= 0.93


def test_false_positive_interval_widens_for_clustered_errors():
    errors = [([100 + 30 * index, 100, 120 + 30 * index, 120], 0.9, 0) for index in range(10)]
    spread, clustered = (
        compute_threshold_metrics(build_evaluation(*rows))["false_alarms_interval"]
        for rows in ([(None, error) for error in errors] + [(None,)] * 90, [(None, *errors)] + [(None,)] * 99)
    )
    assert spread == pytest.approx([4.80, 18.39], abs=0.01), "the exact Poisson interval of 10 events"
    assert clustered == pytest.approx([0.25, 55.72], abs=0.01), "ten times that of one event"


def test_loose_recall_counts_poorly_localized_boxes():
    shifted_box = [10, 0, 30, 20]
    rows = [
        (0, (TARGET_BOX, 0.9, 0)),
        (0, (shifted_box, 0.9, 0)),
        (0, (shifted_box, 0.3, 0)),
        (0, (shifted_box, 0.9, 1)),
    ]
    evaluation = replace(build_evaluation(*rows), class_thresholds=[ClassThreshold(0.5)] * 3)
    threshold_metrics = compute_threshold_metrics(evaluation)
    assert (threshold_metrics["recall"], threshold_metrics["loose_recall"]) == (1 / 4, 2 / 4)
    assert [row["loose_recall"] for row in threshold_metrics["per_class"].values()] == [2 / 4, None, None]


def test_fitted_thresholds_round_trip_through_commands(trained, exports, capsys):
    (class_threshold,) = read_checkpoint(trained / "best.ckpt").metadata.class_thresholds
    assert class_threshold.val_found > 0
    assert list(sa_yolo.load(exports["onnx"]).thresholds.values()) == [class_threshold.threshold]
    run_cli("calibrate", "--ckpt_path", trained / "best.ckpt", "--model.alarm_recall=0.1", "--out=strict")
    strict = sa_yolo.load("strict/calibrated.ckpt")
    (threshold,) = strict.thresholds.values()
    assert threshold > class_threshold.threshold
    scores = [
        score for item in strict.predict([draw_stain_scene(seed)[0] for seed in range(30)]) for score in item.scores
    ]
    assert min(scores) >= threshold

    Path("clean").mkdir()
    Image.new("RGB", (300, 200), "white").save("clean/wall.jpg")
    run_cli("test", "--ckpt_path=strict/calibrated.ckpt", "--data.negatives=clean", "--out=test")
    metrics = json.loads(Path("test/metrics.json").read_text())
    (row,) = metrics["alarms"]["per_class"].values()
    assert (metrics["images"], row["threshold"]) == (22, threshold)
    assert row["recall"] == metrics["recall"] < 0.5
    assert Image.open("test/test_misses.png").height > 300
    assert "0.9" in run_failing_cli(
        capsys, "calibrate", "--ckpt_path", trained / "best.ckpt", "--model.alarm_recall=90"
    )


@pytest.mark.filterwarnings("ignore:.*fitted without tiles")
@pytest.mark.parametrize("tile_size", [None, 256])
def test_evaluation_counts_match_predict(exports, scenes, tile_size):
    tiles = [] if tile_size is None else [f"--data.tile_size={tile_size}"]
    run_cli("test", exports["onnx"], scenes, "--data.keep_leaks=true", "--out=test", *tiles)
    scores = Scores.read("test")
    images = read_dataset(scenes).splits["test"]
    reported = list(sa_yolo.load(exports["onnx"]).predict([item.path for item in images], tile_size=tile_size))
    assert scores.found == match_split(images, reported).is_true_positive.sum() > 0
    assert scores.found + scores.false_alarms == sum(map(len, reported))
