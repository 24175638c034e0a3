"""Tests of VGG Image Annotator's exports."""

import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest

from sa_yolo import UserError
from sa_yolo.data import split_files
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_via_image,
    read_contents,
    read_polygon_areas,
    read_single_image_boxes,
    write_file,
    write_image,
    write_single_image_dataset,
)

RECT = {"name": "rect", "x": 8, "y": 12, "width": 16, "height": 24}
SHAPES = [
    RECT,
    {"name": "circle", "cx": 30, "cy": 20, "r": 5.5},
    {"name": "ellipse", "cx": 30, "cy": 24, "rx": 20, "ry": 5, "theta": math.pi / 2},
    {"name": "polygon", "all_points_x": [1, 9, 5], "all_points_y": [2, 4, 30]},
    {"name": "point", "cx": 1, "cy": 1},
]
CORNERS = [(8, 12, 24, 36), (24.5, 14.5, 35.5, 25.5), (25, 4, 35, 44), (1, 2, 9, 30)]
DIAMOND = [[20, 10], [30, 20], [20, 30], [10, 20]]


def write_via_json(images):
    write_file("via_export_json.json", images)


def write_via_v1(images):
    for image_entry in images.values():
        image_entry["regions"] = dict(enumerate(image_entry["regions"]))
    write_file("via_region_data.json", images)


def write_via_project(images):
    write_file("project.json", {"_via_settings": {}, "_via_img_metadata": images, "_via_attributes": {"region": {}}})


def write_via_csv(images, delimiter=","):
    rows = csv.writer(text := io.StringIO(), delimiter=delimiter)
    rows.writerow(["#filename", "file_size", "region_shape_attributes", "region_attributes"])
    for image_entry in images.values():
        for region in image_entry["regions"] or [{"shape_attributes": {}, "region_attributes": {}}]:
            rows.writerow([image_entry["filename"], 9, *map(json.dumps, region.values())])
    write_file("via_export_csv.csv", text.getvalue())


@pytest.mark.parametrize(
    "write_export",
    [write_via_json, write_via_v1, write_via_project, write_via_csv, lambda images: write_via_csv(images, ";")],
)
def test_via_reads_shapes_from_each_file_type(write_export):
    write_image("a.jpg")
    write_image("clean.jpg")
    write_export(make_via_image((shape, {"defect": "leak"}) for shape in SHAPES) | make_via_image([], "clean.jpg"))
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {"a.jpg": [("leak", *corners) for corners in CORNERS]}
    assert "(point)\nclean.jpg: left out: it has no region" in problems


def test_via_image_without_region_is_negative_on_request_or_in_saved_split():
    write_image("a.jpg")
    write_image("clean.jpg")
    write_via_json(make_via_image([(RECT, {"defect": "leak"})]) | make_via_image([], "clean.jpg"))
    split_files.save_split(Path("lists"), read_dataset("set", via_negatives=True), 0)
    assert read_contents("lists")[0]["clean.jpg"] == []


def test_via_coco_export_skips_image_without_region():
    write_single_image_dataset("coco")
    write_image("images/b.jpg")
    content = make_coco_json() | {"info": {"description": "Exported using VGG Image Annotator"}}
    content["images"].append({"id": 43, "file_name": "b.jpg"})
    write_file("annotations/instances.json", content)
    assert list(read_contents()[0]) == ["images/a.jpg"]


@pytest.mark.parametrize(
    ("attributes", "names"),
    [
        ({}, ["object"]),
        ({"what": "leak", "note": ""}, ["leak"]),
        ({"what": {"leak": True, "dirt": False, "rust": True}}, ["leak", "rust"]),
        ({"name": "not_defined", "type": "leak", "image_quality": {"good": True}}, ["leak"]),
        ({"listed": "7", "note": "ask again"}, ["oil leak"]),
    ],
)
def test_via_selects_class_attribute(attributes, names):
    write_image("a.jpg")
    declared = {"region": {"listed": {"type": "dropdown", "options": {"7": "oil leak"}}}}
    write_file("project.json", {"_via_img_metadata": make_via_image([(RECT, attributes)]), "_via_attributes": declared})
    assert [box[0] for box in read_single_image_boxes()[0]] == names


@pytest.mark.parametrize(
    ("second_attributes", "cause"),
    [({}, "region 2: the box has no class name"), ({"where": "tank"}, "could be the class")],
)
def test_via_rejects_ambiguous_class(second_attributes, cause):
    write_image("a.jpg")
    write_via_json(make_via_image([(RECT, {"what": "leak"}), (SHAPES[1], second_attributes)]))
    with pytest.raises(UserError, match=cause):
        read_dataset("set")


def test_via_reads_v3_project():
    write_image("a.jpg")
    regions = [[2, 8, 12, 16, 24], [7, 1, 2, 9, 4, 5, 30], []]
    project = {
        "project": {"vid_list": ["1"]},
        "attribute": {"1": {"aname": "what", "type": 4, "options": {"0": "leak"}}},
        "file": {"4": {"fname": "a.jpg"}},
        "view": {"1": {"fid_list": [4]}},
        "metadata": {f"1_{index}": {"vid": "1", "xy": xy, "av": {"1": "0"}} for index, xy in enumerate(regions)},
    }
    write_file("project.json", project)
    assert read_single_image_boxes() == ([("leak", *CORNERS[0]), ("leak", *CORNERS[3])], "")


def test_via_coco_accepts_flat_polygon():
    write_single_image_dataset("coco")
    content = make_coco_json([("leak", 10, 10, 30, 30)])
    (annotation,) = content["annotations"]
    content["annotations"] += [annotation | {"bbox": [], "segmentation": [[]], "keypoints": [1, 1, 2]}]
    annotation["segmentation"] = np.ravel(DIAMOND).tolist()
    write_file("annotations/instances.json", content)
    assert read_polygon_areas() == [200]


def test_via_coco_without_categories_uses_default_class():
    write_single_image_dataset("coco")
    content = make_coco_json(BOXES[:1]) | {"categories": []}
    del content["annotations"][0]["category_id"]
    write_file("annotations/instances.json", content)
    assert read_single_image_boxes()[0] == [("object", *BOXES[0][1:])]
