"""Tests of CVAT's exports, in the layouts that CVAT writes."""

import io
import math

import numpy as np
import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.formats import read_dataset
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_cvat_xml,
    make_voc_xml,
    make_yolo_rows,
    read_contents,
    read_ignored_regions,
    read_polygon_areas,
    read_single_image_boxes,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)

# The box (12, 19, 52, 29), rotated clockwise by the angle whose cosine is 0.8 and whose sine is 0.6.
UNROTATED_BOX = ("leak", 12, 19, 52, 29)
DEGREES = math.degrees(math.atan2(3, 4))
ROTATED_BOUNDS = ("leak", 13, 8, 51, 40)
SUBSETS = {"Train": "train", "Validation": "val", "Test": "test", "north line": "train"}
SPLITS = {"train": ["p0", "p3"], "val": ["p1"], "test": ["p2"]}


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_rotated_xml():
    box = f'<box label="leak" xtl="12" ytl="19" xbr="52" ybr="29" rotation="{DEGREES}"/>'
    write_single_image_dataset("cvat").write_text(make_cvat_xml([], inner_xml=box))


def write_rotated_coco():
    write_single_image_dataset("coco")
    content = make_coco_json([UNROTATED_BOX])
    content["annotations"][0] |= {"segmentation": [], "attributes": {"occluded": False, "rotation": DEGREES}}
    write_file("annotations/instances.json", content)


def write_rotated_voc():
    attribute = f"<attributes><attribute><name>rotation</name><value>{DEGREES}</value></attribute></attributes>"
    write_single_image_dataset("voc").write_text(make_voc_xml([UNROTATED_BOX], inner_xml=attribute))


def write_rotated_yolo():
    corners = np.array([(19, 8), (51, 32), (45, 40), (13, 16)]) / (64, 48)
    write_single_image_dataset("yolo").write_text(" ".join(map(str, [0, *corners.ravel()])))


@pytest.mark.parametrize("write_export", [write_rotated_xml, write_rotated_coco, write_rotated_voc, write_rotated_yolo])
def test_rotated_box_is_equal_across_exports(write_export):
    write_export()
    assert read_single_image_boxes() == ([ROTATED_BOUNDS], "")
    polygon = read_dataset("set").images[0].instances.polygons[0][0]
    assert polygon.round(3).tolist() == [[19, 8], [51, 32], [45, 40], [13, 16]]


def test_overhanging_rotated_box_is_clipped_tightly():
    write_single_image_dataset("yolo").write_text(
        f"0 {-24 / 64} {24 / 48} {8 / 64} {-8 / 48} {24 / 64} {8 / 48} {-8 / 64} {40 / 48}"
    )
    assert read_single_image_boxes()[0] == [("leak", 0, 0, 24, 32)]


def test_xml_reads_each_shape_type():
    shapes = """
        <ellipse label="leak" cx="30" cy="24" rx="20" ry="5" rotation="90"/>
        <mask label="leak" rle="0, 1, 3, 1, 3, 4" left="5" top="7" width="4" height="3"/>
        <polygon label="rust" points="1,1;9,1;1,9" group_id="1"/>
        <polygon label="rust" points="21,21;29,21;21,29" group_id="1"><attribute name="a">b</attribute></polygon>
        <polyline label="wire" points="1,1;9,9"/>
        <tag label="sunny"/>"""
    write_single_image_dataset("cvat").write_text(make_cvat_xml([], inner_xml=shapes))
    boxes, problems = read_single_image_boxes()
    assert boxes == [("leak", 25, 4, 35, 44), ("leak", 5, 7, 9, 10), ("rust", 1, 1, 29, 29)]
    ellipse_area, _, grouped_area = read_polygon_areas()
    assert ellipse_area == pytest.approx(math.pi * 100, rel=0.01)
    assert grouped_area == 64
    assert problems.count("\n") == 0
    assert "shape 5" in problems


def test_project_xml_allows_same_file_name_across_subsets():
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in (("rust", "any"), ("sunny", "tag"), ("leak", "mask"))
    )
    entries = ""
    for subset, name in (("Train", "leak"), ("Validation", "rust")):
        write_image(f"images/{subset}/day 1/a.jpg")
        entries += f'<image name="day 1/a.jpg" subset="{subset}" width="64" height="48">'
        entries += f'<box label="{name}" xtl="1" ytl="2" xbr="3" ybr="4"/></image>'
    write_file(
        "annotations.xml",
        f"<annotations><meta><project><labels>{labels}</labels></project></meta>{entries}</annotations>",
    )
    dataset = read_dataset("set/annotations.xml")
    assert dataset.class_names == ["rust", "leak"]
    assert [dataset.splits[split][0].instances.labels.tolist() for split in ("train", "val")] == [[1], [0]]


