import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import sa_yolo
from benchmarks.monitor.memory import measure_memory
from benchmarks.monitor.simulation import create_background
from benchmarks.monitor.uploads import THRESHOLD_MODEL, iterate_cycle, read_events, write_upload
from sa_yolo.io.images import decode_image
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.runner import run_watch
from sa_yolo.monitor.tracking.frames import encode_jpeg

CONFIG = WatchConfig(Path(), Path("out"), (CameraConfig("yard", Path("uploads")),), once=True)


def test_one_run_per_image_gives_the_events_of_one_long_run():
    for index, content in enumerate(iterate_cycle(create_background(160, 120, 0), (1, 3, 3, 3, 3), 0)):
        write_upload(Path("uploads"), index, content)
        run_watch(CONFIG, THRESHOLD_MODEL)
    run_watch(replace(CONFIG, out=Path("long")), THRESHOLD_MODEL)
    events = read_events(CONFIG.out)
    assert [event["type"] for event in events] == ["defect.new", "defect.grown", "defect.cleared", "camera.unusable"]
    assert events == read_events(Path("long"))


def test_export_raises_the_detections_of_predict(exports, demo_scenes):
    scene = decode_image(min((demo_scenes / "images/val").rglob("*.jpg")))
    for index in range(3):
        noise = np.random.default_rng(index).integers(0, 3, scene.shape, np.uint8)
        path = write_upload(Path("uploads"), index, encode_jpeg(cv2.add(scene, noise)))
    run_watch(replace(CONFIG, model=exports["onnx"]))
    (prediction,) = sa_yolo.load(exports["onnx"]).predict(decode_image(path))
    boxes = [event["xyxy"] for event in read_events(CONFIG.out)]
    assert boxes
    assert all(np.abs(prediction.boxes - box).max(axis=1).min() == pytest.approx(0, abs=0.01) for box in boxes)


def test_sigterm_stops_a_continuous_run(tmp_path):
    assert [row["images"] for row in measure_memory(tmp_path, (2, 4))] == [2, 4]


def test_sigkill_loses_and_changes_no_event(tmp_path):
    code = "import sys, pathlib, cv2; cv2.setNumThreads(1); from benchmarks.monitor.kills import measure_kills as m; "
    code += "print(json.dumps(m(pathlib.Path(sys.argv[1]), 4)))"
    command = [sys.executable, "-c", f"import json; {code}", tmp_path]  # this process has threads, so it cannot fork
    row = json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True).stdout)
    assert (row["kills"], row["lost"], row["changed"], row["missing_evidence"]) == (4, 0, 0, 0)
    assert row["expected_events"] >= 8
