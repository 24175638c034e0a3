"""Tests of the YOLO reader."""

import shutil
import unicodedata
from pathlib import Path

import pytest

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_yolo_rows,
    read_contents,
    read_single_image_boxes,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)

NAMES = "names: [leak, rust]\n"


def write_labelled_image(image_path, label_path):
    write_image(image_path)
    write_file(label_path, make_yolo_rows())


@pytest.mark.parametrize(
    "row",
    [
        "0\t0.25\t0.5\t0.25\t0.5",
        "\n\n  0.0  2.5e-1 .5 0.25 0.5  \n\n",
        "0 0,25 0,5 0,25 0,5",
        "0,0.25,0.5,0.25,0.5",
        "0, 0.25, 0.5, 0.25, 0.5",
        "0;0,25;0,5;0,25;0,5",
        "# checked\n0 0.25 0.5 0.25 0.5 # twice",
        "0 0.125 0.5 0.25 0.25 0.375 0.75",
    ],
)
def test_reader_accepts_row_variants(row):
    write_single_image_dataset("yolo").write_text(row)
    assert read_single_image_boxes() == (BOXES[:1], "")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2 .5 .5 .1 .1", "class 2 has no name"),
        ("-1 .5 .5 .1 .1", "non-negative integer"),
        ("0.5 .5 .5 .1 .1", "non-negative integer"),
        ("leak .5 .5 .1 .1", "not a row of numbers"),
        ("0 .5 .5 .1 .1 .9 .2 .3", "8 numbers"),
        ("0 16 24 16 24", "not pixels"),
    ],
)
def test_reader_rejects_invalid_rows(row, cause):
    write_single_image_dataset("yolo").write_text(f"0 .5 .5 .1 .1\n{row}")
    with pytest.raises(UserError, match=rf"a\.txt: line 2: .*{cause}"):
        read_dataset("set")


def test_keypoints_are_not_read_as_polygon():
    write_single_image_dataset("yolo").write_text("0 0.25 0.5 0.25 0.5 0.9 0.9 0.1 0.1")
    write_file("data.yaml", f"train: images\nkpt_shape: [2, 2]\n{NAMES}")
    assert read_single_image_boxes()[0] == BOXES[:1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("[no, 1.0]", ["no", "1.0"]),
        ("\n  1: null\n  0: '漏油 '", ["漏油", "null"]),
        ("\n- on\n- 007\nnc: 2", ["on", "007"]),
    ],
)
def test_class_names_stay_literal_strings(names, expected):
    write_single_image_dataset("yolo")
    write_file("data.yaml", f"train: images\nnames: {names}")
    assert [box[0] for box in read_single_image_boxes()[0]] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names: [leak, rust", "line 2: not valid YAML"),
        ("nc: 2", "no `names`"),
        (f"nc: 3\n{NAMES}", "`nc`"),
        ("names: [leak, leak]", "twice"),
        ("a: &a [x]\nnames: [" + "*a, " * 30 + "]", "aliases"),
        ("names: " + "[" * 5000, "YAML"),
        ("names: !!python/object/apply:os.mkdir [[sprung]]", "`names` must be"),
    ],
)
def test_reader_rejects_invalid_config(text, cause):
    write_single_image_dataset("yolo")
    write_file("data.yaml", f"train: images\n{text}")
    with pytest.raises(UserError, match=rf"data\.yaml: .*{cause}"):
        read_dataset("set")


@pytest.mark.parametrize(
    "paths",
    [
        "train: train/images\nval: valid/images",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /gone/away\ntrain: ./train/images/\nval: [valid/images]\ntest:",
        "train: D:\\sets\\old\\train\\images\nval: D:\\sets\\old\\Valid\\images",
        "train: /content/set/train\nval: /content/set/valid",
        "Train: [train/images/a.jpg]\nValidation: valid",
        "train: lists/a.txt\nval: lists/b.txt",
        "",
    ],
)
def test_config_resolves_split_path_variants(paths):
    write_labelled_image("train/images/a.jpg", "train/labels/a.txt")
    write_labelled_image("valid/images/b.jpg", "valid/labels/b.txt")
    if "lists" in paths:
        write_file("lists/a.txt", "./train/images/a.jpg\n\n")
        write_file("lists/b.txt", "C:\\old\\valid\\images\\b.jpg\r\n")
    write_file("data.yaml", f"{paths}\n{NAMES}")
    assert read_splits() == read_splits("set/data.yaml") == {"train": ["a"], "val": ["b"]}
    assert list(read_contents()[0].values()) == [BOXES, BOXES]


def test_config_prefers_local_files_over_declared_path():
    write_single_image_dataset("yolo")
    shutil.copytree("set", "original")
    config = write_file("data.yaml", f"path: {Path('original').resolve()}\ntrain: images\n{NAMES}")
    assert read_dataset("set").images[0].path.parts[-3] == "set"
    Path("lone").mkdir()
    shutil.copy(config, "lone")
    assert read_contents("lone") == ({"../original/images/a.jpg": BOXES}, "")


def test_pairing_folds_unicode_file_names():
    stems = ["line.4.a", "line.4.b", "变电站/漏油 1", "[x] 100%", "café"]
    for stem in stems:
        write_labelled_image(f"Images/{stem}.JPG", f"Labels/{unicodedata.normalize('NFD', stem)}.TXT")
    write_file("data.yaml", f"train: images\n{NAMES}")
    assert read_contents() == ({f"Images/{stem}.JPG": BOXES for stem in stems}, "")


def test_unpaired_files_are_reported():
    write_single_image_dataset("yolo")
    (
        write_image("images/empty.jpg"),
        write_file("labels/empty.txt", ""),
        write_image("images/missing.jpg"),
        write_file("labels/stray.txt", ""),
    )
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {"images/a.jpg": BOXES, "images/empty.jpg": [], "images/missing.jpg": []}
    assert {line.split(":")[0] for line in problems.splitlines()} == {"images/missing.jpg", "labels/stray.txt"}


def test_labelimg_directories_use_local_class_lists():
    for directory, classes in (("monday", "oil leak\nrust\n"), ("tuesday", "rust\r\noil leak\r\n\r\n")):
        write_labelled_image(f"{directory}/a.jpg", f"{directory}/a.txt")
        write_file(f"{directory}/classes.txt", classes)
    write_image("tuesday/not yet.jpg")
    boxes_by_image, problems = read_contents()
    assert [[box[0] for box in boxes] for boxes in boxes_by_image.values()] == [
        ["oil leak", "rust"],
        ["rust", "oil leak"],
    ]
    assert problems.startswith("tuesday/not yet.jpg: left out")


def test_label_file_matching_two_images_is_rejected():
    write_single_image_dataset("yolo")
    write_image("images/a.png")
    with pytest.raises(UserError, match=r"a\.jpg or to images/a\.png"):
        read_dataset("set")


def test_split_without_labels_is_rejected():
    write_labelled_image("images/train/a.jpg", "labels/train/a.txt")
    write_image("images/val/b.jpg")
    write_file("data.yaml", f"train: images/train\nval: images/val\n{NAMES}")
    with pytest.raises(UserError, match="none of the 1 val images"):
        read_dataset("set")
