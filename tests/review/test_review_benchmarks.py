"""The two benchmarks of `review`, at tiny sizes."""

import csv
import os
import shutil
from pathlib import Path

import pytest

from benchmarks.accuracy import labelling
from benchmarks.speed import reviewing


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_labelling_benchmark_evaluates_both_orders(trained, scenes):
    sizes = ["--photos=6", "--pool=8", "--seeds=0", "--steps=1", "--image-size=128", "--batch-size=6"]
    labelling.main([str(scenes), "--model", str(trained / "best.ckpt"), *sizes, "--out=out"])
    rows = read_csv_rows("out/labelling.csv")
    assert [(row["order"], row["photos"]) for row in rows] == [("label next", "6"), ("random", "6")]
    assert all(float(row["mAP50"]) > 0 for row in rows)
    assert Path("out/labelling.png").exists()


def test_labelling_summary_pairs_seeds():
    scores = {"label next": (0.5, 0.2), "random": (0.4, 0.3)}
    rows = [
        {"order": order, "photos": 9, "mAP50": score} for order, seed_scores in scores.items() for score in seed_scores
    ]
    (row,) = labelling.summarize_orders(rows)
    assert (row["label next"], row["least lead"], row["most lead"]) == pytest.approx((0.35, -0.1, 0.1))


def test_reviewing_benchmark_reports_latency(monkeypatch):
    if not (shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    monkeypatch.setenv("PYTHONPATH", str(Path(reviewing.__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(reviewing, "PAUSES", (0.0,))
    reviewing.main(["--tiny", "--out=out"])
    assert [float(row["median ms"]) > 0 for row in read_csv_rows("out/reviewing.csv")] == [True, True]
