"""Tests of the layout inference for YOLO rows with extra columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.data.formats.yolo_rows import RowLayout, YoloRow, infer_row_layout
from tests.data.sets import BOXES, read_single_image_boxes, write_file, write_image

BOX_ROWS = ("0 0.25 0.5 0.25 0.5", "1 0.6875 0.25 0.375 0.25")
POLYGON_ROWS = ("0 0.125 0.25 0.375 0.25 0.25 0.75", "1 0.5 0.125 0.875 0.125 0.875 0.375 0.6 0.375")


@pytest.mark.parametrize("directory", ["labels", "exported"])
@pytest.mark.parametrize(
    ("rows", "suffixes", "description"),
    [
        (BOX_ROWS, ("0.91", "0.4"), "boxes with a score"),
        (BOX_ROWS, ("0.91 1", "0.4 1"), "boxes with a score"),
        (BOX_ROWS, ("0.91 17", "0.4"), "boxes with a score"),
        (BOX_ROWS, ("0 0.91", "3 0.4"), "boxes with a score"),
        (BOX_ROWS, ("0.2 0.3 2 0 0 0", "0.6 0.2 1 0.8 0.3 2"), "keypoints"),
        (BOX_ROWS, ("0.2 0.3 1 0.3 0.7 1", "0.6 0.2 1 0.8 0.3 1"), "keypoints"),
        (BOX_ROWS, ("0.2 0.3 0.3 0.7", "0.6 0.2 0.8 0.3"), "keypoints"),
        (BOX_ROWS, ("0.2 0.3 0.9 0.3 0.7 0.8 0.91 4", "0.6 0.2 0.7 0.8 0.3 0.9 0.4 5"), "keypoints"),
        ((BOX_ROWS[0], POLYGON_ROWS[1]), ("0.91 1", ""), "seven numbers"),
        (POLYGON_ROWS, ("0.91", "0.4"), "polygons with a score"),
        (POLYGON_ROWS, ("0.91 1", "0.4 1"), "polygons with a score"),
        (POLYGON_ROWS, ("0.91 1", "0.4 2"), "polygons with a score"),
    ],
)
def test_extra_columns_are_reported_and_not_read_as_vertices(directory, rows, suffixes, description):
    write_image("images/a.jpg")
    write_file("classes.txt", "leak\nrust\n")
    write_file(f"{directory}/a.txt", "\n".join(f"{row} {suffix}" for row, suffix in zip(rows, suffixes, strict=True)))
    boxes, problems = read_single_image_boxes()
    assert boxes == BOXES
    assert description in problems


def test_declared_task_overrides_inference():
    write_image("images/a.jpg")
    write_file("data.yaml", "train: images\nnames: [leak]\ntask: segment\n")
    write_file("labels/a.txt", "0 0.5 0.5 0.25 0.5 0.5 1\n")
    assert read_single_image_boxes() == ([("leak", 16, 24, 32, 48)], "")


@given(st.integers(0, 2**16), st.integers(3, 12), st.integers(2, 20))
def test_convex_polygons_of_equal_length_stay_polygons(seed, vertex_count, row_count):
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(row_count):
        angles = rng.uniform(0, 7) + np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
        vertices = rng.uniform(0.3, 0.7, 2) + rng.uniform(0.02, 0.3, 2) * np.c_[np.cos(angles), np.sin(angles)]
        rows.append(YoloRow(1, 0, vertices.ravel().tolist()))
    assert infer_row_layout(rows) == RowLayout()
