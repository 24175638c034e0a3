"""Tests that every reader and writer keeps holes and parts, and tells masks from boxes."""

import base64
import io
import json
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import coco
from pycocotools import mask as coco_masks

import sa_yolo
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygon_bridges import bridge_rings, remove_bridges
from sa_yolo.core.polygons import compute_polygon_area, create_polygon_column, fill_polygons, trace_polygons
from sa_yolo.data.curation.audit import format_count_table
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.split_files import save_split
from sa_yolo.data.synthetic import SCENARIOS, draw_polygon_scene, write_scenes
from sa_yolo.io.coco_writer import CocoBox, CocoImage, write_coco_annotations
from sa_yolo.io.yolo_writer import write_yolo_polygons
from tests.data import sets
from tests.data.sets import IMAGE_SIZE, read_polygon_areas, write_file, write_image, write_single_image_dataset
from tests.data.test_masks import encode_brush, encode_run_lengths

MASK = np.zeros(IMAGE_SIZE[::-1], bool)
MASK[6:30, 4:28] = True
MASK[12:22, 10:20] = False  # a hole
MASK[15:18, 13:16] = True  # an island in it
MASK[32:40, 40:60] = True  # a separate part
BOX = (4, 6, 60, 40)
RINGS = trace_polygons(MASK)
TRIANGLE = [[8, 12], [24, 12], [8, 36]]
ORIENTED_BOX = [[19, 8], [51, 32], [45, 40], [13, 16]]


