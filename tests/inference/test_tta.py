from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sa_yolo
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.coco_files import read_coco_detections
from sa_yolo.inference.predictor import Predictor
from sa_yolo.inference.tta import fuse_detections, upscale_letterbox
from sa_yolo.models.checkpoint import read_checkpoint
from tests.support import TINY, TINY_SETTINGS, build_detections, run_failing_cli


def detect_white_region(inputs):
    """Act as a network whose only candidate is the bounding box of the white pixels."""
    boxes = []
    for input_image in inputs:
        rows, columns = np.nonzero(input_image[..., 0] > 185)
        boxes.append([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    return np.float32(boxes), np.full((len(inputs), 1, 1), 0.8, np.float32)


@given(st.integers(100, 300), st.integers(100, 300), st.integers(0, 60), st.integers(0, 60))
def test_tta_maps_boxes_to_original_coordinates(width, height, left, top):
    pixels = np.full((height, width, 3), 114, np.uint8)
    pixels[top : top + 30, left : left + 35] = 255
    predictor = Predictor(detect_white_region, 4, 0.5, uses_tta=True)
    (result,) = predictor([predictor.prepare_array(Letterbox(width, height, 256, "tight"), pixels)])
    np.testing.assert_allclose(result.boxes, [[left, top, left + 35, top + 30]], atol=1.5)
    np.testing.assert_allclose(result.scores, [0.8])


def test_tta_batches_differing_upscaled_sizes():
    letterboxes = [Letterbox(1500, 1000, 640, "tight"), Letterbox(1450, 1000, 640, "tight")]
    assert len({letterbox.input_size for letterbox in letterboxes}) == 1
    assert len({upscale_letterbox(letterbox).input_size for letterbox in letterboxes}) == 2
    predictor = Predictor(detect_white_region, 4, 0.5, uses_tta=True)
    pixels = np.full((100, 150, 3), 255, np.uint8)
    results = predictor([predictor.prepare_array(letterbox, pixels) for letterbox in letterboxes])
    np.testing.assert_allclose([result.boxes[0] for result in results], [[0, 0, 1500, 1000], [0, 0, 1450, 1000]])


def test_fusion_requires_matching_box_with_same_class():
    first = build_detections([[0, 0, 12, 10], [50, 0, 60, 10]], [0.6, 0.4], [0, 0])
    second = build_detections([[50, 0, 60, 10], [0, 0, 10, 10]], [0.9, 0.4], [1, 0])
    fused = fuse_detections(first, second, max_count=9)
    expected = [[0, 0, 11.5, 10, 0.5, 0], [50, 0, 60, 10, 0.45, 1], [50, 0, 60, 10, 0.2, 0]]
    np.testing.assert_allclose(fused.to_table(), expected, atol=1e-6)
    assert fuse_detections(build_detections([], [], []), second, max_count=1).scores.tolist() == pytest.approx([0.45])


def test_threshold_applies_to_fused_score():
    def run_network(inputs):
        boxes, scores = detect_white_region(inputs)
        return boxes, scores / (1 if inputs.shape[2] == 64 else 8)

    predictor = Predictor(run_network, 1, np.array([0.44]), uses_tta=True)
    prepared_images = [predictor.prepare_array(Letterbox(64, 64, 64, "tight"), np.full((64, 64, 3), 255, np.uint8))]
    assert predictor(prepared_images)[0].scores.tolist() == pytest.approx([0.45])
    assert not len(replace(predictor, thresholds=0.46)(prepared_images)[0])


def test_calibrated_tta_matches_between_predict_and_test(trained, demo_scenes):
    quiet = {"trainer": {"precision": "32-true"}, "verbose": False}
    tta_checkpoint = sa_yolo.calibrate(trained / "best.ckpt", demo_scenes, second_look=True, **quiet).checkpoint
    evaluated = read_coco_detections(sa_yolo.evaluate(tta_checkpoint, demo_scenes, **quiet).folder)
    image = next(candidate for candidate in read_dataset(demo_scenes).splits["test"] if len(candidate.instances))
    expected = next(detections for name, detections in evaluated.items() if name.endswith(image.path.name))
    (predicted,) = sa_yolo.load(tta_checkpoint).predict(image.path, conf=0.01)
    (without_tta,) = sa_yolo.load(trained / "best.ckpt").predict(image.path, conf=0.01)
    assert predicted.scores[0] == pytest.approx(expected.scores[0], abs=0.02)
    assert predicted.scores[0] != without_tta.scores[0]
    assert not sa_yolo.load(trained / "best.ckpt").runtime.metadata.second_look

    metadata = read_checkpoint(tta_checkpoint).metadata
    assert metadata.single_pass_thresholds != metadata.class_thresholds
    for split in ("val", "test"):  # val fits the thresholds again, and test reads the stored ones
        scores = sa_yolo.evaluate(tta_checkpoint, demo_scenes, split=split, second_look=False, **quiet)
        assert [row["threshold"] for row in scores.alarms["per_class"].values()] == [
            class_threshold.threshold for class_threshold in metadata.single_pass_thresholds
        ]


def test_fine_tuning_preserves_tta(scenes):
    settings = TINY_SETTINGS | {"epochs": 1, "trainer": {"limit_train_batches": 1}, "verbose": False}
    first = sa_yolo.fit(scenes, second_look=True, **settings)
    second = sa_yolo.fit(scenes, config="finetune", init=first.best, **settings)
    assert read_checkpoint(second.best).metadata.second_look


def test_tta_rejects_square_padding(scenes, capsys):
    message = run_failing_cli(capsys, "fit", scenes, *TINY, "--model.second_look=true", "--data.padding=square")
    assert "--model.second_look false" in message
