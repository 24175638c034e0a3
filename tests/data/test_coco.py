"""Tests of the COCO reader."""

import pytest

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_coco_json,
    read_contents,
    read_ignored_regions,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)


def test_coco_accepts_optional_fields():
    content = make_coco_json()
    first, second = content["annotations"]
    first |= {"segmentation": [], "iscrowd": 0, "image_id": "42", "id": 0}
    second |= {"bbox": [], "segmentation": [[32, 6, 40, 18, 35, 9], [50, 7, 56, 8, 51, 9]]}
    content["annotations"].append(first | {"iscrowd": 1, "segmentation": {"counts": "x"}})
    content["images"] += [
        {"id": "b", "file_name": "C:\\old\\b.jpg", "width": 64, "height": 48},
        {"id": 9, "file_name": "gone.jpg"},
    ]
    write_single_image_dataset("coco"), write_image("images/b.jpg"), write_file("annotations/instances.json", content)
    boxes_by_image, problems = read_contents()
    assert (
        boxes_by_image
        == read_contents("set/annotations/instances.json")[0]
        == {"images/a.jpg": BOXES, "images/b.jpg": []}
    )
    assert read_ignored_regions() == BOXES[:1]
    assert "gone.jpg" in problems


@pytest.mark.parametrize("parent", ["defects", "leak"])
def test_coco_drops_roboflow_parent_class(parent):
    for split in ("train", "valid"):
        content = make_coco_json(BOXES[:1])
        content["categories"] = [
            {"id": 0, "name": parent, "supercategory": "none"},
            {"id": 1, "name": "leak", "supercategory": parent},
        ]
        content["annotations"][0]["category_id"] = 1
        write_image(f"{split}/a.jpg"), write_file(f"{split}/_annotations.coco.json", content)
    dataset = read_dataset("set")
    assert dataset.class_names == ["leak"]
    assert [(labelled_image.image_id, labelled_image.category_ids) for labelled_image in dataset.images] == [
        (42, {"leak": 1})
    ] * 2
    assert read_splits() == {"train": ["a"], "val": ["a"]}


def test_coco_files_match_images_of_their_split():
    for split, boxes in (("train", BOXES[:1]), ("val", BOXES[1:])):
        write_image(f"{split}2017/a.jpg"), write_file(f"annotations/instances_{split}2017.json", make_coco_json(boxes))
    write_file("annotations/captions_val2017.json", {"images": [], "annotations": []})
    write_file("annotations/all.json", make_coco_json(file_name="val2017/a.jpg"))
    assert read_contents()[0] == {"train2017/a.jpg": BOXES[:1], "val2017/a.jpg": BOXES[1:]}


@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (lambda content: content["annotations"][1].update(image_id=5), "annotation 2: no image has the id 5"),
        (lambda content: content["annotations"][1].update(category_id=5), "no category has the id 5"),
        (lambda content: content["annotations"][1].update(bbox=[1, 2]), "annotation 2"),
        (lambda content: content["annotations"][1].update(bbox=[1, 2], id=70), "annotation with id 70"),
        (lambda content: content["images"].append({"id": 42, "file_name": "b.jpg"}), "used twice"),
        (lambda content: content["categories"][0].update(name=None), "no class name"),
        (lambda content: content.pop("categories"), "'categories' is missing"),
        (
            lambda content: write_file("annotations/older.json", make_coco_json([("leak", 1, 1, 5, 5)])),
            "different 'leak' boxes",
        ),
    ],
)
def test_coco_rejects_invalid_content(modify, cause):
    write_single_image_dataset("coco")
    modify(content := make_coco_json())
    write_file("annotations/instances.json", content)
    with pytest.raises(UserError, match=cause):
        read_dataset("set")