def make_rectangle(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def encode_png(mask):
    Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def read_instances(path="set"):
    (image,) = read_dataset(path).images
    return image.instances


def write_yolo_rings(*rings):
    rows = [" ".join(map(str, [0, *(np.array(ring) / IMAGE_SIZE).ravel()])) for ring in rings]
    write_single_image_dataset("yolo").write_text("\n".join(rows))


def write_coco_segmentation(segmentation, box=BOX, **fields):
    content = sets.make_coco_json([("leak", *box)])
    content["annotations"][0] |= {"segmentation": segmentation, **fields}
    write_single_image_dataset("coco").write_text(json.dumps(content))


def write_coco_parts(*rings):
    points = np.concatenate(rings)
    write_coco_segmentation(
        [np.ravel(ring).tolist() for ring in rings], [*points.min(0).tolist(), *points.max(0).tolist()]
    )


def write_cvat_parts(*rings):
    texts = (";".join(f"{x},{y}" for x, y in ring) for ring in rings)
    shapes = "".join(f'<polygon label="leak" points="{text}" group_id="1"/>' for text in texts)
    write_single_image_dataset("cvat").write_text(sets.make_cvat_xml([], inner_xml=shapes))


def write_labelme_shapes(*shapes):
    write_single_image_dataset("labelme").write_text(json.dumps(sets.make_labelme_json() | {"shapes": shapes}))


def write_labelme_parts(*rings):
    write_labelme_shapes(*({"label": "leak", "points": ring, "group_id": 0} for ring in rings))


def write_supervisely_object(**fields):
    content = sets.make_supervisely_json() | {"objects": [{"classTitle": "leak", **fields}]}
    write_single_image_dataset("supervisely").write_text(json.dumps(content))


def write_label_studio_value(**value):
    task = sets.make_label_studio_task([sets.make_label_studio_result(value | {"labels": ["leak"]}, id="a")])
    write_single_image_dataset("label-studio").write_text(json.dumps([task]))


def write_via_ring(ring):
    shape = {"name": "polygon", "all_points_x": ring[:, 0].tolist(), "all_points_y": ring[:, 1].tolist()}
    write_single_image_dataset("via").write_text(json.dumps(sets.make_via_image([(shape, {"kind": "leak"})])))


def write_cvat_mask():
    counts = ",".join(map(str, encode_run_lengths(MASK.ravel())))
    shape = f'<mask label="leak" rle="{counts}" left="0" top="0" width="64" height="48"/>'
    write_single_image_dataset("cvat").write_text(sets.make_cvat_xml([], inner_xml=shape))


def write_mask_images(has_box=False):
    write_image("JPEGImages/a.jpg")
    write_file("labelmap.txt", "leak:255,255,255::\n")
    write_file("SegmentationClass/a.png", encode_png(MASK))
    write_file("SegmentationObject/a.png", encode_png(MASK))
    if has_box:
        write_file("Annotations/a.xml", sets.make_voc_xml([("leak", *BOX)]))


def write_with_yolo_writer():
    instances = Instances(np.float32([BOX]), np.int64([0]), polygons=create_polygon_column([RINGS]))
    write_yolo_polygons(write_single_image_dataset("yolo"), instances, *IMAGE_SIZE)


def write_with_coco_writer():
    image = CocoImage(1, "a.jpg", *IMAGE_SIZE, [CocoBox(1, BOX, polygons=RINGS)])
    write_coco_annotations(write_single_image_dataset("coco"), [image], [(1, "leak")], decimals=2)


MASK_WRITERS = {
    "yolo writer": write_with_yolo_writer,
    "coco writer": write_with_coco_writer,
    "coco rle": lambda: write_coco_segmentation({"size": MASK.shape, "counts": encode_run_lengths(MASK.T.ravel())}),
    "cvat mask": write_cvat_mask,
    "labelme mask": lambda: write_labelme_shapes(
        {"label": "leak", "shape_type": "mask", "points": [[0, 0], [63, 47]]}
        | {"mask": base64.b64encode(encode_png(MASK)).decode()}
    ),
    "label studio brush": lambda: write_label_studio_value(rle=encode_brush(MASK)),
    "label studio polygon": lambda: write_label_studio_value(points=(bridge_rings(RINGS) * 100 / IMAGE_SIZE).tolist()),
    "via polygon": lambda: write_via_ring(bridge_rings(RINGS)),
    "supervisely bitmap": lambda: write_supervisely_object(
        bitmap={"origin": [4, 6], "data": base64.b64encode(zlib.compress(encode_png(MASK[6:, 4:]))).decode()}
    ),
    "mask images": write_mask_images,
    "voc with mask images": lambda: write_mask_images(has_box=True),
}


@pytest.mark.parametrize("name", MASK_WRITERS)
def test_reader_keeps_holes_and_parts(name):
    MASK_WRITERS[name]()
    instances = read_instances()
    assert instances.has_masks.tolist() == [True]
    assert instances.boxes[0] == pytest.approx(BOX, abs=1e-3)
    assert len(instances.polygons[0]) == 4
    assert (fill_polygons(instances.polygons[0], *IMAGE_SIZE) == MASK).all()


def test_written_polygons_are_valid_for_other_tools():
    write_with_coco_writer()
    reference = coco.COCO("set/annotations/instances.json")
    assert (coco_masks.decode(reference.annToRLE(reference.anns[1])) == MASK).all()
    assert len(reference.anns[1]["segmentation"]) == 3
    assert reference.anns[1]["area"] == pytest.approx(MASK.sum(), abs=2)
    assert cv2.contourArea(bridge_rings(RINGS)) == pytest.approx(MASK.sum(), abs=2), "the shoelace formula"


@given(arrays(bool, (7, 9)).filter(np.any))
def test_bridges_round_trip(mask):
    rings = trace_polygons(mask)
    restored = remove_bridges(bridge_rings(rings))
    assert (fill_polygons(restored, 9, 7) == mask).all()
    assert len(restored) == len(rings)
    assert compute_polygon_area(restored) == pytest.approx(compute_polygon_area(rings))


def test_yolo_writer_round_trips_box_beside_polygon():
    polygons = create_polygon_column([None, RINGS])
    instances = Instances(np.float32([[8, 12, 24, 36], BOX]), np.int64([1, 0]), polygons=polygons)
    path = write_single_image_dataset("yolo")
    write_yolo_polygons(path, instances, *IMAGE_SIZE)
    assert len(path.read_text().splitlines()[0].split()) == 9
    assert read_instances().has_polygons.tolist() == [False, True]
    assert read_instances().boxes == pytest.approx(instances.boxes, abs=1e-3)


@pytest.mark.parametrize("write_parts", [write_coco_parts, write_cvat_parts, write_labelme_parts])
def test_overlapping_parts_are_a_union(write_parts):
    write_parts(make_rectangle(0, 0, 20, 10), make_rectangle(10, 5, 30, 20), make_rectangle(2, 2, 4, 4))
    assert read_polygon_areas() == [200 + 300 - 50]


def test_supervisely_interiors_are_holes():
    holes = [make_rectangle(10, 10, 20, 20), make_rectangle(15, 10, 25, 20)]
    write_supervisely_object(
        geometryType="polygon", points={"exterior": make_rectangle(0, 0, 40, 40), "interior": holes}
    )
    assert read_polygon_areas() == [pytest.approx((1600 - 150) * (41 / 40) ** 2)]


@pytest.mark.parametrize("write_ring", [write_yolo_rings, write_coco_parts, write_cvat_parts, write_labelme_parts])
@pytest.mark.parametrize(
    "ring",
    [
        pytest.param([[8, 12], [16, 12], [24, 12], [24, 36], [8, 36], [8, 12]], id="rectangle"),
        pytest.param([[8, 12], [16, 24], [24, 36]], id="collinear"),
    ],
)
def test_polygon_without_shape_is_box_only(write_ring, ring):
    write_ring(ring)
    assert sets.read_single_image_boxes()[0] == [("leak", 8, 12, 24, 36)]
    assert read_polygon_areas() == [None]


@pytest.mark.parametrize(
    ("rings", "task", "expected"),
    [
        ([ORIENTED_BOX], None, [False]),
        ([ORIENTED_BOX, [[-4, 20], [10, 6], [20, 16], [6, 30]]], None, [False, False]),
        ([ORIENTED_BOX], "segment", [True]),
        ([ORIENTED_BOX, [*TRIANGLE, [5, 20], [6, 15]]], None, [True, True]),
        ([[*TRIANGLE, [5, 20]]], None, [True]),
        ([[*TRIANGLE, [5, 20]]], "obb", [False]),
    ],
)
def test_oriented_boxes_keep_polygons_but_are_not_masks(rings, task, expected):
    write_yolo_rings(*rings)
    write_file("data.yaml", {"train": "images", "names": ["leak"], "task": task})
    assert read_instances().has_polygons.all()
    assert read_instances().has_masks.tolist() == expected


@pytest.mark.parametrize(("shape_type", "expected"), [("polygon", True), ("rotation", False)])
def test_declared_shape_type_decides_on_mask(shape_type, expected):
    write_labelme_shapes({"label": "leak", "points": ORIENTED_BOX, "shape_type": shape_type})
    assert read_instances().has_masks.tolist() == [expected]


@pytest.mark.parametrize(("box", "expected"), [((2, 6, 30, 44), 192), ((8, 12, 25, 37), 192), ((40, 2, 60, 20), None)])
def test_coco_keeps_bbox_with_its_polygon(box, expected):
    write_coco_segmentation([np.ravel(TRIANGLE).tolist()], box)
    boxes, problems = sets.read_single_image_boxes()
    assert boxes == [("leak", *box)]
    assert read_polygon_areas() == [expected]
    assert ("does not match its bbox" in problems) == (expected is None)


@pytest.mark.parametrize("ring", [[8, 12, 25, 37, 8, 12], [8, 12, 8, 12, 8, 12]])
def test_coco_polygon_without_area_is_listed(ring):
    write_coco_segmentation([ring], (8, 12, 25, 37))
    boxes, problems = sets.read_single_image_boxes()
    assert boxes == [("leak", 8, 12, 25, 37)]
    assert "segmentation without an area dropped" in problems


def test_clipping_keeps_hole():
    rings = [np.float32(make_rectangle(-4, 0, 20, 20)), np.float32(make_rectangle(-2, 5, 5, 10))]
    write_yolo_rings(bridge_rings(rings))
    assert read_polygon_areas() == [pytest.approx(400 - 25)]


def test_exif_transposition_keeps_hole():
    write_cvat_mask()
    write_image("images/a.jpg", orientation=6)
    assert (fill_polygons(read_instances().polygons[0], *MASK.shape) == np.rot90(MASK, -1)).all()


def test_duplicate_boxes_keep_distinct_polygons():
    write_yolo_rings(make_rectangle(8, 12, 24, 36), TRIANGLE, TRIANGLE, [[24, 36], *TRIANGLE[1:]])
    assert read_polygon_areas() == [192, 192]


@pytest.mark.parametrize("is_box_first", [True, False])
def test_joined_datasets_keep_polygons_through_split(is_box_first):
    write_with_coco_writer()
    write_file("annotations.xml", sets.make_cvat_xml([("leak", *BOX)]))
    paths = ["set/annotations/instances.json", "set/annotations.xml"]
    save_split(Path("lists"), read_dataset(paths[::-1] if is_box_first else paths), 0)
    assert (fill_polygons(read_instances("lists").polygons[0], *IMAGE_SIZE) == MASK).all()


def test_check_reports_polygons():
    write_yolo_rings(TRIANGLE, make_rectangle(30, 30, 40, 40))
    result = sa_yolo.check("set", quick=True)
    assert format_count_table(result.labelled).splitlines()[-1].split() == ["with", "polygons", "1"]
    assert [box.get("polygons") for box in result.as_json()["images"][0]["boxes"]] == [[TRIANGLE], None]


def test_synthetic_polygons_match_scenes():
    write_scenes(Path("scenes"), 6, with_polygons=True)
    ring_counts = []
    for image in read_dataset("scenes").images:
        index = int(image.path.stem[-5:])
        _, expected = draw_polygon_scene(SCENARIOS[index % 4], np.random.default_rng(index))
        assert image.instances.boxes == pytest.approx(expected.boxes, abs=1e-3)
        assert image.instances.area_px == pytest.approx(expected.area_px, rel=1e-4)
        ring_counts += map(len, image.instances.polygons)
    assert max(ring_counts) > 1
