"""`--model.masks`: when a mask head is trained, and what its checkpoint does afterwards."""

from pathlib import Path

import pytest
import torch

import sa_yolo
from sa_yolo.config.settings import DataSettings, ModelSettings
from sa_yolo.data.synthetic import write_scenes
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.training.data_setup import read_data_source
from sa_yolo.training.model_setup import resolve_run
from tests.data.sets import make_random_image, write_file
from tests.support import TINY_SETTINGS


def write_dataset(*polygon_counts):
    """Write 24 training images with one instance of each class, of which the first few are polygons."""
    write_file("set/data.yaml", "train: images/train\nval: images/val\nnames: [leak, rust]\n")
    for index in range(26):
        split = "train" if index < 24 else "val"
        make_random_image(index, (64, 64)).save(write_file(f"set/images/{split}/{index}.png", b""))
        shapes = ["0.1 0.1 0.6 0.2 0.3 0.7" if index < count else "0.5 0.5 0.4 0.4" for count in polygon_counts]
        write_file(f"set/labels/{split}/{index}.txt", "\n".join(f"{i} {shape}" for i, shape in enumerate(shapes)))


def resolve_model(**settings):
    source = read_data_source(DataSettings(path="set", image_size=64), 0)
    return resolve_run(ModelSettings(**{"arch": "yolo11n", "pretrained": "none"} | settings), source, "fit").model


@pytest.mark.parametrize(
    ("polygon_counts", "settings", "has_masks", "box_only_classes"),
    [
        ((24, 10), {}, True, []),
        ((24, 1), {}, True, ["rust"]),
        ((1, 0), {}, False, []),
        ((24, 24), {"masks": False}, False, []),
        ((24, 24), {"arch": "yolov5n"}, False, []),
    ],
)
def test_masks_follow_labels(polygon_counts, settings, has_masks, box_only_classes):
    write_dataset(*polygon_counts)
    model = resolve_model(**settings)
    assert (model.network.mask_head is not None) == model.metadata.has_masks == has_masks
    assert model.metadata.box_only_classes == box_only_classes


@pytest.mark.parametrize(("arch", "message"), [("yolo11n", "sa-yolo segment"), ("yolov5n", "YOLO11 or YOLOv8")])
def test_required_masks_name_obstacle(arch, message):
    write_dataset(0, 0)
    with pytest.raises(sa_yolo.UserError, match=message):
        resolve_model(arch=arch, masks=True)


def test_fit_trains_stores_and_transfers_mask_head():
    write_scenes(Path("scenes"), 10, with_polygons=True)
    run = sa_yolo.fit("scenes", **TINY_SETTINGS | {"epochs": 1, "verbose": False})
    assert run.history[-1]["train/mask_loss"] > 0
    expected = read_checkpoint(run.best).weights["mask_head.prototypes.weight"]

    write_dataset(24, 0)
    torch.testing.assert_close(
        resolve_model(init=run.best, arch=None).network.mask_head.prototypes.weight.data, expected
    )
    write_dataset(0, 0)
    model = resolve_model(init=run.best, arch=None)
    assert model.network.mask_head is None
    assert any("mask head of --model.init is dropped" in note for note in model.notes)
