"""Tests of the Supervisely reader."""

import base64
import io
import zlib

from PIL import Image

from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    read_single_image_boxes,
    write_file,
    write_single_image_dataset,
)


def test_supervisely_reads_shapes_with_declared_class_order():
    Image.new("1", (7, 5), 1).save(mask := io.BytesIO(), "PNG")
    bitmap = {"origin": [10, 20], "data": base64.b64encode(zlib.compress(mask.getvalue())).decode()}
    objects = [
        {"classTitle": "leak", "geometryType": "bitmap", "bitmap": bitmap},
        {"classTitle": "rust", "geometryType": "polygon", "points": {"exterior": [[1, 2], [9, 4], [3, 47]]}},
        {"classTitle": "bolt", "geometryType": "point", "points": {"exterior": [[1, 2]]}},
    ]
    (
        write_single_image_dataset("supervisely"),
        write_file("ds/ann/a.jpg.json", {"size": {"width": 64, "height": 48}, "objects": objects}),
    )
    write_file("meta.json", {"classes": [{"title": "rust"}, {"title": "bolt", "shape": "point"}, {"title": "leak"}]})
    assert read_single_image_boxes()[0] == [("leak", 10, 20, 17, 25), ("rust", 1, 2, 10, 48)]
    assert read_dataset("set").class_names == ["rust", "leak"]
