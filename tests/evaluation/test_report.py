import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation import plots
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.evaluation.report import EvaluationContext, count_capped_images, list_evaluation_files, write_scores
from sa_yolo.evaluation.scores import LEAKAGE_NOTE, Scores, get_class_thresholds
from tests.support import build_detections, build_labelled_image

VERSION_1 = Path(__file__).parent / "version_1"


def create_box_row(count, step=10):
    return [[step * index, 0, step * index + 8, 8] for index in range(count)]


def test_write_scores_marks_leakage_in_every_output(monkeypatch):
    Image.new("RGB", (64, 48)).save("a.jpg")
    images = [build_labelled_image(create_box_row(4), [0] * 4, (64, 48), Path("a.jpg").absolute())]
    evaluation = evaluate_detections(
        images, [build_detections(create_box_row(3), [0.9, 0.8, 0.7], [0] * 3)], ["leak"], [ClassThreshold(0.5)]
    )
    titles = []
    append_note = plots._append_note
    monkeypatch.setattr(plots, "_append_note", lambda *arguments: titles.append(append_note(*arguments)) or titles[-1])
    context = EvaluationContext("test", 9.0, "CPU", "32-true", 64, 1, 1, keep_leaks=True, max_detections=3)
    Path("out").mkdir()
    scores = write_scores(
        Path("out"), evaluation, DetectionDataset(Path.cwd(), "yolo", ["leak"], {}, [], Path()), context
    )

    expected_files = {name for name in list_evaluation_files("test") if "mask" not in name}
    assert {path.name for path in Path("out").iterdir()} == expected_files
    assert Scores.read("out") == scores
    assert get_class_thresholds(scores.as_dict()) == [ClassThreshold(0.5)]
    assert (scores.recall, scores.per_class["leak"]["found"], scores.capped_images) == (0.75, 3, 1)
    assert "cap of 3 boxes" in str(scores)
    assert len(titles) == 6, "two plots, two samples, a false negative, and the empty false positive grid"
    for text in (*titles, str(scores), Path("out/coco_ground_truth.json").read_text()):
        assert LEAKAGE_NOTE in text.lower()


def test_count_capped_ignores_harmless_truncation():
    def count_truncated(labels, lowest_score, tile_size=None):
        detections = build_detections(create_box_row(20), np.linspace(0.9, lowest_score, 20), [0] * 20)
        labelled = build_labelled_image(create_box_row(labels), [0] * labels, (300, 64))
        return count_capped_images(
            evaluate_detections([labelled], [detections], ["a"], [ClassThreshold(0.5)]), 20, tile_size
        )

    assert count_truncated(labels=5, lowest_score=0.6) == 1
    assert count_truncated(labels=5, lowest_score=0.01) == 0
    assert count_truncated(labels=25, lowest_score=0.01) == 1
    assert count_truncated(labels=25, lowest_score=0.6, tile_size=64) == 0, "the limit applies per tile"


def test_scores_read_handles_format_versions():
    stored = json.loads((VERSION_1 / "metrics.json").read_text())
    scores = Scores.read(VERSION_1)
    assert stored.items() <= scores.as_dict().items()
    assert (scores.format_version, scores.class_mean["recall"]) == (1, stored["recall"])
    assert "earlier release" in str(scores)
    assert get_class_thresholds(scores.as_dict()) == [ClassThreshold(stored["confidence"])]
    earliest = {key: value for key, value in stored.items() if key not in ("alarms", "tile_size")}
    Path("metrics.json").write_text(json.dumps(earliest))
    assert f"{stored['map50']:.3f}" in str(Scores.read("."))

    with pytest.raises(UserError, match="missing or damaged"):
        Scores.read("absent")
    Path("metrics.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Scores.read(".")
