import json
import math

import pytest

from sa_yolo.io.coco_writer import CocoBox, CocoImage, write_coco_annotations, write_coco_results


def test_write_coco_annotations_numbers_annotations_across_images(tmp_path):
    images = [
        CocoImage("a", "a.jpg", 100, 50, [CocoBox(7, (10, 20, 40, 30), is_crowd=True)]),
        CocoImage("b", "b.jpg", 100, 50, []),
        CocoImage("c", "c.jpg", 60, 80, [CocoBox(9, (0, 0, 5, 4), attributes={"made_by": "model"})]),
    ]
    write_coco_annotations(tmp_path / "coco.json", images, [(7, "oil"), (9, "rust")], info={})
    assert json.loads((tmp_path / "coco.json").read_bytes()) == {
        "info": {},
        "images": [
            {"id": "a", "file_name": "a.jpg", "width": 100, "height": 50},
            {"id": "b", "file_name": "b.jpg", "width": 100, "height": 50},
            {"id": "c", "file_name": "c.jpg", "width": 60, "height": 80},
        ],
        "annotations": [
            {"id": 1, "image_id": "a", "category_id": 7, "bbox": [10, 20, 30, 10], "area": 300, "iscrowd": 1},
            {"id": 2, "image_id": "c", "category_id": 9, "bbox": [0, 0, 5, 4], "area": 20, "iscrowd": 0}
            | {"attributes": {"made_by": "model"}},
        ],
        "categories": [{"id": 7, "name": "oil"}, {"id": 9, "name": "rust"}],
    }


def test_write_coco_annotations_computes_area_before_rounding(tmp_path):
    images = [CocoImage(1, "a.jpg", 200, 200, [CocoBox(1, (0.0, 0.0, 10.04, 100.0))])]
    write_coco_annotations(tmp_path / "coco.json", images, [(1, "oil")], decimals=1)
    content = json.loads((tmp_path / "coco.json").read_bytes())
    (annotation,) = content["annotations"]
    assert (annotation["bbox"], annotation["area"]) == ([0, 0, 10, 100], 1004)
    assert "info" not in content


@pytest.mark.parametrize("image_ids", [[], [2], [1, 3]])
def test_write_coco_results_skips_images_without_detections(tmp_path, image_ids):
    box = CocoBox(7, (10, 20, 40, 30), score=0.5)
    write_coco_results(tmp_path / "results.json", ((index, [box] * (index in image_ids)) for index in (1, 2, 3)))
    assert json.loads((tmp_path / "results.json").read_bytes()) == [
        {"image_id": image_id, "category_id": 7, "bbox": [10, 20, 30, 10], "score": 0.5} for image_id in image_ids
    ]


def test_write_coco_results_leaves_no_file_on_nan(tmp_path):
    with pytest.raises(ValueError, match="JSON"):
        write_coco_results(tmp_path / "results.json", [(1, [CocoBox(1, (0, 0, 1, 1), score=math.nan)])])
    assert not list(tmp_path.iterdir())
