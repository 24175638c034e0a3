import numpy as np
import pytest
import yaml

from sa_yolo.io.yolo_writer import convert_to_yolo_boxes, write_data_yaml, write_yolo_labels


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, b"2 0.100000 0.400000 0.066667 0.400000\n0 0.500000 0.500000 1.000000 1.000000\n"),
        ({"decimals": 2}, b"2 0.10 0.40 0.07 0.40\n0 0.50 0.50 1.00 1.00\n"),
    ],
)
def test_write_yolo_labels_writes_normalized_boxes(tmp_path, options, expected):
    boxes = np.float32([[20, 20, 40, 60], [0, 0, 300, 100]])
    write_yolo_labels(tmp_path / "a.txt", np.array([2, 0]), convert_to_yolo_boxes(boxes, 300, 100), **options)
    assert (tmp_path / "a.txt").read_bytes() == expected


def test_write_yolo_labels_writes_empty_file_for_background_image(tmp_path):
    write_yolo_labels(tmp_path / "a.txt", [], convert_to_yolo_boxes(np.empty((0, 4)), 300, 100))
    assert (tmp_path / "a.txt").read_bytes() == b""


def test_write_yolo_labels_leaves_no_file_on_length_mismatch(tmp_path):
    with pytest.raises(ValueError, match="shorter"):
        write_yolo_labels(tmp_path / "a.txt", [0, 1], [(0.5, 0.5, 0.1, 0.1)])
    assert not list(tmp_path.iterdir())


def test_write_data_yaml_quotes_class_names(tmp_path):
    class_names = ["no", "1", "oil: leak", "漏油"]
    write_data_yaml(tmp_path, {"train": "images"}, class_names)
    assert yaml.safe_load((tmp_path / "data.yaml").read_bytes()) == {"train": "images", "names": class_names}
