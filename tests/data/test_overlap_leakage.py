"""Tests of data leakage through cropped copies and consecutive frames."""

from pathlib import Path

import pytest
from PIL import Image, ImageOps

from sa_yolo import UserError
from sa_yolo.data.curation.check import check
from tests.data.albums import add_images, add_split_images, get_image_ids, join_messages, prepare_for_models
from tests.data.test_sequences import create_scene, render_frame, write_exif_images

pytestmark = pytest.mark.usefixtures("fast_stratification")


def write_crop(source, target, fraction, is_mirrored=False):
    image = Image.open(source)
    crop = image.crop((round(fraction * image.width), round(fraction / 2 * image.height), *image.size))
    (ImageOps.mirror(crop) if is_mirrored else crop).save(target)


def write_video(**splits):
    """Overwrite each image with a frame of one scene, panned by 30% of its width for each image id."""
    scene = create_scene(0)
    for split, image_ids in splits.items():
        add_images("set", image_ids, split)
        for image_id in image_ids:
            Image.fromarray(render_frame(scene, 0.3 * image_id)).save(f"set/images/{split}/{image_id}.jpg")


@pytest.mark.parametrize(("fraction", "is_mirrored"), [(0.05, False), (0.1, True), (0.2, False)])
def test_crop_of_training_image_is_excluded(fraction, is_mirrored):
    add_split_images("set", train=range(6), val=[6, 7], test=[8, 9])
    model = prepare_for_models("set", "fit")
    add_images("other", [20, 21, 22])
    write_crop("set/images/train/0.jpg", "other/images/20.jpg", fraction, is_mirrored)
    write_crop("set/images/test/8.jpg", "other/images/21.jpg", fraction, is_mirrored)
    result = prepare_for_models("other", "test", model)
    assert (get_image_ids(result, "test"), result.excluded_count) == ({21, 22}, 1)

    write_crop("set/images/train/0.jpg", "set/images/val/7.jpg", fraction, is_mirrored)
    assert get_image_ids(prepare_for_models("set", "fit"), "val") == {6}


def test_fine_tuned_model_inherits_crop_signatures():
    add_split_images("first", train=range(4), val=[4])
    add_split_images("second", train=range(5, 9), val=[9])
    tuned = prepare_for_models("second", "fit", prepare_for_models("first", "fit"))
    add_images("other", [20, 21])
    write_crop("first/images/train/0.jpg", "other/images/20.jpg", 0.15)
    assert get_image_ids(prepare_for_models("other", "test", tuned), "test") == {21}


def test_record_without_crop_signatures_is_honoured():
    add_split_images("set", train=range(4), val=[4])
    model = prepare_for_models("set", "fit")
    del model.seen["trained"]["crops"], model.seen["chosen"]["crops"]
    add_images("other", [0, 20])
    assert get_image_ids(prepare_for_models("other", "test", model), "test") == {20}


def test_only_frames_that_overlap_an_earlier_split_are_excluded():
    write_video(train=range(5), val=range(5, 10))
    assert [problem.path for problem in check("set").problems if "leak:" in problem.message] == ["images/val/5.jpg"]
    result = prepare_for_models("set", "fit", size=128)
    assert get_image_ids(result, "val") == {6, 7, 8, 9}
    assert "--data.keep_overlaps" in join_messages(result)
    assert len(get_image_ids(prepare_for_models("set", "fit", keep_overlaps=True), "val")) == 5
    assert prepare_for_models("set", "fit", size=128, keep_leaks=True).leaked_images == 1


def test_interleaved_sequence_trains_with_warning_and_is_not_tested():
    write_video(train=[0, 2, 4], val=[1], test=[3])
    model = prepare_for_models("set", "fit", size=128)
    assert (get_image_ids(model, "val"), model.leaked_images) == ({1}, 1)
    assert "scores are too high" in join_messages(model)
    with pytest.raises(UserError, match="consecutive frame"):
        prepare_for_models("set", "test", model, size=128)


def test_capture_time_links_frames_without_overlap():
    write_exif_images(seconds=lambda image_id: 60 * image_id - 55 * (image_id == 28))
    Path("set/train.txt").write_text("\n".join(f"images/{image_id}.jpg" for image_id in range(28)))
    Path("set/val.txt").write_text("images/28.jpg\nimages/29.jpg")
    assert get_image_ids(prepare_for_models("set", "fit"), "val") == {29}
