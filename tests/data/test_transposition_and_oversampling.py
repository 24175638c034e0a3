"""Random transposition, and the balancing of joined datasets."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sa_yolo import DetectionData, UserError
from sa_yolo.config.settings import Augmentation, ModelSettings
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import dataset, geometry, heuristics
from sa_yolo.data.loading.augmentation import Augmenter
from sa_yolo.training.model_setup import resolve_run
from tests.models.untrained import save_untrained_model
from tests.support import build_detections, build_labelled_image, draw_stain_scene


def test_transposition_keeps_box_on_pixels():
    pixels = np.zeros((96, 128, 3), np.uint8)
    pixels[30:38, 50:62] = 255
    Image.fromarray(pixels).save("a.png")
    images = [build_labelled_image([[50, 30, 62, 38]], [0], (128, 96), Path("a.png").absolute())]
    augmenter = Augmenter(Augmentation(mosaic=0, scale=0, shift=0, transforms=[], turn=0.5), 128)
    training_dataset = dataset.TrainingDataset(images, ImageCache(128), augmenter, seed=0, epochs=10)
    widths = set()
    for epoch in range(10):
        _, sample = training_dataset[dataset.SampleKey(0, epoch)]
        rows, columns = np.nonzero(sample.pixels[..., 0] == 255)
        assert sample.instances.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
        widths.add(np.ptp(columns) + 1)
    assert widths == {12, 8}


def test_transpose_instances_transposes_polygon():
    instances = build_detections([[0, 10, 40, 20]], [], [0])
    instances.polygons[0] = [np.float32([[0, 10], [40, 10], [0, 20]])]
    transposed = geometry.transpose_instances(instances)
    assert transposed.boxes.tolist() == [[10, 0, 20, 40]]
    assert transposed.polygons[0][0].tolist() == [[10, 0], [10, 40], [20, 0]]
    assert instances.polygons[0][0][1].tolist() == [40, 10]


def test_augmentation_rejects_probability_above_one():
    with pytest.raises(UserError, match=r"augmentation\.turn"):
        Augmentation(turn=90)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=4))
def test_balance_datasets_oversamples_up_to_limit(sizes):
    datasets = [[(dataset_index, index) for index in range(size)] for dataset_index, size in enumerate(sizes)]
    sampled = heuristics.balance_datasets(datasets)
    assert set(sampled) == {image for dataset_images in datasets for image in dataset_images}
    for dataset_index, size in enumerate(sizes):
        count = sum(image[0] == dataset_index for image in sampled)
        assert count == heuristics.MAX_DATASET_REPEATS * size or abs(count - max(sizes)) <= size / 2


@pytest.mark.parametrize(
    ("fine_tunes", "requested", "is_balanced"), [(True, None, True), (False, None, False), (True, False, False)]
)
def test_fine_tuning_oversamples_smaller_dataset(scenes, fine_tunes, requested, is_balanced):
    for directory in ("new/images", "new/labels"):
        Path(directory).mkdir(parents=True)
    for index in range(8):
        Image.fromarray(draw_stain_scene(index)[0]).save(f"new/images/{index}.png")
        Path(f"new/labels/{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("new/classes.txt").write_text("stain")
    source = DetectionData([scenes, "new"], image_size=64, balance_sets=requested).source
    settings = ModelSettings(
        arch="yolo11n", pretrained="none", init=save_untrained_model("yolo11n") if fine_tunes else None
    )
    data = resolve_run(settings, source, "fit").data
    new_paths = data.prepared.source.parts[1].paths
    original_count, sampled = (
        sum(image.path in new_paths for image in images)
        for images in (data.get_images("train"), data.list_epoch_images())
    )
    assert original_count > 0
    assert (sampled > original_count) == is_balanced
    assert len(data.list_epoch_images()) - sampled == len(data.get_images("train")) - original_count
