import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from sa_yolo import UserError
from sa_yolo.config.settings import Augmentation
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import dataset
from sa_yolo.data.loading.augmentation import Augmenter, ImageSample
from tests.support import build_detections, build_labelled_image

SPATIAL_TRANSFORMS = [
    [],
    [{"name": "HorizontalFlip"}, {"name": "VerticalFlip"}],
    [{"name": "RandomCrop", "height": 96, "width": 112}],
    [{"name": "RandomRotate90", "p": 1}],
]


def create_settings(**overrides):
    """Return settings that disable all augmentation except `overrides`."""
    return Augmentation(**{"mosaic": 0, "scale": 0, "shift": 0, "transforms": [], "focus": False} | overrides)


def create_marked_sample(label):
    """Return a sample whose one box is filled with a red level that encodes its label."""
    pixels = np.zeros((72, 128, 3), np.uint8)
    pixels[20:50, 30 + 9 * label : 70 + 9 * label] = (60 * label + 20, 255, 0)
    return ImageSample(pixels, build_detections([[30 + 9 * label, 20, 70 + 9 * label, 50]], [1], [label]))


@given(
    st.integers(0, 10_000),
    st.sampled_from([1, 4]),
    st.sampled_from(SPATIAL_TRANSFORMS),
    st.booleans(),
    st.sampled_from([(128, 128), (128, 96), (96, 128)]),
)
def test_augmenter_keeps_boxes_on_pixels(seed, image_count, transforms, focus, size):
    augmenter = Augmenter(create_settings(scale=0.5, shift=0.1, transforms=transforms, focus=focus), size)
    sample = augmenter([create_marked_sample(label) for label in range(image_count)], np.random.default_rng(seed))
    assert sample.pixels.shape[1::-1] == (size if transforms in SPATIAL_TRANSFORMS[:2] else (128, 128))
    assert image_count == 4 or len(sample.instances.boxes) == 1
    for box, label in zip(sample.instances.boxes, sample.instances.labels, strict=True):
        red, green, blue = sample.pixels.astype(float).transpose(2, 0, 1)
        unblended_red = 255 * red / (green + 1e-9)  # an edge is blended with black
        rows, columns = np.nonzero((green > 127) & (blue == 0) & (abs(unblended_red - 60 * label - 20) < 9))
        np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], box, atol=1.2)


def test_training_samples_vary_by_epoch_only(scenes):
    train_images = read_dataset(scenes).splits["train"][:8]
    augmenter = Augmenter(create_settings(transforms=[{"name": "GaussNoise", "p": 1}]), 64)
    samples = dataset.TrainingDataset([train_images[0]] * 8, ImageCache(64), augmenter, seed=3, epochs=9)

    def collect_epochs(worker_count):
        sampler = dataset.EpochSampler(8, 3, 0, 0, 1)
        loader = DataLoader(
            samples,
            2,
            sampler=sampler,
            collate_fn=dataset.collate_batch,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
        )
        images = []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            images += [batch.images for batch in loader]
        return torch.cat(images)

    expected = collect_epochs(0)
    assert len(expected.unique(dim=0)) == 16
    assert torch.equal(expected, collect_epochs(2))


def test_mosaic_stops_in_last_epochs(scenes):
    images = [image for image in read_dataset(scenes).splits["train"] if len(image.instances) == 1]
    samples = dataset.TrainingDataset(
        images, ImageCache(256), Augmenter(create_settings(mosaic=1), 256), seed=0, epochs=60
    )
    before, after = (
        {len(samples[dataset.SampleKey(index, epoch)][1].instances) for index in range(20)} for epoch in (49, 50)
    )
    assert after == {1} != before


@given(st.integers(1, 50), st.integers(1, 8), st.integers(1, 5))
def test_shards_cover_split_equally(image_count, batch_size, world_size):
    training = [
        [key.image_index for key in dataset.EpochSampler(image_count, 0, 0, rank, world_size)]
        for rank in range(world_size)
    ]
    evaluation = [
        dataset.shard_evaluation_batches([Letterbox(9, 9, 64)] * image_count, batch_size, rank, world_size)
        for rank in range(world_size)
    ]
    assert len({len(shard) for shard in training}) == len({len(shard) for shard in evaluation}) == 1
    assert {index for shard in training for index in shard} == set(range(image_count))
    assert {index for shard in evaluation for batch in shard for index in batch} == set(range(image_count))


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "Flipp"},
        {"name": "Normalize"},
        {"name": "Blur", "blur": 3},
        {"name": "Blur", "p": 7},
        {},
        {"name": "BasicTransform"},
        {"name": "RandomCrop", "height": 65, "width": 9, "p": 0.01},
    ],
)
def test_augmenter_rejects_invalid_transform(entry):
    with pytest.raises(UserError, match="transforms"):
        Augmenter(create_settings(transforms=[entry]), 64)


def test_sampler_follows_class_weights():
    images = [build_labelled_image([[0, 0, 9, 9]] * len(labels), labels) for labels in ([0, 0], [0, 0, 1], [], [1])]
    assert dataset.compute_image_weights(images, []) == pytest.approx([0.25, 0.5, 0, 0.25])
    assert dataset.compute_image_weights(images, [0.5, 0]) == pytest.approx([0.1, 0.5, 0, 0.4])
    sampler = dataset.EpochSampler(4, 0, 0, 0, 1)
    sampler.compute_weights = lambda: dataset.compute_image_weights(images, [0.5, 0])
    keys = []
    for epoch in range(300):
        sampler.set_epoch(epoch)
        keys += sampler
    assert len(keys) == len({(key.epoch, key.repeat_index) for key in keys}) == 1200
    counts = np.bincount([index for key in keys for index in (key.image_index, *key.mosaic_indices)])
    assert counts / counts.sum() == pytest.approx([0.1, 0.5, 0, 0.4], abs=0.02)


@given(st.integers(0, 10_000))
def test_focused_mosaic_keeps_small_boxes_whole(seed):
    rng = np.random.default_rng(seed)
    boxes = np.tile(rng.uniform(0, 120, (4, 1, 2)), 2) + [0, 0, 8, 8]  # noqa: RUF005
    images = [
        ImageSample(np.zeros((128, 128, 3), np.uint8), build_detections(box, [1], [label]))
        for label, box in enumerate(boxes)
    ]
    sample = Augmenter(create_settings(focus=True), 128)(images, rng)
    assert (sample.instances.labels.tolist(), sample.pixels.max()) == ([0, 1, 2, 3], 0)
    np.testing.assert_allclose(sample.instances.boxes[:, 2:] - sample.instances.boxes[:, :2], 8, atol=1e-3)


def test_portrait_image_gets_random_offset():
    end_boxes = build_detections([[0, 0, 20, 20], [0, 108, 20, 128]], [1, 1], [0, 1])
    portrait = ImageSample(np.zeros((128, 72, 3), np.uint8), end_boxes)
    samples = [Augmenter(create_settings(), (128, 64))([portrait], np.random.default_rng(seed)) for seed in range(20)]
    assert {label for sample in samples for label in sample.instances.labels} == {0, 1}
    assert Augmenter(create_settings(square=True), (128, 64)).size == (128, 128)


def test_sampler_gives_repeats_distinct_keys():
    shards = [list(dataset.EpochSampler(5, 0, 0, rank, 3, repeats=3)) for rank in range(3)]
    keys = sorted(key for shard in shards for key in shard)
    assert keys == [dataset.SampleKey(index, 0, repeat_index) for index in range(5) for repeat_index in range(3)]
