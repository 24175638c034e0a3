"""Tests of the validation policy, which is the same for every format."""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset, reader
from sa_yolo.io.images import decode_image
from tests.data.sets import (
    BOXES,
    FORMATS,
    make_voc_xml,
    make_yolo_rows,
    read_contents,
    read_single_image_boxes,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)

each_format = pytest.mark.parametrize("format", FORMATS)
each_format_with_size = pytest.mark.parametrize("format", ["voc", "coco", "labelme", "supervisely", "cvat"])
SPAN_STRATEGY = st.lists(st.integers(0, 48), min_size=2, max_size=2, unique=True).map(sorted)
BOX_STRATEGY = st.builds(
    lambda name, xs, ys: (name, xs[0], ys[0], xs[1], ys[1]),
    st.sampled_from(["leak", "rust"]),
    SPAN_STRATEGY,
    SPAN_STRATEGY,
)


@given(st.sampled_from(list(FORMATS)), st.lists(BOX_STRATEGY, max_size=5, unique=True))
def test_boxes_round_trip_in_each_format(format, boxes):
    assume(boxes or format != "via")  # an image without a region is unlabelled
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_single_image_dataset(format, boxes)
        assert read_dataset("set").format == format
        assert read_single_image_boxes() == (boxes, "")


@each_format
@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_reader_accepts_platform_specific_files(format, line_end):
    label_file = write_single_image_dataset(format)
    for path in {label_file, *Path("set").glob("*.yaml")}:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", line_end))
    for system_file in (
        f"._{label_file.name}",
        "._a.jpg",
        ".DS_Store",
        "Thumbs.db",
        "__MACOSX/a.jpg",
        ".ipynb_checkpoints/a.txt",
    ):
        write_file(label_file.parent.relative_to("set") / system_file, b"\0\5\x16\7")
    assert read_single_image_boxes() == (BOXES, "")


@each_format
def test_safe_repairs_are_reported(format):
    label_file = write_single_image_dataset(
        format, [("leak", 50, -1, 66, 20), BOXES[0], BOXES[0], ("rust", 65, 5, 67, 9)]
    )
    original_bytes = label_file.read_bytes()
    boxes, problems = read_single_image_boxes()
    assert boxes == [("leak", 50, 0, 64, 20), BOXES[0]]
    assert [label_file.name in line for line in problems.splitlines()] == [True] * 3
    assert all(word in problems for word in ("clipped", "duplicate", "zero area"))
    assert label_file.read_bytes() == original_bytes


@pytest.mark.parametrize("format", ["yolo", "voc", "coco"])
def test_reversed_corners_are_reordered(format):
    write_single_image_dataset(format, [("leak", 24, 36, 8, 12)])
    boxes, problems = read_single_image_boxes()
    assert boxes == BOXES[:1]
    assert "in order" in problems


@each_format
@pytest.mark.parametrize(("x2", "cause"), [(300, "far outside"), (float("nan"), "finite"), (float("inf"), "finite")])
def test_invalid_coordinates_are_rejected(format, x2, cause):
    label_file = write_single_image_dataset(format, [BOXES[0], ("leak", 8, 12, x2, 36)])
    with pytest.raises(UserError, match=rf"{label_file.name}: [\w ,]+ 2: .*{cause}"):
        read_dataset("set")


@each_format
@pytest.mark.parametrize("damage", [lambda text: text[:-25], lambda text: text.decode().encode("utf-32")])
def test_damaged_label_file_error_has_line_number(format, damage):
    label_file = write_single_image_dataset(format)
    label_file.write_bytes(
        damage(label_file.read_bytes()) if format != "yolo" else damage(label_file.read_bytes() + b"1 0.5" + b" " * 25)
    )
    with pytest.raises(UserError, match=rf"{label_file.name}: line \d"):
        read_dataset("set")


