"""Tests of Label Studio's exports."""

import base64
import io
import math

import numpy as np
import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_label_studio_json,
    make_label_studio_result,
    make_label_studio_task,
    make_yolo_rows,
    read_contents,
    read_single_image_boxes,
    write_file,
    write_image,
)

QUARTER = {"x": 25, "y": 25, "width": 25, "height": 25}
QUARTER_BOX = (16, 12, 32, 24)


def write_export(*tasks):
    write_file("project-1-at-2024.json", list(tasks))


def make_bitmask_url():
    pixels = np.zeros((48, 64, 4), np.uint8)
    pixels[12:24, 16:32, 3] = 255
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("value", "box"),
    [
        # A box rotates about its first corner, in pixel space, although the x and y percentages have different scales.
        (QUARTER | {"rotation": 90}, (4, 12, 16, 28)),
        (QUARTER | {"rotation": math.degrees(math.atan2(3, 4))}, (8.8, 12, 28.8, 31.2)),
        ({"points": [[25, 25], [50, 30], [30, 50]]}, QUARTER_BOX),
        ({"x": 50, "y": 50, "radiusX": 25, "radiusY": 12.5, "rotation": 90}, (26, 8, 38, 40)),
        ({"imageDataURL": make_bitmask_url()}, QUARTER_BOX),
    ],
)
@pytest.mark.parametrize("is_json_min", [False, True])
def test_reader_parses_each_shape_type(value, box, is_json_min):
    write_image("a.jpg")
    value = value | {"anylabels": ["leak"]}
    json_min_task = {
        "id": 1,
        "photo": "s3://bucket/a.jpg",
        "tag": [value | {"original_width": 64, "original_height": 48}],
    }
    write_export(json_min_task if is_json_min else make_label_studio_task([make_label_studio_result(value)]))
    assert read_single_image_boxes() == ([("leak", *box)], "")


def test_results_with_same_id_form_one_region():
    write_image("a.jpg")
    results = [
        make_label_studio_result(QUARTER, id="one"),
        make_label_studio_result(QUARTER | {"labels": ["leak", "rust"]}, id="one"),
        make_label_studio_result(QUARTER | {"choices": ["severe"]}, id="one"),
        make_label_studio_result({"x": 5, "y": 5, "width": 1, "keypointlabels": ["bolt"]}, id="two"),
        {"id": "three", "from_name": "weather", "value": {"choices": ["sunny"]}},
        {"type": "relation", "from_id": "one", "to_id": "two"},
    ]
    write_export(make_label_studio_task(results))
    boxes, problems = read_single_image_boxes()
    assert boxes == [("leak", *QUARTER_BOX), ("rust", *QUARTER_BOX)]
    assert problems.endswith("region 2: left out, because its shape type has no bounding box (point)")


def test_reader_uses_best_submitted_annotation():
    def make_annotation(name, day, **extra_fields):
        return {
            "result": [make_label_studio_result(QUARTER | {"labels": [name]})],
            "updated_at": f"2024-05-{day}",
            **extra_fields,
        }

    annotations_by_image = {
        "latest": [
            make_annotation("new", 20),
            make_annotation("old", 10),
            make_annotation("skipped", 30, was_cancelled=True),
        ],
        "truth": [make_annotation("true", 10, ground_truth=True), make_annotation("new", 20)],
        "clean": [{"result": []}],
        "skipped": [make_annotation("skipped", 10, was_cancelled=True)],
        "untouched": [],
    }
    for name in annotations_by_image:
        write_image(f"{name}.jpg")
    predictions = [make_annotation("guess", 10)]
    write_export(
        *(
            {"data": {"image": f"{name}.jpg"}, "annotations": annotations, "predictions": predictions}
            for name, annotations in annotations_by_image.items()
        )
    )
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {
        "clean.jpg": [],
        "latest.jpg": [("new", *QUARTER_BOX)],
        "truth.jpg": [("true", *QUARTER_BOX)],
    }
    assert [problems.count(fragment) for fragment in ("more than once", "not labelled yet")] == [2, 2]


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/upload/3/0a1b2c3d-pole_7_1.JPG", "photos/pole 7 (1).JPG"),
        ("/data/local-files/?d=site%20A/%E6%BC%8F%E6%B2%B9.jpg", "site A/漏油.jpg"),
        ("https://example.org/files/7", "7.jpg"),
        ("https://example.org/b/pole%207.jpg?signature=a.png", "images/0a1b2c3d__pole%207.jpg"),
    ],
)
def test_upload_url_matches_original_file(url, file):
    write_image(file)
    write_export(make_label_studio_task([], url))
    assert read_contents() == ({file: []}, "")


def test_two_uploads_matching_one_image_are_rejected():
    write_image("a.jpg")
    values = {"0a1b2c3d": QUARTER | {"labels": ["leak"]}, "9f8e7d6c": QUARTER | {"labels": ["rust"]}}
    write_export(
        *(
            make_label_studio_task([make_label_studio_result(value)], f"/data/upload/1/{key}-a.jpg")
            for key, value in values.items()
        )
    )
    with pytest.raises(UserError, match="seem to be of two images"):
        read_dataset("set")


def test_percentages_allow_resizing_but_not_cropping():
    write_export(*make_label_studio_json())
    write_image("a.jpg", size=(128, 96))
    assert read_single_image_boxes() == ([("leak", 16, 24, 48, 72), ("rust", 64, 12, 112, 36)], "")
    write_image("a.jpg", size=(64, 64))
    with pytest.raises(UserError, match="64x48"):
        read_dataset("set")


def test_yolo_class_indices_follow_notes_json():
    write_image("photos/pole 7.jpg")
    write_file("labels/0a1b2c3d-pole_7.txt", make_yolo_rows())
    write_file("classes.txt", "rust\nleak\n")
    write_file("notes.json", {"categories": [{"id": 1, "name": "rust"}, {"id": 0, "name": "leak"}], "info": {}})
    assert read_single_image_boxes() == (BOXES, "")
    write_file("data.yaml", "train: photos\nnames: [rust, leak]\n")
    with pytest.raises(UserError, match=r"differently from notes\.json"):
        read_dataset("set")


def test_coco_export_size_is_corrected_for_exif_orientation():
    write_image("images/a.jpg", orientation=6)  # stored as 64x48, and shown as 48x64
    content = make_coco_json([("leak", 8, 12, 24, 60), ("rust", 0, 0, 32, 24)], file_name="images\\a.jpg")
    content["annotations"][1]["segmentation"] = [[0, 0, 32, 0, 0, 24]]  # to the middle of each side
    content["images"].append(content["images"][0] | {"id": 43})  # an earlier annotation of the same task
    write_file("result.json", content | {"info": {"contributor": "Label Studio"}})
    assert read_single_image_boxes()[0] == [("leak", 8, 12, 24, 60), ("rust", 0, 0, 24, 32)]