def write_tracks(frames):
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(frame == frames[-1])}" xtl="{frame}" ytl="2" xbr="30" ybr="20"/>'
        for frame in frames
    )
    meta = "<task><size>3</size><original_size><width>64</width><height>48</height></original_size></task>"
    write_file(
        "annotations.xml", f'<annotations><meta>{meta}</meta><track id="0" label="leak">{boxes}</track></annotations>'
    )


def test_track_ends_at_outside_frame():
    write_tracks([10, 13, 16])
    for frame in (10, 13, 16):
        write_image(f"images/frame_{frame:06}.PNG")
    boxes_by_image, problems = read_contents()
    assert list(boxes_by_image.values()) == [[("leak", 10, 2, 30, 20)], [("leak", 13, 2, 30, 20)], []]
    assert problems == ""


def test_image_tracks_require_unambiguous_order():
    write_tracks([1, 2])
    for name in ("p1", "p2", "p3"):
        write_image(f"images/{name}.jpg")
    assert [len(boxes) for boxes in read_contents()[0].values()] == [0, 1, 0]
    write_file("images/p3.jpg", b"").unlink()
    write_image("images/p10.jpg")
    with pytest.raises(UserError, match="CVAT for images"):
        read_dataset("set")


@pytest.mark.parametrize(
    ("attributes", "is_object"),
    [({"occluded": False}, True), ({"occluded": False, "is_crowd": True}, False), (None, False)],
)
def test_coco_brush_mask_is_not_crowd(attributes, is_object):
    write_single_image_dataset("coco")
    content = make_coco_json([("leak", 8, 12, 23, 35)])  # CVAT's bbox is 1 px short of its mask
    counts = [8 * 48 + 12, *[24, 24] * 15, 24, 40 * 48 + 12]
    brush_annotation = {"iscrowd": 1, "segmentation": {"counts": counts, "size": [48, 64]}, "attributes": attributes}
    content["annotations"][0] |= brush_annotation
    write_file("annotations/instances.json", content)
    assert read_single_image_boxes() == (BOXES[:1] if is_object else [], "")
    assert len(read_ignored_regions()) == (0 if is_object else 1)


def test_coco_subsets_become_splits():
    for index, subset in enumerate(SUBSETS):
        write_image(f"images/{subset}/p{index}.jpg")
        write_file(f"annotations/instances_{subset}.json", make_coco_json(file_name=f"p{index}.jpg"))
    assert read_splits() == SPLITS


def test_voc_subsets_become_splits():
    for index, subset in enumerate(SUBSETS):
        write_image(f"JPEGImages/p{index}.jpg")
        write_file(f"Annotations/p{index}.xml", make_voc_xml())
        write_file(f"ImageSets/Main/{subset}.txt", f"p{index}\n")
    write_file("ImageSets/Main/leak_Test.txt", "p0 -1\n")
    write_file("labelmap.txt", "leak:1,2,3::\n")
    assert read_splits() == SPLITS
    assert read_contents()[1] == ""


@pytest.mark.parametrize("is_darknet", [True, False])
def test_yolo_subsets_become_splits(is_darknet):
    for index, subset in enumerate(SUBSETS):
        images, labels = [f"obj_{subset}_data"] * 2 if is_darknet else (f"images/{subset}", f"labels/{subset}")
        write_image(f"{images}/p{index}.jpg")
        write_file(f"{labels}/p{index}.txt", make_yolo_rows())
        write_file(f"{subset}.txt", f"data/{images}/p{index}.jpg\n")
    if is_darknet:
        write_file("obj.names", "leak\nrust\n")
    else:
        write_file(
            "data.yaml", "".join(f"{name}: {name}.txt\n" for name in SUBSETS) + "names: {0: leak, 1: rust}\npath: ."
        )
    assert read_splits() == SPLITS
    boxes_by_image, problems = read_contents()
    assert (list(boxes_by_image.values()), problems) == ([BOXES] * 4, "")


@pytest.mark.parametrize("has_boxes", [True, False])
def test_mask_images_become_instances(has_boxes):
    class_mask, instance_mask = np.zeros((2, 48, 64, 3), np.uint8)
    class_mask[6:18, 32:56] = (250, 50, 83)
    instance_mask[6:18, 32:40], instance_mask[6:18, 40:56] = (128, 0, 0), (0, 128, 0)  # two touching instances
    write_image("JPEGImages/a.jpg")
    write_file("SegmentationClass/a.png", encode_png(class_mask))
    write_file("SegmentationObject/a.png", encode_png(instance_mask))
    write_file("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nleak:1,2,3::\nrust:250,50,83::\n")
    if has_boxes:
        write_file("Annotations/a.xml", make_voc_xml(BOXES[:1]))
    mask_boxes = [("rust", 32, 6, 40, 18), ("rust", 40, 6, 56, 18)]
    assert read_single_image_boxes() == (BOXES[:1] + mask_boxes if has_boxes else mask_boxes, "")

    class_mask[0, 0] = (9, 9, 9)
    write_file("SegmentationClass/a.png", encode_png(class_mask))
    with pytest.raises(UserError, match="not in the color map: 9,9,9"):
        read_dataset("set")
