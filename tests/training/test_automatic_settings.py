"""Tests of the settings that `fit` derives from a dataset's labels: equipment classes and colour augmentation."""

import numpy as np
import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.config.arguments import merge_settings, read_config_section
from sa_yolo.config.recipe import load_stored_recipe
from sa_yolo.config.settings import DataSettings, ModelSettings
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.curation.equipment_selection import select_equipment
from sa_yolo.training.data_setup import read_data_source, resolve_data
from sa_yolo.training.model_setup import resolve_run
from tests.data.sets import make_random_image, write_file

NESTED_INSTANCES = Instances(np.float32([[0, 0, 50, 50], [10, 10, 20, 20]]), np.int64([0, 1]))
RED, BLUE = (200, 40, 40), (40, 40, 200)


def write_dataset(names="red, blue", colours=(RED, BLUE), second_box=(40, 8, 56, 24)):
    write_file("data.yaml", f"train: images/train\nval: images/val\nnames: [{names}]\n")
    for index in range(10):
        pixels, rows = np.array(make_random_image(index, (64, 64))), []
        for label, (left, top, right, bottom) in enumerate([(8, 8, 24, 24), second_box]):
            pixels[top:bottom, left:right] = np.add(colours[label], np.random.default_rng(index).integers(30, size=3))
            rows.append(
                f"{label} {(left + right) / 128} {(top + bottom) / 128} {(right - left) / 64} {(bottom - top) / 64}"
            )
        split = "train" if index else "val"
        Image.fromarray(pixels).save(write_file(f"images/{split}/{index}.png", b""))
        write_file(f"labels/{split}/{index}.txt", "\n".join(rows))


def read_source(*layers):
    return read_data_source(merge_settings(DataSettings, *layers, {"path": "set", "image_size": 64}), 0)


@pytest.mark.parametrize(
    ("name", "is_equipment"),
    [
        *((name, True) for name in ("insulator", "Glass_Insulators", "PowerTransformer", "tower 110kV", "绝缘子")),
        *((name, False) for name in ("stain", "large", "broken insulator", "tank_leak", "missing-disc", "0")),
    ],
)
def test_equipment_requires_equipment_name(name, is_equipment):
    selection = select_equipment([LabelledImage("a.jpg", 64, 64, NESTED_INSTANCES)], [name, "spot"])
    assert selection.class_names == [name] * is_equipment
    assert ("--data.equipment none" in selection.messages[0]) == is_equipment


def test_equipment_requires_containment_and_new_class():
    images = [LabelledImage("a.jpg", 64, 64, NESTED_INSTANCES)]
    assert select_equipment(images, ["stain", "insulator"]).class_names == []
    assert select_equipment(images, ["insulator", "spot"], settled_names=["insulator"]).class_names == []


@pytest.mark.parametrize(("requested", "expected"), [(None, ["insulator"]), ("none", []), ([], []), ("spot", ["spot"])])
def test_new_model_stores_equipment(requested, expected):
    write_dataset("insulator, spot", second_box=(10, 10, 14, 14))
    run = resolve_run(ModelSettings(arch="yolo11n", pretrained="none"), read_source({"equipment": requested}), "fit")
    assert run.model.metadata.equipment == expected
    assert any("--data.equipment none" in note for note in run.model.notes) == (requested is None)


@pytest.mark.parametrize(
    ("dataset_options", "keep_colours", "is_shuffled"),
    [
        ({}, None, False),
        ({}, False, True),
        ({"colours": (RED, RED)}, None, True),
        ({"colours": (RED, RED)}, True, False),
        ({"second_box": (40, 4, 48, 60)}, None, True),
    ],
)
def test_colour_transforms_depend_on_classes(dataset_options, keep_colours, is_shuffled):
    write_dataset(**dataset_options)
    data = resolve_data(
        read_source(read_config_section("best", "data"), {"augmentation.keep_colours": keep_colours}), "fit"
    )
    names = {entry["name"] for entry in data.settings.augmentation.transforms}
    assert ("ChannelShuffle" in names, "ToGray" in names, "VerticalFlip" in names) == (is_shuffled, is_shuffled, True)
    assert any("keep_colours false" in note for note in data.notes) == (keep_colours is None and not is_shuffled)


def test_older_recipe_resumes_with_unchanged_data():
    settings = merge_settings(DataSettings, load_stored_recipe({"data": {"batch_size": 4}})["data"])
    assert (settings.via_negatives, settings.keep_overlaps, settings.augmentation.keep_colours) == (True, True, False)


def test_quoted_scalars_are_converted():
    settings = merge_settings(DataSettings, {"batch_size": "4", "tile": "False", "augmentation.mosaic": "0.5"})
    assert (settings.batch_size, settings.tile, settings.augmentation.mosaic) == (4, False, 0.5)
    with pytest.raises(UserError, match="batch_size expects int, got 'four'"):
        merge_settings(DataSettings, {"batch_size": "four"})
