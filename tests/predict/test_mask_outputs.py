"""Polygons in the outputs of a predict job."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import deserialize_polygons
from sa_yolo.data.formats import read_dataset
from sa_yolo.inference.detector import Detector
from sa_yolo.inference.records import read_detections
from sa_yolo.predict import job
from sa_yolo.predict.settings import PredictionSettings
from tests.inference.mask_oracle import OracleRuntime, compute_mask_iou, create_ring_mask, paint_region
from tests.predict.test_resume import interrupt_after, read_output_files
from tests.support import write_video

RING = create_ring_mask(256, 192)
SQUARE = [[0, 0], [4, 0], [4, 4], [0, 4]]


@pytest.fixture
def create_job(monkeypatch):
    """Return a factory of jobs that run the oracle on an image and a video."""
    monkeypatch.setattr(job, "load", lambda *_: Detector(OracleRuntime()))
    Path("model.onnx").touch()
    Image.fromarray(paint_region(RING)).save("a.png")
    write_video("b.mp4", [paint_region(RING)] * 4)
    return lambda **options: job.PredictionJob(
        Path("model.onnx"), ["a.png", "b.mp4"], PredictionSettings(Path("out"), batch_size=1, **options)
    )


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("skip_frames", [False, True])
def test_predict_writes_polygons_and_areas(create_job, skip_frames):
    create_job(skip_frames=skip_frames).execute()
    boxes = [box for image in read_detections(Path("out/detections.json"))["images"] for box in image["boxes"]]
    assert len(boxes) == 5
    for box, row in zip(boxes, read_csv_rows("out/detections.csv"), strict=True):
        assert compute_mask_iou(deserialize_polygons(box["polygons"]), RING) > 0.95
        assert float(row["area_px"]) == box["area_px"] == pytest.approx(RING.sum(), rel=0.03)
    assert np.asarray(Image.open("out/pictures/a.jpg"))[120, 50, 1] > 10


@pytest.mark.parametrize("is_provisional", [False, True])
def test_findings_have_area_of_image_and_track(create_job, monkeypatch, is_provisional):
    if is_provisional:
        monkeypatch.setattr(job.builder, "write_report", lambda *_: None)
    create_job().execute()
    areas = [float(row["area_px"]) for row in read_csv_rows("out/findings.csv")]
    assert len(areas) >= 1 + is_provisional  # the report may join the image and the video
    assert areas == pytest.approx([RING.sum()] * len(areas), rel=0.03)


def test_yolo_labels_read_back_as_polygons(create_job):
    create_job(labels="yolo", findings=False).execute()
    shutil.copy("a.png", "out/labels")
    images = [image for split in read_dataset(Path("out/labels")).splits.values() for image in split]
    assert len(images) == 5
    for image in images:
        assert compute_mask_iou(image.instances.polygons[0], RING) > 0.95


def test_resume_restores_polygons_exactly(create_job):
    create_job(labels="yolo").execute()
    expected_files = read_output_files()
    Path("out").rename("uninterrupted")
    interrupt_after(create_job(labels="yolo"), 3)
    create_job(labels="yolo").execute()
    assert read_output_files() == expected_files


def read_stored_box(**keys):
    image = {"path": "a.jpg", "width": 9, "height": 9, "boxes": [{"class": "oil", "xyxy": [0, 0, 4, 4], **keys}]}
    Path("stored.json").write_text(json.dumps({"format_version": 2, "images": [image]}))
    return read_detections(Path("stored.json"))["images"][0]["boxes"][0]


@pytest.mark.parametrize(("polygons", "expected_area"), [([SQUARE], 16), ([], None), (None, None)])
def test_read_detections_completes_area(polygons, expected_area):
    box = read_stored_box(polygons=polygons)
    assert (box.get("area_px"), "polygons" in box) == (expected_area, expected_area is not None)


@pytest.mark.parametrize("polygons", [SQUARE, [SQUARE[:2]], "ring", 3, [[*SQUARE, [float("nan"), 0]]]])
def test_read_detections_rejects_malformed_polygons(polygons):
    with pytest.raises(UserError, match=r"stored\.json.*damaged"):
        read_stored_box(polygons=polygons)
