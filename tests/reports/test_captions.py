"""Caption placement in annotated images."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.drawing.boxes import draw_boxes


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5)), min_size=1, max_size=12, unique=True))
def test_captions_do_not_cover_small_boxes(cells):
    corners = np.float32(cells) * 20
    annotated = draw_boxes(
        np.zeros((112, 172, 3), np.uint8), np.hstack([corners, corners + 12]), np.zeros(len(cells), int), ["flashover"]
    )
    assert not any(np.asarray(annotated)[y + 1 : y + 12, x + 1 : x + 12].any() for x, y in corners.astype(int))
