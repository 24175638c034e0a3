"""The accuracy benchmarks, at tiny sizes."""

import csv
import math
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import sa_yolo
from benchmarks.accuracy import comparison, defects, detr, overfit
from benchmarks.accuracy.budget import (
    ComparisonSession,
    DeadlineExceededError,
    FinishedRun,
    TrainingBudget,
    read_training_cost,
)
from benchmarks.accuracy.study_runs import EpochRecorder
from benchmarks.harness import baseline, inputs
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.synthetic import write_scenes
from sa_yolo.evaluation.matching import match_split
from tests import support


@pytest.fixture
def dataset():
    write_scenes(Path("scenes"), 10)
    return read_dataset(Path("scenes"))


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_copy_as_yolo_preserves_boxes_under_image_index(dataset):
    inputs.copy_as_yolo(dataset, Path("copy"))
    copy = read_dataset(Path("copy"))
    assert copy.class_names == dataset.class_names
    for split, images in dataset.splits.items():
        assert len(copy.splits[split]) == len(images)
        for image in copy.splits[split]:
            original = images[int(image.path.stem)]
            assert image.path.read_bytes() == original.path.read_bytes()
            np.testing.assert_allclose(image.instances.boxes, original.instances.boxes, atol=1e-3)


def test_evaluate_run_matches_detections_by_image_index(dataset):
    def compute_map50_95(shift):
        detections = {str(index + shift): image.instances for index, image in enumerate(dataset.splits["train"])}
        run = FinishedRun(ULTRALYTICS, "any", 0, Path(), detections)
        return comparison.evaluate_run(run, dataset, "train", TrainingBudget(64, 4, 2))["mAP50-95"]

    assert compute_map50_95(shift=0) == 1
    assert compute_map50_95(shift=1) < 0.3


def test_build_tables_compares_speed_only_on_one_device():
    runs = [
        (SA_YOLO, "a", 0, 0.5, 10.0),
        (SA_YOLO, "a", 1, 0.7, 30.0),
        (ULTRALYTICS, "b", 0, 0.3, 50.0),
        (ULTRALYTICS, "c", 0, 0.4, 90.0),
    ]
    columns = ("side", "model", "seed", "mAP50", "seconds")
    rows = [dict(zip(columns, run, strict=True), trained_on="one", split="test") for run in runs]
    overview, leads = comparison.build_tables(rows).values()
    assert overview[0]["mAP50"] == "0.600 ± 0.141"
    assert leads == [{"model": "a", "points of mAP50": "+20.0", "speed": 2.5}]
    rows[0]["trained_on"] = "another"
    _, (lead,) = comparison.build_tables(rows).values()
    assert "speed" not in lead


def test_prepare_directory_rejects_changed_conditions(dataset):
    comparison.prepare_directory(Path("out"), dataset, TrainingBudget(64, 4, 2))
    with pytest.raises(UserError, match="another epochs"):
        comparison.prepare_directory(Path("out"), dataset, TrainingBudget(64, 4, 3))
    dataset.splits["train"].pop()
    with pytest.raises(UserError, match="another data"):
        comparison.prepare_directory(Path("out"), dataset, TrainingBudget(64, 4, 2))


def test_epoch_recorder_times_only_complete_runs(dataset):
    class ExpiringEpochRecorder(EpochRecorder):
        def on_train_epoch_end(self, *_):
            self.session = ComparisonSession(time.time(), jobs=1)

    budget = TrainingBudget(64, 8, 2)
    no_deadline = ComparisonSession(math.inf, jobs=1)
    settings = {"arch": "yolo11n", "pretrained": "none", "image_size": 64, "repeats": 1, "epochs": 2}
    with pytest.raises(DeadlineExceededError):
        sa_yolo.fit("scenes", out="run", callbacks=[ExpiringEpochRecorder(no_deadline)], **settings)
    assert math.isnan(read_training_cost(Path("run"), budget)["seconds"])
    run = sa_yolo.fit(resume="run/last.ckpt", callbacks=[EpochRecorder(no_deadline)])
    assert [row["epoch"] for row in run.history] == [1, 2]
    assert read_training_cost(Path("run"), budget)["seconds"] > 0


@pytest.mark.parametrize("side", [SA_YOLO, ULTRALYTICS])
def test_comparison_resumes_after_deadline(dataset, side):
    if side == ULTRALYTICS and not baseline.is_installed():
        pytest.skip(baseline.MISSING_MESSAGE)
    models = ["--peers"] if side == SA_YOLO else ["--ours", "--peers", "yolo11n-stepping"]
    arguments = ["scenes", "--out=out", "--seeds=1", "--epochs=1", "--image-size=64", *models]
    assert comparison.main(["--minutes=0", *arguments]) == comparison.UNFINISHED
    assert not Path("out/accuracy.csv").exists()
    assert comparison.main(arguments) == 0
    (row,) = read_rows("out/accuracy.csv")
    assert row["side"] == side
    assert 0 <= float(row["mAP50"]) <= 1
    assert float(row["seconds"]) > 0
    assert comparison.main(arguments) == 0
    assert read_rows("out/accuracy.csv") == [row]  # nothing was trained again


def test_overfit_prints_score_per_family(capsys):
    overfit.main(["yolo11n", "--steps=1", "--size=64"])
    name, _, score = capsys.readouterr().out.split()
    assert name == "yolo11n:"
    assert float(score) < 0.5  # one step is too few to learn; tests/models/test_families.py has runs that learn


def test_recall_is_measured_at_false_positive_limit():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(8)]
    ground_truth = support.build_labelled_image(boxes[:4], [1, 1, 2, 2])
    # A false positive of the equipment class, and then TP, FP, TP, FP and TP of the defect classes.
    detections = support.build_detections(
        [boxes[n] for n in (7, 0, 5, 2, 6, 1)], [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], [0, 1, 2, 2, 1, 1]
    )
    outcomes = match_split([ground_truth], [detections])
    assert [defects.compute_recall_at(outcomes, [1, 2], allowed) for allowed in (0, 1, 1.9, 2)] == [
        0.25,
        0.5,
        0.5,
        0.75,
    ]


def test_defects_map50_matches_validation(trained, demo_scenes, capsys):
    defects.main([str(demo_scenes), str(trained), "--split", "val"])
    map50 = float(capsys.readouterr().out.splitlines()[-1].removeprefix(str(trained)).split()[0])
    best = max(float(row["val/map50"]) for row in read_rows(trained / "metrics.csv"))
    assert map50 == pytest.approx(best, abs=0.05)


def test_detr_targets_are_normalized_cxcywh(dataset):
    batch = next(detr.iterate_batches(dataset.splits["train"], ImageCache(128), seed=0))
    frame_size = torch.tensor(batch.images.shape[:1:-1])
    for target, boxes, labels in zip(detr.convert_targets(batch, "cpu"), batch.boxes, batch.labels, strict=True):
        centres, sizes = (target["boxes"].view(-1, 2, 2) * frame_size).unbind(1)
        torch.testing.assert_close(torch.cat([centres - sizes / 2, centres + sizes / 2], 1), boxes[labels >= 0])