@each_format_with_size
def test_declared_size_must_match_image(format):
    label_file = write_single_image_dataset(format, size=(0, 0))
    assert read_single_image_boxes()[0] == BOXES
    assert label_file.name in read_single_image_boxes()[1]
    for size in ((100, 60), (48, 64)):
        write_single_image_dataset(format, size=size)
        with pytest.raises(UserError, match=f"{size[0]}x{size[1]}"):
            read_dataset("set")


@each_format_with_size
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_in_stored_orientation_are_exif_transposed(format, orientation):
    write_single_image_dataset(format, BOXES[:1], orientation=orientation)
    (labelled_image,) = read_dataset("set").images
    stored = Image.open(labelled_image.path)
    marked = Image.new("RGB", stored.size)
    marked.paste("white", BOXES[0][1:])
    marked.save("marked.png", exif=stored.getexif())
    rows, columns = np.nonzero(decode_image("marked.png")[..., 0])
    assert (labelled_image.width, labelled_image.height) == (48, 64)
    assert labelled_image.instances.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


@each_format
def test_exif_transposed_boxes_are_unchanged(format):
    write_single_image_dataset(format, BOXES[:1], size=(48, 64), orientation=6)
    boxes, problems = read_single_image_boxes()
    assert boxes == BOXES[:1]
    assert ("assumed to be EXIF-transposed" in problems) == (format == "via")  # VIA declares no image size


def test_error_lists_all_invalid_files():
    for name, text in {
        "a": make_voc_xml(),
        "b": "<annotation>",
        "c": make_voc_xml(size=(9, 9)),
        "d": make_voc_xml([("", 1, 1, 5, 5)]),
    }.items():
        write_image(f"{name}.jpg")
        write_file(f"{name}.xml", text)
    with pytest.raises(UserError, match=r"(?s)these 3 files.*b\.xml.*c\.xml.*d\.xml"):
        read_dataset("set")


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", "half"])
def test_unreadable_image_is_skipped_with_problem(content):
    write_single_image_dataset("voc")
    write_image("b.jpg", size=(64, 48))
    complete_jpeg = Path("set/b.jpg").read_bytes()
    write_file("b.jpg", complete_jpeg[:-300] if content == "half" else content)
    write_file("b.xml", make_voc_xml())
    boxes_by_image, problems = read_contents()
    assert list(boxes_by_image) == ["a.jpg"]
    assert "b.jpg: left out" in problems


def test_oversized_label_file_is_rejected():
    with write_single_image_dataset("yolo").open("ab") as file:
        file.truncate(reader.MAX_LABEL_BYTES + 1)
    with pytest.raises(UserError, match=r"a\.txt: .*limit"):
        read_dataset("set")


def test_two_formats_require_format_flag():
    write_single_image_dataset("voc")
    write_file("a.txt", "A caption, which is no label file.")
    assert read_dataset("set").format == "voc"
    write_file("a.txt", make_yolo_rows(BOXES[:1]))
    with pytest.raises(UserError, match=r"yolo.*voc.*--data\.format"):
        read_dataset("set")
    assert [len(read_contents(format=format)[0]["a.jpg"]) for format in ("yolo", "voc")] == [1, 2]


def test_directory_without_labels_is_rejected():
    write_image("a.jpg")
    with pytest.raises(UserError, match="set contains 1 images, and no labels"):
        read_dataset("set")


def test_symlinks_are_followed_without_cycles():
    write_single_image_dataset("voc")
    Path("linked").mkdir()
    Path("linked/photos").symlink_to(Path("set").resolve())
    Path("set/again").symlink_to(Path("linked").resolve())
    assert read_contents("linked") == ({"photos/a.jpg": BOXES}, "")


def test_split_directories_are_distinguished_from_site_names():
    directories = {
        "a": "Training set",
        "b": "oil_val2024",
        "c": "test_images",
        "d": "Test Bay",
        "e": "Val d'Or",
        "f": "latest",
    }
    for name, directory in directories.items():
        write_image(f"{directory}/{name}.jpg"), write_file(f"{directory}/{name}.xml", make_voc_xml())
    assert {split: sorted(names) for split, names in read_splits().items()} == {
        "train": list("adef"),
        "val": ["b"],
        "test": ["c"],
    }
