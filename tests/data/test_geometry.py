"""Polygons and ignored regions under training augmentation."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sa_yolo.config.settings import Augmentation
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import clip_polygons, compute_polygon_bounds, create_polygon_column, fill_polygons
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import dataset, geometry
from sa_yolo.data.loading.augmentation import Augmenter, ImageSample
from sa_yolo.data.loading.crops import TileCropper

# A thick, slanted L. Its box is mostly empty, so clipping or rotating the box alone is far from tight.
POLYGON = np.float32([(20, 24), (34, 10), (70, 46), (104, 12), (118, 26), (70, 74)])
TRANSFORMS = [
    [],
    [{"name": "HorizontalFlip"}, {"name": "VerticalFlip"}],
    [{"name": "Rotate", "limit": 180, "p": 1}],
    [{"name": "Affine", "rotate": (-60, 60), "shear": (-10, 10), "scale": (0.8, 1.3), "p": 1}],
    [{"name": "D4"}, {"name": "RandomCrop", "height": 96, "width": 96}],
    [{"name": "Perspective", "p": 1}],
]


def create_polygon_instances(polygon):
    polygons = np.empty(1, object)
    polygons[0] = [polygon]
    return Instances(np.concatenate([polygon.min(0), polygon.max(0)])[None], np.int64([0]), polygons=polygons)


def paint_polygon(polygon, width, height):
    """Fill `polygon` with red, supersampled so that its edges are accurate."""
    large = np.zeros((4 * height, 4 * width, 3), np.uint8)
    cv2.fillPoly(large, [(4 * polygon - 0.5).round().astype(np.int32)], (255, 0, 0))
    return cv2.resize(large, (width, height), interpolation=cv2.INTER_AREA)


def get_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def is_red(pixels):
    return pixels[..., 0].astype(int) - pixels[..., 2] > 60


@pytest.mark.parametrize("transforms", TRANSFORMS)
@pytest.mark.parametrize("blank_count", [0, 3])
def test_augmented_box_bounds_visible_polygon(transforms, blank_count):
    blank = ImageSample(np.zeros((84, 128, 3), np.uint8), Instances.create_empty())
    inputs = [ImageSample(paint_polygon(POLYGON, 128, 84), create_polygon_instances(POLYGON))] + [blank] * blank_count
    augmenter = Augmenter(Augmentation(shift=0.3, transforms=transforms), (128, 96))
    samples = [augmenter(inputs, np.random.default_rng(seed)) for seed in range(20)]
    nonempty = [sample for sample in samples if len(sample.instances)]
    assert len(nonempty) > 12
    for pixels, instances in nonempty:
        np.testing.assert_allclose(instances.boxes[0], get_mask_bounds(is_red(pixels)), atol=2.5)


@pytest.mark.parametrize("transforms", [*TRANSFORMS, [{"name": "GridDistortion", "p": 1}]])
@pytest.mark.parametrize("blank_count", [0, 3])
def test_augmented_polygon_keeps_hole_and_parts(transforms, blank_count):
    rings = [np.float32(ring) for ring in (POLYGON, [(58, 50), (82, 50), (70, 64)], [(4, 50), (36, 80), (4, 80)])]
    pixels = np.zeros((84, 128, 3), np.uint8)
    pixels[fill_polygons(rings, 128, 84), 0] = 255
    instances = Instances(compute_polygon_bounds(rings)[None], np.int64([0]), polygons=create_polygon_column([rings]))
    blank = ImageSample(np.zeros_like(pixels), Instances.create_empty())
    augmenter = Augmenter(Augmentation(shift=0.3, transforms=transforms), (128, 96))
    inputs = [ImageSample(pixels, instances), *[blank] * blank_count]
    samples = [augmenter(inputs, np.random.default_rng(seed)) for seed in range(10)]
    nonempty = [sample for sample in samples if len(sample.instances)]
    assert len(nonempty) > 5
    for pixels, instances in nonempty:
        mask = fill_polygons(clip_polygons(instances.polygons[0], instances.boxes[0]), *pixels.shape[1::-1])
        differs = (mask != is_red(pixels)).astype(np.uint8)
        assert not cv2.erode(differs, np.ones((3, 3))).any(), "they may differ only along an edge"


def test_tile_box_bounds_visible_polygon(tmp_path):
    polygon = POLYGON * 3
    Image.fromarray(paint_polygon(polygon, 400, 260)).save(tmp_path / "a.png")
    large_image = LabelledImage(tmp_path / "a.png", 400, 260, create_polygon_instances(polygon))
    cropper = TileCropper(ImageCache(96), 160)
    tiles = [cropper.sample_tile(large_image, np.random.default_rng(seed)) for seed in range(30)]
    nonempty = [tile for tile in tiles if tile and len(tile.instances)]
    assert len(nonempty) > 12
    for pixels, instances in nonempty:
        np.testing.assert_allclose(instances.boxes[0], get_mask_bounds(is_red(pixels)), atol=2)


@given(st.integers(0, 10_000))
def test_clipped_bounds_contain_intersection(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.integers(0, 30, (7, 2)).astype(np.float32)  # it may self-intersect, or follow the window's edge
    box = np.sort(rng.choice(30, (2, 2), replace=False), 0).ravel()
    bounds = geometry.compute_clipped_bounds([polygon], geometry.get_corners(box))
    for point in rng.uniform(box[:2], box[2:], (50, 2)):
        if cv2.pointPolygonTest(polygon, point.tolist(), False) > 0:
            assert (bounds[:2] <= point).all()
            assert (point <= bounds[2:]).all()


def test_clip_instances_drops_polygon_around_window():
    ring = np.float32([(-9, -9), (49, -9), (49, 49), (-9, 49), (-9, 45), (45, 45), (45, -5), (-9, -5)])
    assert len(geometry.clip_instances(create_polygon_instances(ring), 40, 40)) == 0
    assert geometry.clip_instances(create_polygon_instances(ring[:4]), 40, 40).boxes.tolist() == [[0, 0, 40, 40]]


@pytest.mark.parametrize(
    "entry", [{"name": "GridDistortion", "p": 1}, {"name": "Rotate", "border_mode": cv2.BORDER_REFLECT_101, "p": 1}]
)
def test_non_projective_transform_falls_back_to_boxes(entry):
    region = Instances(np.float32([[0, 0, 9, 9]]), np.int64([1]), ignored=np.array([True]))
    pixels = paint_polygon(POLYGON, 128, 84)
    augmenter = Augmenter(Augmentation(transforms=[entry]), 128)
    boxed = augmenter(
        [ImageSample(pixels, Instances(create_polygon_instances(POLYGON).boxes, np.int64([0])))],
        np.random.default_rng(0),
    )
    region = geometry.transform_instances(region, shift=40)
    sample = augmenter(
        [ImageSample(pixels, Instances.concatenate([create_polygon_instances(POLYGON), region]))],
        np.random.default_rng(0),
    )
    assert sample.instances.boxes.tolist() == [*boxed.instances.boxes.tolist(), [0, 0, 128, 128]]


@pytest.fixture
def joined_images(tmp_path):
    """A red image whose dataset does not label class 1, and a blue one whose dataset does."""
    instances = Instances(np.float32([[100, 80, 150, 120]]), np.int64([0]))
    for colour in ("red", "blue"):
        Image.new("RGB", (256, 192), colour).save(tmp_path / f"{colour}.png")
    red = LabelledImage(tmp_path / "red.png", 256, 192, instances, unlabelled_classes=(1,))
    return [red, LabelledImage(tmp_path / "blue.png", 256, 192, instances)]


@pytest.mark.parametrize("transforms", [TRANSFORMS[0], TRANSFORMS[1], TRANSFORMS[4]])
@pytest.mark.parametrize(("focus", "tile_size"), [(True, None), (False, None), (True, 128)])
def test_unlabelled_class_is_ignored_on_its_image(joined_images, transforms, focus, tile_size):
    augmenter = Augmenter(Augmentation(mosaic=0.7, focus=focus, transforms=transforms), (128, 96))
    training_dataset = dataset.TrainingDataset(joined_images, ImageCache(128), augmenter, 0, 100, tile_size)
    batch = dataset.collate_batch([training_dataset[dataset.SampleKey(epoch % 2, epoch)] for epoch in range(12)])
    assert set(batch.labels.unique().tolist()) == {0, -1, -3}
    for image, boxes, labels in zip(batch.images.permute(0, 2, 3, 1).numpy(), batch.boxes, batch.labels, strict=True):
        covered = np.zeros(image.shape[:2], np.uint8)
        for left, top, right, bottom in boxes[labels == -3].round().int().tolist():
            covered[top:bottom, left:right] = 1
        differs = (covered != is_red(image)).astype(np.uint8)
        assert not cv2.erode(differs, np.ones((4, 4))).any(), "they may differ only along an edge"


def test_evaluation_dataset_includes_ignored_regions(joined_images):
    evaluation_dataset = dataset.EvaluationDataset(joined_images, [Letterbox(256, 192, 128)] * 2, ImageCache(128))
    batch = dataset.collate_batch([evaluation_dataset[0], evaluation_dataset[1]])
    assert batch.labels.tolist() == [[0, -3], [0, -1]]
    assert batch.boxes[0, 1].tolist() == [0, 16, 128, 112]


@pytest.mark.parametrize("tile_size", [None, 128])
def test_sampling_never_targets_ignored_regions(joined_images, tile_size):
    plain_image = joined_images[1]
    crowds = Instances(np.float32([[0, 0, 20, 20]] * 5), np.zeros(5, np.int64), ignored=np.ones(5, bool))
    crowded = replace(plain_image, instances=Instances.concatenate([crowds, plain_image.instances]))
    assert dataset.compute_image_weights(
        [crowded, plain_image, replace(plain_image, instances=crowds)], []
    ).tolist() == [
        0.5,
        0.5,
        0,
    ]

    augmenter = Augmenter(Augmentation(transforms=[{"name": "BBoxSafeRandomCrop"}]), 128)
    for epoch in range(5):
        expected, sample = (
            dataset.TrainingDataset([image], ImageCache(128), augmenter, 0, 100, tile_size)[
                dataset.SampleKey(0, epoch)
            ][1]
            for image in (plain_image, crowded)
        )
        np.testing.assert_array_equal(sample.instances.boxes[~sample.instances.ignored], expected.instances.boxes)
