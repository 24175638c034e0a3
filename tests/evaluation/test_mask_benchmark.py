from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy import masks, masks_baseline
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.synthetic import write_scenes
from sa_yolo.evaluation.masks import encode_rle


def test_convert_predictions_restores_masks_by_image_index():
    write_scenes(Path("scenes"), 3, with_polygons=True)
    image = read_dataset("scenes").images[0]
    segmentation = encode_rle(image.instances.polygons[0], image)
    record = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "segmentation": segmentation}
    empty_record = record | {"score": 0.2, "segmentation": encode_rle(None, image)}
    first, second = masks_baseline.convert_predictions([empty_record, record | {"score": 0.5}], 2)
    assert not len(first)
    assert second.to_table()[0].tolist() == [1, 2, 4, 6, 0.5, 0]
    assert second.area_px == pytest.approx([image.instances.area_px[0], np.nan], rel=0.01, nan_ok=True)


def test_train_within_budget_plans_epochs_from_probe(monkeypatch):
    calls = []

    def run_in_worker(function, arguments, variables):
        calls.append(arguments["settings"])
        Path(arguments["settings"]["name"]).mkdir()
        epoch_count = arguments["stop_epoch"] or arguments["settings"]["epochs"]
        return {"iterations": [{"cpu_seconds": 9}] + [{"cpu_seconds": 5}] * (epoch_count - 1)}

    monkeypatch.setattr(masks_baseline, "run_in_worker", run_in_worker)
    for name in ("first", "second", "first"):
        cost = masks_baseline.train_within_budget("any-seg", Path(), Path(name), 100, {"imgsz": 64, "batch": 4})
        assert cost == {"epochs": 20, "CPU seconds": 104}
    assert [(settings["name"], settings["nbs"]) for settings in calls] == [("probe", 4), ("first", 4), ("second", 4)]


def test_main_summarizes_runs_without_masks(trained, capsys):
    write_scenes(Path("scenes"), 3, with_polygons=True)
    masks.main(["scenes", "--runs", "boxes", str(trained), str(trained), "--out=out"])
    header, row = capsys.readouterr().out.partition("On the test split\n")[2].splitlines()[:2]
    assert header.split() == ["model", "runs", "box", "mAP50", "recall"]
    assert row.split()[:2] == ["boxes", "2"]
    assert row.endswith("± 0.000")
