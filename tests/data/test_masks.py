"""Tests of mask decoding and polygon geometry, against simple reference implementations."""

import itertools
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import cv2
import faster_coco_eval
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_masks

from sa_yolo import UserError
from sa_yolo.core.polygons import fill_polygons
from sa_yolo.data.formats import masks, read_dataset
from sa_yolo.data.formats.errors import LabelFileError
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_cvat_xml,
    read_single_image_boxes,
    write_file,
    write_image,
    write_single_image_dataset,
)

MASK_STRATEGY = arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))).filter(np.any)


def encode_run_lengths(pixels):
    counts = [len(list(group)) for _, group in itertools.groupby(pixels)]
    return [0, *counts] if pixels[0] else counts


def encode_brush(mask):
    """Encode as Label Studio does, with literal and repeated blocks. Background has a color, which must be ignored."""
    values = np.where(mask[..., None], (200, 200, 200, 200), (0, 0, 9, 0)).ravel().tolist()
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    bits += f"000{2:03b}" + "".join(f"{value:08b}" for value in values[:3])
    for value, group in itertools.groupby(values[3:]):
        bits += f"111{len(list(group)) - 1:016b}{value:08b}"
    return np.packbits([int(bit) for bit in bits]).tolist()


@given(MASK_STRATEGY)
def test_each_mask_encoding_decodes_to_same_pixels(mask):
    height, width = mask.shape
    rle = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    decoded_shapes = [
        masks.decode_cvat_rle("", encode_run_lengths(mask.ravel()), (width, height), 1, (0, 0)),
        masks.decode_coco_rle("", {"size": mask.shape, "counts": encode_run_lengths(mask.T.ravel())}, 1),
        masks.decode_coco_rle("", rle | {"counts": rle["counts"].decode()}, 1),
        masks.decode_brush_rle("", encode_brush(mask), (width, height), 1),
    ]
    rows, columns = np.nonzero(mask)
    for shape in decoded_shapes:
        assert shape.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert (fill_polygons(shape.polygons, width, height) == mask).all()


def test_mask_traced_in_strips_has_no_seams(monkeypatch):
    monkeypatch.setattr(masks, "_MAX_STRIP_PIXELS", 2000)
    mask = cv2.ellipse(np.zeros((200, 300), np.uint8), (150, 100), (120, 30), 30, 0, 360, 1, 12)
    rings = masks.convert_mask_to_shape("", mask, 1).polygons
    assert (fill_polygons(rings, 300, 200) == mask).all()
    assert len(rings) == 2


@pytest.mark.parametrize(("counts", "size"), [([5, 9], (3, 3)), ([2, -1], (3, 3)), ([0, 10**10], (10**5, 10**5))])
def test_cvat_rle_rejects_malformed_input(counts, size):
    with pytest.raises(LabelFileError, match="its mask is"):
        masks.decode_cvat_rle("", counts, size, 1, (0, 0))


@pytest.mark.parametrize(
    ("counts", "size", "cause"),
    [
        pytest.param([5, 9], (3, 3), "sum to at most 9", id="list-overflow"),
        pytest.param([2, -1, 8], (3, 3), "non-negative", id="list-negative"),
        pytest.param([[2, 3]], (3, 3), "damaged", id="list-nested"),
        pytest.param("59", (3, 3), "not valid RLE for 3x3", id="overflow"),
        pytest.param("2O8", (3, 3), "not valid RLE", id="negative"),
        pytest.param("0QPPPPP48", (3, 3), "not valid RLE", id="overflow-32-bits"),
        pytest.param("23" + "o" * 40 + "0", (3, 3), "not valid RLE", id="overflow-64-bits"),
        pytest.param("23P", (3, 3), "not valid RLE", id="truncated"),
        pytest.param("x", (3, 3), "not valid RLE", id="invalid-character"),
        pytest.param("\ud800", (3, 3), "not valid RLE", id="surrogate"),
        pytest.param("01", (10**5, 10**6), "1000000x100000; the limit", id="oversized"),
        pytest.param("01", (-3, -3), "-3x-3", id="negative-size"),
    ],
)
def test_coco_rle_rejects_malformed_input(counts, size, cause):
    with pytest.raises(LabelFileError, match=f"line 1: its mask is .*{cause}"):
        masks.decode_coco_rle("", {"size": size, "counts": counts}, 1)


@given(st.text(st.characters(min_codepoint=ord("0"), max_codepoint=ord("o")), max_size=8))
def test_coco_rle_never_decodes_outside_mask(counts):
    with suppress(LabelFileError):
        left, top, right, bottom = masks.decode_coco_rle("", {"size": (40, 30), "counts": counts}, 1).box
        assert 0 <= left <= right <= 30
        assert 0 <= top <= bottom <= 40


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([2, 3], (0, 0, 2, 3)), ("23", (0, 0, 2, 3)), ([1, 0, 2, 3, 3], (1, 0, 2, 3)), ("9", (0, 0, 0, 0))],
)
def test_coco_rle_accepts_omitted_or_empty_runs(counts, expected):
    assert masks.decode_coco_rle("", {"size": (3, 3), "counts": counts}, 1).box == expected


def test_coco_rle_decodes_only_foreground_columns(monkeypatch):
    decode_spy = Mock(wraps=faster_coco_eval.mask.decode)
    monkeypatch.setattr(faster_coco_eval.mask, "decode", decode_spy)
    side = 10_000
    start = 7000 * side + 20
    rle = coco_masks.frPyObjects({"size": [side, side], "counts": [start, 5, side**2 - start - 5]}, side, side)
    assert masks.decode_coco_rle("", rle | {"counts": rle["counts"].decode()}, 1).box == (7000, 20, 7001, 25)
    assert list(decode_spy.call_args.args[0]["size"]) == [side, 1]


def test_malformed_rle_is_rejected_only_without_bbox():
    write_single_image_dataset("coco")
    content = make_coco_json(BOXES[:1])
    content["annotations"][0]["segmentation"] = {"size": [48, 64], "counts": "23P"}
    write_file("annotations/instances.json", content)
    boxes, problems = read_single_image_boxes()
    assert boxes == BOXES[:1]
    assert "annotation 1: invalid segmentation dropped" in problems
    del content["annotations"][0]["bbox"]
    write_file("annotations/instances.json", content)
    with pytest.raises(UserError, match=r"instances\.json: annotation 1: its mask is damaged"):
        read_dataset("set")


def test_readers_import_faster_coco_eval_lazily(pytestconfig):
    script = "import sys, sa_yolo.data.formats; print('faster_coco_eval' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True) == "False\n"


def test_polygon_is_exif_transposed_with_its_box():
    write_image("images/a.jpg", orientation=6)
    write_file("annotations.xml", make_cvat_xml([], inner_xml='<polygon label="leak" points="0,0;20,0;0,10"/>'))
    (labelled_image,) = read_dataset("set").images
    assert labelled_image.instances.polygons[0][0].tolist() == [[48, 0], [48, 20], [38, 0]]
    assert labelled_image.instances.boxes.tolist() == [[38, 0, 48, 20]]
