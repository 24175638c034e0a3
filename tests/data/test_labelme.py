"""Tests of the LabelMe reader."""

from tests.data.sets import (
    make_labelme_json,
    read_single_image_boxes,
    write_file,
    write_single_image_dataset,
)


def test_labelme_reads_each_shape_type():
    def make_shape(kind, points, **extra_fields):
        return {"label": "leak", "shape_type": kind, "points": points, **extra_fields}

    shapes = [
        make_shape("circle", [[10, 30], [22, 30]]),
        make_shape("rectangle", [[1, 2], [5, 2], [5, 6], [1, 6]]),
        make_shape(None, [[30, 5], [40, 9], [35, 20]], group_id=1),
        make_shape("polygon", [[50, 5], [60, 9], [55, 25]], group_id=1),
        make_shape("point", [[3, 3]]),
    ]
    (
        write_single_image_dataset("labelme"),
        write_file("a.json", make_labelme_json() | {"shapes": shapes, "imageData": "QUJD"}),
    )
    boxes, problems = read_single_image_boxes()
    assert [box[1:] for box in boxes] == [(0, 18, 22, 42), (1, 2, 5, 6), (30, 5, 60, 25)]
    assert "shape 5" in problems
