"""Tests of pairing label files with images, and of reporting unpaired files."""

import os
from pathlib import Path

import pytest

from sa_yolo import UserError
from sa_yolo.data.formats import headers, read_dataset
from sa_yolo.io.files import OUTPUT_MARKER
from tests.data.sets import (
    BOXES,
    FORMATS,
    make_coco_json,
    make_voc_xml,
    make_yolo_rows,
    read_contents,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)

LEAK, RUST = BOXES
each_sidecar_format = pytest.mark.parametrize("format", ["yolo", "voc", "labelme"])


def write_label(format, stem, boxes):
    _, example, writer = FORMATS[format]
    write_file("classes.txt", "leak\nrust\n")
    write_file(stem + Path(example).suffix, writer(boxes))


@each_sidecar_format
def test_labels_match_from_any_directory(format):
    write_image("Faulty/pole (1).JPG")
    write_image("Sound/pole 2.JPG")
    write_label(format, "my labels/pole (1)", BOXES)
    write_label(format, "my labels/pole_2", [RUST])
    assert read_contents() == ({"Faulty/pole (1).JPG": BOXES, "Sound/pole 2.JPG": [RUST]}, "")


@each_sidecar_format
def test_ambiguous_stem_is_rejected(format):
    write_image("Faulty/1.jpg")
    write_image("Sound/1.jpg")
    write_label(format, "my labels/1", BOXES)
    with pytest.raises(UserError, match=r"could belong to Faulty/1\.jpg or to Sound/1\.jpg"):
        read_dataset("set")


@each_sidecar_format
def test_label_files_merge_unless_conflicting(format):
    write_image("images/a.jpg")
    write_label(format, "labels/leaks/a", [LEAK])
    write_label(format, "labels/rust/a", [RUST])
    assert read_contents() == ({"images/a.jpg": BOXES}, "")
    write_label(format, "labels/rust/a", BOXES)
    assert read_contents() == ({"images/a.jpg": BOXES}, "")
    write_label(format, "labels/rust/a", [RUST, ("leak", 1, 1, 9, 9)])
    with pytest.raises(UserError, match="different 'leak' boxes"):
        read_dataset("set")


def test_coco_file_with_new_class_merges_into_splits():
    write_image("images/a.jpg")
    write_file("val.json", make_coco_json([LEAK]))
    write_file("rust.json", make_coco_json([RUST]))
    assert read_contents() == ({"images/a.jpg": BOXES}, "")
    assert read_splits() == {"val": ["a"]}


def test_orphan_label_does_not_match_same_named_image():
    write_image("images/north/1.jpg")
    write_image("images/south/2.jpg")
    write_file("xml/north/1.xml", make_voc_xml([LEAK]))
    write_file("xml/south/1.xml", make_voc_xml([RUST]))
    with pytest.raises(UserError, match="seem to be of two images"):
        read_dataset("set")


def test_yolo_label_backup_is_skipped():
    write_single_image_dataset("yolo", [LEAK])
    write_image("images/cleared.jpg")
    write_file("labels_old/a.txt", make_yolo_rows([("leak", 1, 1, 9, 9)]))
    write_file("labels_old/cleared.txt", make_yolo_rows())
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {"images/a.jpg": [LEAK], "images/cleared.jpg": []}
    assert problems.count("its directory repeats") == 2
    write_file("labels_old/a.txt", make_yolo_rows([RUST]))
    assert read_contents()[0]["images/a.jpg"] == BOXES


def test_date_is_not_upload_prefix():
    write_single_image_dataset("voc")
    write_image("tank.jpg")
    write_file("20240501-tank.xml", make_voc_xml())
    assert list(read_contents()[0]) == ["a.jpg"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("boxes.csv", "filename,class,x1,y1,x2,y2\nb.jpg,leak,1,2,3,4\n"),
        ("export.json", [{"picture": "b.jpg", "annotations": [{"label": "leak", "coordinates": {"x": 1}}]}]),
        ("od.jsonl", '{"filename": "b.jpg", "detection": {"instances": [{"bbox": [1, 2, 3, 4]}]}}'),
        ("list.txt", "b.jpg 1,2,3,4,0\n"),
    ],
)
def test_unsupported_label_file_is_reported(name, content):
    write_image("b.jpg")
    write_file(name, content)
    write_file("flights.csv", "image,flight\nb.jpg,7\n")
    with pytest.raises(UserError, match=f"{name}: not understood"):
        read_dataset("set")
    write_single_image_dataset("voc")
    problems = read_contents()[1]
    assert f"{name}: not understood" in problems
    assert "flights" not in problems


def test_raw_file_is_reported_only_without_jpeg():
    write_single_image_dataset("voc")
    write_file("a.DNG", b"raw")
    write_file("b.DNG", b"raw")
    assert read_contents()[1].startswith("b.DNG: left out: a RAW file")


@pytest.mark.parametrize("marker_files", [[OUTPUT_MARKER], ["detections.json", "detections.csv"]])
def test_annotated_output_images_are_rejected(marker_files):
    write_image("pictures/a.jpg")
    write_file("pictures/a.xml", make_voc_xml())
    assert list(read_contents()[0]) == ["pictures/a.jpg"]
    for name in marker_files:
        write_file(name, "")
    for path in ("set", "set/pictures"):
        with pytest.raises(UserError, match=r"drew boxes on|marked as wholly checked"):
            read_dataset(path)


def test_header_is_cached_until_image_changes(monkeypatch):
    monkeypatch.setattr(headers, "MIN_IMAGES_TO_CACHE", 1)
    write_single_image_dataset("yolo")
    read_dataset("set")
    with monkeypatch.context() as patch:
        patch.setattr(headers, "read_header", None)
        assert read_dataset("set").images[0].width == 64
    original_stat = os.stat("set/images/a.jpg")
    write_image("images/a.jpg", size=(80, 48))
    os.utime("set/images/a.jpg", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert read_dataset("set").images[0].width == 80


def test_header_cache_distinguishes_similar_jpeg_prefixes():
    for name, size, orientation in (("a", (64, 48), 1), ("b", (64, 48), 1), ("c", (64, 49), 1), ("d", (64, 48), 6)):
        write_image(f"images/{name}.jpg", ord(name), size, orientation)
        write_file(f"labels/{name}.txt", make_yolo_rows())
    write_file("images/e.jpg", Path("set/images/a.jpg").read_bytes()[:-300])
    sizes = [(labelled_image.width, labelled_image.height) for labelled_image in read_dataset("set").images]
    assert sizes == [(64, 48), (64, 48), (64, 49), (48, 64)]


def test_converted_labels_take_precedence_over_native_export():
    write_single_image_dataset("cvat")
    write_single_image_dataset("yolo", [LEAK])
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {"images/a.jpg": [LEAK]}
    assert problems == "annotations.xml: not used: the yolo labels are read; --data.format cvat reads it"
    assert read_contents(format="cvat") == ({"images/a.jpg": BOXES}, "")
