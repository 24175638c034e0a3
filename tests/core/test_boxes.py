import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from sa_yolo.core.boxes import apply_nms
from sa_yolo.core.letterbox import PADDING_VALUE, Letterbox
from sa_yolo.core.postprocessing import select_detections
from tests.support import build_detections


@given(st.integers(0, 1500), st.integers(1, 3), st.floats(0.2, 0.8), st.integers(0, 99))
def test_nms_matches_torchvision(count, class_count, iou, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 80, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 50, (count, 2))])
    detections = build_detections(boxes, rng.permutation(count) / 1500, rng.integers(class_count, size=count))
    tensors = (
        torch.tensor(field)
        for field in (boxes.astype(np.float32).astype(float), detections.scores.astype(float), detections.labels)
    )
    expected = ops.batched_nms(*tensors, iou)[:300].numpy()
    np.testing.assert_array_equal(apply_nms(detections, iou).scores, detections.scores[expected])


@given(st.integers(40, 900), st.integers(40, 900), st.sampled_from([256, 416]))
def test_letterbox_box_mapping_round_trips(width, height, size):
    box = np.array([[width // 4, height // 3, width // 2, height - 5]], np.float32)
    pixels = np.full((height, width, 3), PADDING_VALUE, np.uint8)
    pixels[height // 3 : height - 5, width // 4 : width // 2] = 254
    letterbox = Letterbox(width, height, size)
    rows, columns = np.nonzero(letterbox.create_input(pixels)[..., 0] > (254 + PADDING_VALUE) / 2)
    actual_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(letterbox.map_to_input(box)[0], actual_box, atol=1.01)
    np.testing.assert_allclose(letterbox.map_to_original(letterbox.map_to_input(box)), box, atol=1e-3)


def test_select_detections_excludes_padding():
    boxes = np.array([[10, 30, 20, 40], [0, 0, 50, 20], [90, 70, 120, 99]], np.float32)
    scores = np.array([[0.9, 0.3], [0.8, 0.0], [0.1, 0.5]], np.float32)
    result = select_detections(Letterbox(4000, 2000, 100), boxes, scores, 0.25)
    np.testing.assert_allclose(result.boxes, [[400, 200, 800, 600], [3600, 1800, 4000, 2000], [400, 200, 800, 600]])
    assert result.labels.tolist() == [0, 1, 1]


@given(st.integers(130, 2100), st.floats(0, 1))
def test_letterbox_downscaling_preserves_thin_lines(width, position):
    pixels = np.zeros((width // 4 * 2, width, 3), np.uint8)
    pixels[:, round(position * (width - 1))] = 255
    assert Letterbox(width, len(pixels), 128).resize(pixels)[9, :, 0].sum() > 0.25 * 255 * 128 / width
