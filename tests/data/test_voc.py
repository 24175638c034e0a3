"""Tests of the VOC reader."""

import pytest

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_voc_xml,
    read_contents,
    read_single_image_boxes,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)


@pytest.mark.parametrize(
    ("declared", "actual"),
    [("GBK", "gbk"), ("gb2312", "gbk"), ("Shift_JIS", "sjis"), ("UTF-16", "utf-16"), ("utf-16", "utf-8")],
)
def test_voc_uses_declared_encoding(declared, actual):
    text = f'<?xml version="1.0" encoding="{declared}"?>\n' + make_voc_xml([("漏油", 1, 2, 3, 4)])
    write_single_image_dataset("voc").write_bytes(text.encode(actual))
    assert read_single_image_boxes() == ([("漏油", 1, 2, 3, 4)], "")


def test_voc_rejects_undeclared_encoding():
    write_single_image_dataset("voc").write_bytes(make_voc_xml([("漏油", 1, 2, 3, 4)]).encode("gbk"))
    with pytest.raises(UserError, match=r"a\.xml: line 3: .*UTF-8"):
        read_dataset("set")


def test_voc_accepts_syntax_variants():
    part = "<part><name>bolt</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    text = make_voc_xml([("\n oil &amp; dirt ", 6.75, " 9.25 ", 25.5, 30)], inner_xml=f"<difficult>0</difficult>{part}")
    write_single_image_dataset("voc").write_text(text)
    assert read_single_image_boxes() == ([("oil & dirt", 6.75, 9.25, 25.5, 30)], "")


@pytest.mark.parametrize("entity", ['SYSTEM "secret.txt"', '"' + "lol" * 9 + '"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_voc_rejects_xml_entities(entity, encoding):
    text = f"<!DOCTYPE annotation [<!ENTITY e {entity}>]>" + make_voc_xml([("&e;", 1, 2, 3, 4)])
    write_single_image_dataset("voc").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match="entities"):
        read_dataset("set")


def test_voc_image_sets_assign_splits():
    for name in "abcde":
        write_image(f"VOC2007/JPEGImages/{name}.jpg"), write_image(f"VOC2007/SegmentationClass/{name}.png")
        write_file(f"VOC2007/Annotations/{name}.xml", make_voc_xml())
    for name, text in {"train": "a\r\n", "val": "b", "trainval": "a\nb\nc", "test": "d.jpg", "leak_val": "a 1"}.items():
        write_file(f"VOC2007/ImageSets/Main/{name}.txt", text)
    assert read_splits() == {"train": ["a", "c"], "val": ["b"], "test": ["d"]}
    assert read_contents()[1].startswith("VOC2007/JPEGImages/e.jpg: left out")


def test_voc_pairs_by_stem_within_directory():
    for site, boxes in (("north", BOXES[:1]), ("south", BOXES[1:]), ("west", [])):
        write_image(f"images/{site}/1.jpg"), write_file(f"xml/{site}/1.xml", make_voc_xml(boxes, filename="2.jpg"))
    write_image("images/north/2.jpg"), write_file("xml/north/3.xml", make_voc_xml())
    boxes_by_image, problems = read_contents()
    assert boxes_by_image == {"images/north/1.jpg": BOXES[:1], "images/south/1.jpg": BOXES[1:], "images/west/1.jpg": []}
    assert [line.split(":")[0] for line in problems.splitlines()] == ["images/north/2.jpg", "xml/north/3.xml"]


def test_voc_filename_breaks_stem_ties():
    label = write_single_image_dataset("voc")
    write_image("a.png")
    with pytest.raises(UserError, match="could belong"):
        read_dataset("set")
    label.write_text(make_voc_xml(filename="a.png"))
    assert list(read_contents()[0]) == ["a.png"]
