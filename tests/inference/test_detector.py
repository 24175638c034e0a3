import itertools
import struct
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import sa_yolo
from tests.support import BLANK, compute_top_iou, draw_stain_scene, run_python, write_video


@pytest.fixture(scope="module")
def detector(trained):
    return sa_yolo.load(trained / "best.ckpt")


def test_predict_is_independent_of_source_type(detector):
    pixels, box = draw_stain_scene()
    Path("photos [1]/sub").mkdir(parents=True)
    Image.fromarray(pixels).save(path := Path("photos [1]/sub/漏油.png"))
    with_alpha = np.dstack([pixels, np.zeros(pixels.shape[:2], np.uint8)])
    sources = [
        path,
        str(path),
        "photos [1]",
        "*/**/*.png",
        pixels,
        pixels[None],
        with_alpha,
        Image.open(path),
        [[pixels]],
    ]
    results = [prediction for source in sources for prediction in detector.predict(source)]
    assert len(results) == len(sources)
    assert compute_top_iou(results[0], box) > 0.5
    assert results[0].names[0] == "oil stain (synthetic)"
    assert results[2].path == str(path)
    for prediction in results:
        np.testing.assert_array_equal(prediction.boxes, results[0].boxes)


def test_predict_returns_exif_transposed_coordinates(detector):
    pixels, box = draw_stain_scene()
    transposed, exif = Image.fromarray(pixels[24:248]).resize((2048, 1792)), Image.Exif()
    exif[0x0112] = 6
    transposed.transpose(Image.Transpose.ROTATE_90).save("a.jpg", exif=exif)
    for prediction in detector.predict(["a.jpg", Image.open("a.jpg")], conf=0.05):
        assert (prediction.width, prediction.height) == (2048, 1792)
        assert compute_top_iou(prediction, (box - [0, 24, 0, 24]) * 8) > 0.5


def test_predict_normalizes_16_bit_arrays_like_files(detector):
    pixels_16_bit = draw_stain_scene()[0][..., 1].astype(np.uint16) + 30_000
    Image.fromarray(pixels_16_bit).save("a.png")
    from_array, from_file = detector.predict([pixels_16_bit, "a.png"], conf=0.001, batch_size=1)
    assert len(from_array)
    np.testing.assert_array_equal(from_array.boxes, from_file.boxes)


def test_conf_overrides_stored_threshold(detector):
    default, low, none = (next(detector.predict(draw_stain_scene()[0], conf=conf)) for conf in (None, 0.0001, 1))
    assert len(low) > len(default) > len(none) == 0
    assert default.scores.min() >= detector.confidence
    assert none.boxes.shape == (0, 4)


def test_predict_reads_infinite_source_in_constant_memory(exports):
    detector = sa_yolo.load(exports["onnx"])
    frame_counter, buffer = itertools.count(), np.zeros((256, 256, 3), np.uint8)

    def generate_frames():
        for index in frame_counter:
            buffer[:] = scene_pixels if index % 2 else BLANK  # reuses one buffer, as camera libraries do
            yield buffer

    scene_pixels, predictions = draw_stain_scene()[0], detector.predict(generate_frames(), batch_size=4)
    assert [bool(len(prediction)) for prediction in itertools.islice(predictions, 4)] == [False, True, False, True]
    assert next(frame_counter) == 4
    tracemalloc.start()
    sizes = [tracemalloc.get_traced_memory()[0] for _ in itertools.islice(predictions, 40)]
    tracemalloc.stop()
    assert max(sizes[28:]) < max(sizes[:12]) + buffer.nbytes


def test_predict_continues_after_unreadable_file(detector):
    Path("bad.jpg").write_text("no")
    with pytest.warns(UserWarning, match="bad.jpg"):
        assert len(list(detector.predict(["bad.jpg", draw_stain_scene()[0]]))) == 1
    with pytest.warns(UserWarning, match="bad.jpg"), pytest.raises(sa_yolo.UserError, match=r"bad\.jpg"):
        list(detector.predict("bad.jpg"))


@pytest.mark.parametrize(
    "source",
    ["gone.jpg", ".", np.zeros((3, 64, 64), np.uint8), np.zeros((9, 9, 3)), b"\0\1", [[1, 2]], torch.zeros(3), None],
)
def test_predict_rejects_invalid_source(detector, source):
    with pytest.raises(sa_yolo.UserError):
        list(detector.predict(source))


def test_predict_reads_rotated_video_with_timestamps(detector):
    pixels, box = draw_stain_scene()
    write_video("a.mp4", [np.rot90(pixels[:240])] * 5)
    content, unit = Path("a.mp4").read_bytes(), 1 << 16
    identity_matrix, rotation_matrix = (
        struct.pack(">9i", *matrix, 0, 0, 1 << 30) for matrix in ((unit, 0, 0, 0, unit, 0), (0, unit, 0, -unit, 0, 0))
    )
    start = content.index(
        identity_matrix, content.index(b"tkhd")
    )  # the display matrix that a phone writes for a rotated video
    Path("a.mp4").write_bytes(content[:start] + rotation_matrix + content[start + 36 :])
    results = list(detector.predict("a.mp4"))
    assert [(prediction.frame, round(prediction.seconds, 2)) for prediction in results] == [
        (index, index / 10) for index in range(5)
    ]
    assert all(
        (prediction.width, prediction.height) == (256, 240) and compute_top_iou(prediction, box) > 0.5
        for prediction in results
    )


def test_conf_mapping_overrides_named_classes(detector):
    (name,) = detector.class_names
    assert not len(next(detector.predict(draw_stain_scene()[0], conf={name: 1})))
    assert len(next(detector.predict(draw_stain_scene()[0], conf={})))
    with pytest.raises(sa_yolo.UserError, match="oil stain"):
        detector.predict(draw_stain_scene()[0], conf={"rust": 0.3})


@pytest.mark.parametrize("tile_size", [None, 160])
def test_predict_warns_at_max_detections(detector, tile_size):
    with pytest.warns(UserWarning, match="cap of 2 boxes"):
        (capped,) = detector.predict(draw_stain_scene()[0], 0.0001, tile_size=tile_size, max_detections=2)
    (uncapped,) = detector.predict(draw_stain_scene()[0], 0.0001, tile_size=tile_size, max_detections=5000)
    assert (capped.is_capped, uncapped.is_capped) == (True, False)
    assert len(uncapped) > len(capped)


def test_predict_warns_on_tiling_mismatch(detector):
    with pytest.warns(UserWarning, match="fitted without tiles"):
        detector.predict(draw_stain_scene()[0], tile=True)
    warnings.simplefilter("error")
    detector.predict(draw_stain_scene()[0], tile=True, conf=0.3)


def test_predict_preserves_global_state(exports):
    Image.fromarray(draw_stain_scene()[0]).save("a.jpg")
    write_video("a.mp4", [draw_stain_scene()[0]])
    program = f"""
import os, warnings
import cv2, numpy, onnxruntime
from PIL import Image
Image.init()
def get_state():
    return Image.MAX_IMAGE_PIXELS, list(warnings.filters), dict(os.environ), dict(Image.OPEN)
before = get_state()
import sa_yolo
for prediction in sa_yolo.load({str(exports["onnx"])!r}).predict(["a.jpg", "a.mp4"], keep_pixels=True):
    prediction.draw()
assert get_state() == before
"""
    assert run_python("-c", program, ORT_DISABLE_TELEMETRY="1") == ""
