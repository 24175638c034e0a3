"""Tests of X-AnyLabeling's exports."""

import numpy as np
import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_labelme_json,
    make_voc_xml,
    read_ignored_regions,
    read_polygon_areas,
    read_single_image_boxes,
    write_file,
    write_image,
    write_single_image_dataset,
)

DIAMOND = [[20, 10], [30, 20], [20, 30], [10, 20]]


def write_anylabeling_json():
    shapes = [
        {"label": "leak", "shape_type": "rotation", "points": DIAMOND, "direction": 0.785, "difficult": False},
        {
            "label": "rust",
            "shape_type": "rectangle",
            "points": [[32, 6], [56, 6], [56, 18], [32, 18]],
            "difficult": True,
        },
    ]
    write_file("a.json", make_labelme_json() | {"shapes": shapes})


def write_anylabeling_dota():
    write_file("labelTxt/a.txt", "20 10 30 20 20 30 10 20 leak 0\n32 6 56 6 56 18 32 18 rust 1\n")


def write_anylabeling_coco():
    content = make_coco_json([("leak", 10, 10, 30, 30), BOXES[1]])
    content["categories"].append({"id": 99, "name": "_background_", "supercategory": None})
    content["annotations"][0] |= {"segmentation": [np.ravel(DIAMOND).tolist()], "ignore": 0}
    content["annotations"][1] |= {"ignore": 1}
    write_file("annotations/coco_instance_segmentation.json", content)


def write_anylabeling_voc():
    points = "".join(f"<x{index}>{x}</x{index}><y{index}>{y}</y{index}>" for index, (x, y) in enumerate(DIAMOND, 1))
    extra_xml = (
        "<source><database>https://github.com/CVHub520/X-AnyLabeling</database></source>"
        f"<object><name>leak</name><polygon>{points}</polygon></object><object><name>a point</name></object>"
    )
    text = make_voc_xml(BOXES[1:], inner_xml="<difficult>1</difficult>")
    write_file("Annotations/a.xml", text.replace("<object>", f"{extra_xml}<object>"))


@pytest.mark.parametrize(
    "write_export", [write_anylabeling_json, write_anylabeling_dota, write_anylabeling_coco, write_anylabeling_voc]
)
def test_anylabeling_exports_give_same_instances(write_export):
    write_image("a.jpg")
    write_export()
    assert read_single_image_boxes()[0] == [("leak", 10, 10, 30, 30)]
    assert read_polygon_areas() == [200, None]
    assert read_ignored_regions() == BOXES[1:]
    assert read_dataset("set").class_names == ["leak", "rust"]


def test_ignore_region_applies_to_every_class():
    write_single_image_dataset("labelme", [*BOXES, ("__ignore__", 1, 1, 5, 5)])
    assert read_single_image_boxes() == (BOXES, "")
    assert read_ignored_regions() == [("leak", 1, 1, 5, 5), ("rust", 1, 1, 5, 5)]


def test_mask_images_require_color_map():
    write_image("images/a.jpg")
    mask = np.zeros((48, 64), np.uint8)
    mask[12:36, 8:24] = mask[40:44, 40:50] = 1
    mask[6:18, 32:56] = 200
    Image.fromarray(mask).save(write_file("masks/a.png", b""))
    with pytest.raises(UserError, match="masks need the JSON color map"):
        read_dataset("set")
    write_file("mask_grayscale_map.json", {"type": "grayscale", "colors": {"leak": 1, "rust": 200}})
    assert read_single_image_boxes() == ([BOXES[0], ("leak", 40, 40, 50, 44), BOXES[1]], "")
