"""Tests of TensorFlow CSV, CreateML and NDJSON, and of what a directory's listing includes."""

import json

import pytest

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    read_contents,
    read_single_image_boxes,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)

CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
CSV_ROWS = "a.jpg,64,48,leak,8,12,24,36\na.jpg,64,48,rust,32,6,56,18\n"
CREATEML_BOXES = [
    {"label": "leak", "coordinates": {"x": 16, "y": 24, "width": 16, "height": 24}},
    {"label": "rust", "coordinates": {"x": 44, "y": 12, "width": 24, "height": 12}},
]
BOX_ROWS = [[0, 0.25, 0.5, 0.25, 0.5], [1, 0.6875, 0.25, 0.375, 0.25]]
POLYGON_ROWS = [[0, 0.125, 0.25, 0.375, 0.25, 0.25, 0.75], [1, 0.5, 0.125, 0.875, 0.125, 0.875, 0.375]]


def make_ndjson(annotations, split="val", file="a.jpg"):
    header = {"type": "dataset", "task": "detect", "class_names": {"0": "leak", "1": "rust"}}
    image = {"type": "image", "file": file, "split": split, "annotations": annotations}
    return f"{json.dumps(header)}\r\n{json.dumps(image)}\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("_annotations.csv", CSV_HEADER + "\n" + CSV_ROWS),
        ("labels.csv", "\ufeffSurvey 3\n" + (CSV_HEADER + CSV_ROWS).replace(",", ";").replace(";8;", ";8,0;")),
        (
            "labels.csv",
            "Label,X_min,X_max,Y_min,Y_max,Image\nleak,.125,.375,.25,.75,a.jpg\nrust,.5,.875,.125,.375,a.jpg",
        ),
        ("_annotations.createml.json", [{"image": "a.jpg", "annotations": CREATEML_BOXES}]),
        ("a.json", [{"imagefilename": "a.jpg", "annotation": CREATEML_BOXES}]),
        ("export.ndjson", make_ndjson({"boxes": BOX_ROWS})),
        ("export.ndjson", make_ndjson({"segments": POLYGON_ROWS, "boxes": BOX_ROWS})),
        ("export.jsonl", make_ndjson({"pose": [[*row, 0.5, 0.5, 2] for row in BOX_ROWS]})),
    ],
)
def test_index_file_is_detected_and_read(name, content):
    write_image("valid/a.jpg")
    path = write_file(f"valid/{name}", content)
    assert read_contents() == ({"valid/a.jpg": BOXES}, "")
    assert read_splits() == {"val": ["a"]}
    assert read_contents(path) == ({"a.jpg": BOXES}, "")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", CSV_HEADER + "a.jpg,64,48,leak,8,12,24\n", "line 2: 'ymax' is missing"),
        ("labels.csv", CSV_HEADER + 'a.jpg,64,48,leak,8,12,"1,024",36\n', "thousands"),
        ("labels.csv", CSV_HEADER + "a.jpg,640,480,leak,8,12,24,36\n", "declares the size 640x480"),
        ("labels.json", [{"image": "a.jpg", "annotations": [{"label": "leak"}]}], "'coordinates' is missing"),
        ("export.ndjson", make_ndjson({"boxes": BOX_ROWS}, file="remote.jpg"), "never downloaded"),
        ("export.ndjson", make_ndjson({"classification": [0]}), "export a detection dataset"),
        ("export.ndjson", make_ndjson({"boxes": BOX_ROWS})[:-9], "line 2: not valid JSON"),
    ],
)
def test_invalid_index_file_is_rejected_with_cause(name, content, message):
    write_image("a.jpg")
    write_file(name, content)
    with pytest.raises(UserError, match=message):
        read_dataset("set")


def test_ndjson_resolves_equal_names_by_split():
    write_image("images/train/a.jpg")
    write_image("images/val/a.jpg")
    write_file("export.ndjson", make_ndjson({"boxes": BOX_ROWS}))
    assert read_contents()[0] == {"images/val/a.jpg": BOXES}


def test_converted_csv_does_not_conflict_with_its_source():
    write_single_image_dataset("voc")
    write_file("labels.csv", CSV_HEADER + CSV_ROWS)
    assert read_dataset("set").format == "voc"


@pytest.mark.parametrize("name", ["#recycle", "#snapshot/daily", "@Recycle", "@Recently-Snapshot", "$Recycle.Bin"])
def test_nas_system_directory_is_skipped(name):
    label_path = write_single_image_dataset("voc")
    write_image(f"{name}/b.jpg")
    write_file(f"{name}/b.xml", label_path.read_bytes())
    assert read_single_image_boxes() == (BOXES, "")


def test_directory_without_labels_suggests_review():
    write_image("a.jpg")
    with pytest.raises(UserError, match=r"`sa-yolo review .*set`"):
        read_dataset("set")
