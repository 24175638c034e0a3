"""Polygons in the review store, and in the datasets and exports that are built from it."""

import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import compute_polygon_area
from sa_yolo.data.formats import read_dataset
from sa_yolo.review.dataset_export import DatasetExportJob
from sa_yolo.review.session import BoxEdit
from sa_yolo.storage.review_store import read_decisions
from tests.inspection.support import read_rows
from tests.review.support import FRAME, create_polygon_results, decide_box, draw_box, mark_checked, open_session
from tests.segmentation.support import write_stain_dataset

FRAME_AREA = 100 * 100 - 20 * 20
TRIANGLE = [[[40, 60], [140, 60], [40, 160]]]


def read_areas(path, image_index=0):
    return sorted(np.nan_to_num(read_dataset(path).images[image_index].instances.area_px).tolist())


@pytest.mark.parametrize(
    ("changes", "expected_area", "expected_author"),
    [
        pytest.param({}, FRAME_AREA, "model", id="accepted"),
        pytest.param({"class_name": "rust"}, FRAME_AREA, "model", id="relabelled"),
        pytest.param({"xyxy": (50, 70, 150, 170)}, FRAME_AREA, "person", id="moved"),
        pytest.param({"xyxy": (40, 60, 90, 160)}, FRAME_AREA / 2, "person", id="resized"),
        pytest.param({"polygons": TRIANGLE}, 5000, "person", id="edited"),
        pytest.param({"polygons": TRIANGLE, "polygons_made_by": "model"}, 5000, "model", id="segmented"),
        pytest.param({"polygons": []}, 0, None, id="removed"),
    ],
)
def test_detected_polygon_reaches_training(changes, expected_area, expected_author):
    with open_session(create_polygon_results()) as session:
        decide_box(session, 0, 0, **changes)
        decide_box(session, 0, 0, note="a later edit")
        mark_checked(session, 0)
    with open_session("found") as session:
        (box,) = session.list_boxes(session.dataset.images[0])
    assert box.polygons_made_by == expected_author
    assert read_areas("found") == [pytest.approx(expected_area)]
    if expected_area:
        assert (*np.min(box.polygons[0], 0), *np.max(box.polygons[0], 0)) == box.xyxy


@pytest.mark.parametrize(
    ("changes", "expected_area"),
    [
        ({}, 1800),
        ({"class_name": "rust"}, 1800),
        ({"xyxy": (200, 30, 230, 90)}, 900),
        ({"polygons": [[[200, 30], [260, 30], [200, 40]]]}, 300),
        ({"polygons": []}, 0),
    ],
)
def test_corrected_label_polygon_reaches_training(changes, expected_area):
    with open_session(write_stain_dataset(Path("data")), out=Path("corrections")) as session:
        decide_box(session, 1, 0, **changes)
    assert read_areas("corrections", 1) == pytest.approx([0, 0, expected_area])


def test_reviewed_polygons_reach_report():
    with open_session(create_polygon_results()) as session:
        decide_box(session, 0, 0, polygons=TRIANGLE)
        drawn = BoxEdit("drawn 1", 0, "accepted", "rust", (40, 60, 140, 160), polygons=FRAME)
        session.apply_edits(session.dataset.images[1], [drawn])
    sa_yolo.report("found", "report")
    areas = {row["class"]: float(row["area_px"]) for row in read_rows("report/findings.csv")}
    assert areas == {"crack": 5000, "rust": FRAME_AREA}


@pytest.mark.parametrize("polygons", [[[[40, 60], [150, 60], [40, 160]]], [[[40, 60], [50, 70], [60, 80]]]])
def test_session_rejects_polygon_outside_box_or_without_area(polygons):
    with open_session(create_polygon_results()) as session, pytest.raises(UserError, match="positive area inside"):
        decide_box(session, 0, 0, polygons=polygons)


@pytest.mark.parametrize("format", ["yolo", "coco", "cvat", "label-studio"])
def test_export_keeps_holes_and_plain_boxes(format):
    with open_session(create_polygon_results()) as session:
        draw_box(session, 0, "rust", (200, 30, 260, 90))
        mark_checked(session, 0 if format in ("yolo", "coco") else 1)
        DatasetExportJob(session, format).write_export(Path("out"))
    if format == "cvat":
        zipfile.ZipFile("out/annotations.zip").extractall("out")
    if format == "label-studio":  # as when a user submits the task unchanged
        tasks = json.loads(Path("out/tasks.json").read_text())
        Path("out/tasks.json").write_text(json.dumps([task | {"annotations": task["predictions"]} for task in tasks]))
    assert read_areas("out") == pytest.approx([0, FRAME_AREA], rel=1e-3)


def test_store_migrates_format_version_2():
    with open_session(create_polygon_results()) as session:
        decide_box(session, 0, 0, xyxy=(50, 70, 150, 170), note="kept")
    path = Path("found/review.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.executescript("DROP TABLE box_polygons; PRAGMA user_version = 2")
    content = path.read_bytes()
    (review,) = read_decisions(Path("found")).values()
    (box,) = review.boxes.values()
    assert (box.note, box.resolve_polygons(FRAME), path.read_bytes()) == ("kept", None, content)
    with open_session("found") as session:
        assert session.list_boxes(session.dataset.images[0]) == [box]
        decide_box(session, 0, 0, polygons=[[[50, 70], [150, 70], [50, 170]]])
        (box,) = session.list_boxes(session.dataset.images[0])
    assert compute_polygon_area(box.parse_polygons()) == 5000
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
