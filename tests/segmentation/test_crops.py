import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_yolo.segmentation.crops import clean_polygons, group_by_crop, select_crop


@settings(max_examples=300)
@given(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_select_crop_contains_region_without_much_more(size, fractions):
    start, end = np.sort(np.reshape(fractions, (2, 2)), 0) * size
    crop = select_crop([*start, *end], *size)
    assert (np.diff([(0, 0), crop[:2], start, end, crop[2:], size], axis=0) >= 0).all()
    assert 0 < min(crop.size) <= max(crop.size) <= max(1.7 * (end - start).max(), 100)


def test_group_by_crop_shares_crop_only_at_similar_scale():
    boxes = np.array([[100, 100, 300, 300], [110, 110, 290, 280], [200, 200, 210, 210], [3000, 100, 3200, 300]])
    assert sorted(group_by_crop(boxes, 4000, 3000).values()) == [[0, 1], [2], [3]]


def test_clean_polygons_drops_specks_but_keeps_holes():
    square = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])
    assert len(clean_polygons([square * 100, square * 20 + 10, square * 3 + 60, square * 3 + 200], 0.003)) == 2
