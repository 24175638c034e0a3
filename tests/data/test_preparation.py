import base64
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.curation.preparation import record_calibration_images
from sa_yolo.data.curation.provenance import ProvenanceRecord, merge_provenance
from sa_yolo.data.curation.split_command import split
from sa_yolo.data.curation.unlabelled import read_unlabelled_images
from sa_yolo.data.detection_dataset import SPLITS
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from tests.data import albums
from tests.data.albums import (
    add_images,
    add_split_images,
    get_image_ids,
    get_provenance,
    join_messages,
    list_image_paths,
    prepare_for_models,
)

pytestmark = pytest.mark.usefixtures("fast_stratification")


@pytest.fixture
def model():
    """A model trained on a dataset of 30 images that has no splits."""
    add_images("set", range(30))
    return prepare_for_models("set", "fit")


def convert_to_old_checkpoint(model):
    return ProvenanceRecord({}, model.split)


def convert_to_export(model):
    return ProvenanceRecord(merge_provenance([get_provenance(model)]), {})


def write_shifted_copy(source, target):
    """Write a near-duplicate that no perceptual hash matches."""
    Image.open(source).crop((4, 3, *albums.IMAGE_SIZE)).save(target, quality=95)


@pytest.mark.parametrize("edit", albums.EDITS)
def test_edited_images_keep_splits_in_export(model, edit):
    for path in list_image_paths("set"):
        edit(path)
    shutil.move("set", "moved")
    tested = prepare_for_models("moved", "test", convert_to_export(model), size=128)
    assert [get_image_ids(tested, name) for name in SPLITS] == [get_image_ids(model, name) for name in SPLITS]
    assert "missing" not in join_messages(tested)
    assert "relabelled" not in join_messages(tested)


@pytest.mark.parametrize(
    "store_model",
    [get_provenance, convert_to_old_checkpoint, lambda model: convert_to_export(convert_to_old_checkpoint(model))],
)
def test_new_split_excludes_used_images(model, store_model):
    lists = split("set", out="lists", ratios=(1, 1, 3), seed=5)
    listed = {name: {int(image.path.stem) for image in lists.labelled.splits[name]} for name in SPLITS}
    tested = prepare_for_models("lists", "test", store_model(model))
    assert get_image_ids(tested, "test") == listed["test"] & get_image_ids(model, "test")
    assert (tested.excluded_count, tested.leaked_images) == (len(listed["test"] - get_image_ids(model, "test")), 0)
    assert f"on {tested.excluded_count} of 18 test images, or on copies of them. They are left out" in join_messages(
        tested
    )

    published = prepare_for_models("lists", "test", store_model(model), keep_leaks=True)
    assert get_image_ids(published, "test") == listed["test"]
    assert (published.excluded_count, published.leaked_images) == (0, tested.excluded_count)
    assert "published protocol" in join_messages(published)


def test_evaluation_excludes_images_by_usage(model):
    add_images("some", [min(get_image_ids(model, "train")), min(get_image_ids(model, "val"))])
    validated = prepare_for_models("some", "validate", model)
    assert get_image_ids(validated, "val") == {min(get_image_ids(model, "val"))}
    with pytest.raises(UserError, match=r"None of the 2 test images.*keep_leaks"):
        prepare_for_models("some", "test", model)
    add_images("trained", get_image_ids(model, "train"))
    with pytest.raises(UserError, match="None of the 24 val images"):
        prepare_for_models("trained", "validate", model)


def test_unsplit_dataset_excludes_used_images(model):
    add_images("new", [*range(100, 105), min(get_image_ids(model, "train")), min(get_image_ids(model, "test"))])
    tested = prepare_for_models("new", "test", model)
    assert (get_image_ids(tested, "test"), tested.excluded_count) == (
        {*range(100, 105), min(get_image_ids(model, "test"))},
        1,
    )
    assert get_image_ids(prepare_for_models("new", "calibrate", model), "val") == set(range(100, 105))


def test_dataset_leakage_is_excluded_without_originals():
    add_split_images("set", train=range(4), val=[4, 5, 0], test=[6, 1, 4])
    write_shifted_copy("set/images/train/1.jpg", "set/images/test/1.jpg")
    model = prepare_for_models("set", "fit")
    assert (get_image_ids(model, "train"), get_image_ids(model, "val"), model.excluded_count) == (
        {0, 1, 2, 3},
        {4, 5},
        1,
    )
    assert not model.is_split_generated
    assert prepare_for_models("set", "fit", model, resumes=True).split == model.split
    assert get_image_ids(prepare_for_models("set", "test"), "test") == {6}  # a model that records nothing
    for name in ("train", "val"):
        shutil.rmtree(f"set/images/{name}")
    assert get_image_ids(prepare_for_models("set", "test", model), "test") == {6}


def test_fine_tuning_preserves_splits(model):
    add_images("set", range(30, 50))
    tuned = prepare_for_models("set", "fit", model, seed=1)
    assert all(get_image_ids(model, name) < get_image_ids(tuned, name) for name in SPLITS)
    assert [len(get_image_ids(tuned, name)) for name in SPLITS] == [40, 5, 5]

    resumed = prepare_for_models("set", "fit", model, resumes=True)
    assert get_image_ids(resumed, "train") == get_image_ids(model, "train") | set(range(30, 50))
    assert resumed.split["val"] == model.split["val"]
    assert get_image_ids(prepare_for_models("set", "test", model), "test") == get_image_ids(model, "test")


def test_fine_tuning_restores_reshuffled_splits(model):
    add_images("set", range(30, 40))
    split("set", out="lists", seed=3)
    tuned = prepare_for_models("lists", "fit", model)
    assert all(get_image_ids(model, name) <= get_image_ids(tuned, name) for name in SPLITS)
    assert tuned.is_split_generated
    resumed = prepare_for_models("lists", "fit", tuned, resumes=True)
    assert [list(resumed.split[name]) for name in SPLITS] == [list(tuned.split[name]) for name in SPLITS]
    assert get_image_ids(prepare_for_models("lists", "test", tuned), "test") == get_image_ids(tuned, "test")
    assert not prepare_for_models("lists", "fit", model, keep_leaks=True).is_split_generated


def test_fine_tuning_requires_untrained_images(model):
    add_images("held out", get_image_ids(model, "test"))
    assert get_image_ids(prepare_for_models("held out", "fit", model), "train")
    add_images("trained", get_image_ids(model, "train"))
    with pytest.raises(UserError, match="none is left to choose the best epoch on"):
        prepare_for_models("trained", "fit", model)


@pytest.mark.parametrize("store_model", [get_provenance, convert_to_old_checkpoint])
def test_provenance_inherits_from_parent_models(model, store_model):
    add_images("second", range(100, 110))
    teacher = prepare_for_models("second", "fit")
    add_images("third", range(200, 210))
    student = prepare_for_models("third", "fit", store_model(model), store_model(teacher))
    add_images("all", [*range(30), *range(100, 110), *range(200, 210)])
    tested = prepare_for_models("all", "test", convert_to_export(student))
    assert get_image_ids(tested, "test") == get_image_ids(model, "test") | get_image_ids(
        teacher, "test"
    ) | get_image_ids(student, "test")
    assert "missing" not in join_messages(prepare_for_models("third", "test", student))


def test_old_checkpoint_matches_by_name(model):
    for path in list_image_paths("set"):
        albums.add_jpeg_comment(path)
    assert get_image_ids(prepare_for_models("set", "test", convert_to_old_checkpoint(model)), "test") == get_image_ids(
        model, "test"
    )
    add_images("other", range(3))
    for image_id in range(3):
        Path(f"other/images/{image_id}.jpg").write_bytes(albums.encode_jpeg(100 + image_id))
    other = prepare_for_models("other", "test", convert_to_old_checkpoint(model))
    assert other.excluded_count == 0
    assert "only by name and size" in join_messages(other)


def test_evaluation_excludes_calibration_images(model):
    add_images("site", range(100, 104))
    calibrated = prepare_for_models("site", "calibrate", model)
    with pytest.raises(UserError, match="None of the 4 test images"):
        prepare_for_models("site", "test", calibrated)
    add_images("site", range(104, 106))
    assert get_image_ids(prepare_for_models("site", "test", calibrated), "test") == {104, 105}
    assert get_image_ids(prepare_for_models("set", "test", calibrated), "test") == get_image_ids(model, "test")

    used = min(get_image_ids(model, "test"))
    add_images("copy", [used])
    albums.shrink_image(Path(f"copy/images/{used}.jpg"))
    recalibrated = prepare_for_models("copy", "calibrate", calibrated)
    assert get_image_ids(prepare_for_models("set", "test", recalibrated), "test") == get_image_ids(model, "test") - {
        used
    }


def test_evaluation_excludes_int8_calibration_images(model):
    add_images("site", range(100, 104))
    site = read_dataset("site")
    export = ProvenanceRecord(
        record_calibration_images(get_provenance(model), site, site.images[:3], ImageCache(64)), {}
    )
    assert get_image_ids(prepare_for_models("site", "test", export), "test") == {103}


def test_dataset_changes_are_reported(model):
    removed, moved, _ = sorted(get_image_ids(model, "test"))
    emptied = min(get_image_ids(model, "val"))
    Path(f"set/images/{removed}.jpg").unlink()
    Path(f"set/labels/{moved}.txt").write_text("0 0.3 0.5 0.3 0.4\n")
    Path(f"set/labels/{emptied}.txt").write_text("")
    messages = join_messages(prepare_for_models("set", "test", model))
    assert "missing from this dataset: 1 of its 3 test images." in messages
    assert "2 image(s) were relabelled" in messages
    assert f"images/{moved}.jpg" in messages
    assert "missing from this dataset: 1 of its 3 test images." in join_messages(
        prepare_for_models("set", "test", convert_to_old_checkpoint(model))
    )


def test_trained_negatives_are_excluded():
    add_split_images("set", train=[0, 1], val=[2], test=[3])
    add_images("clean", [0, *range(100, 110)])
    Path("clean/bad.jpg").write_text("no")
    model = prepare_for_models("set", "fit", negatives=Path("clean"))
    assert "6 train, 2 val, 2 test. Left out: 2" in join_messages(model)
    assert len(model.labelled.images) == 4

    add_images("clean", [200])
    for path in list_image_paths("clean"):
        albums.recompress_image(path)
    shutil.move("clean", "moved")
    assert get_image_ids(prepare_for_models("set", "test", model, negatives=Path("moved")), "test") == get_image_ids(
        model, "test"
    ) | {200}
    assert "missing" not in join_messages(prepare_for_models("set", "test", model))


def test_unlabelled_images_exclude_held_out_duplicates(model):
    val, test = min(get_image_ids(model, "val")), min(get_image_ids(model, "test"))
    add_images("unlabelled", [100, 101, val, test])
    albums.mirror_image(Path(f"unlabelled/images/{val}.jpg"))
    write_shifted_copy(f"set/images/{test}.jpg", f"unlabelled/images/{test}.jpg")
    unlabelled = read_unlabelled_images(Path("unlabelled"), model.source, model.seen, ImageCache(64))
    assert [image.path.stem for image in unlabelled.images] == ["100", "101"]
    assert "Left out: 2" in unlabelled.message

    student = ProvenanceRecord(unlabelled.seen, model.split)
    add_images("later", [100, 101, 102])
    assert get_image_ids(prepare_for_models("later", "test", student), "test") == {102}
    assert get_image_ids(prepare_for_models("set", "test", student), "test") == get_image_ids(model, "test")
    assert "missing" not in join_messages(prepare_for_models("set", "test", student))


def test_joined_datasets_split_only_parts_without_val():
    add_split_images("north", train=range(4), val=[4, 5])
    add_images("south", [0, *range(100, 119)])
    model = prepare_for_models(["north", "south"], "fit")
    assert {0, 1, 2, 3} < get_image_ids(model, "train")
    assert {4, 5} < get_image_ids(model, "val")
    assert [len(model.source.splits[name]) for name in SPLITS] == [20, 4, 2]
    assert get_image_ids(prepare_for_models(["south", "north"], "test", model), "test") == get_image_ids(model, "test")

    lists = split(["north", "south"], out="all/lists")
    Path("copy").mkdir()
    for name in ("north", "south", "all"):
        shutil.move(name, "copy")
    reopened = prepare_for_models("copy/all/lists", "fit")
    assert not reopened.is_split_generated
    for name in SPLITS:
        assert list(reopened.split[name]) == [
            lists.labelled.get_image_name(image) for image in lists.labelled.splits[name]
        ]


def test_joined_split_message_counts_only_unsplit_images():
    add_split_images("north", train=range(4), val=[4, 5], test=[6])
    add_images("south", range(100, 110))
    assert (
        "The 10 unsplit images of the datasets that have no val split were split: 8 train, 1 val, 1 test. "
        "In total: 12 train, 3 val, 2 test."
    ) in prepare_for_models(["north", "south"], "fit").messages


def test_fine_tuning_reports_dataset_without_training_images(model):
    add_images("reviewed", get_image_ids(model, "test"))
    tuned = prepare_for_models(["set", "reviewed"], "fit", model)
    assert get_image_ids(tuned, "train") == get_image_ids(model, "train")
    assert (
        "None of the 3 image(s) of reviewed is trained on: 0 train, 0 val, 3 test. The earlier model had 3 of them"
    ) in join_messages(tuned)

    add_images("reviewed", [100])
    assert "is trained on" not in join_messages(prepare_for_models(["set", "reviewed"], "fit", model))


def test_fine_tuning_accepts_test_only_dataset_silently(model):
    add_split_images("benchmark", test=[100, 101])
    assert "is trained on" not in join_messages(prepare_for_models(["set", "benchmark"], "fit", model))


def test_provenance_record_is_anonymous_within_size_limit(model):
    shutil.move("set", "other")
    for path in list_image_paths("other"):
        albums.rename_image(path)
    assert prepare_for_models("other", "fit", model).seen == model.seen
    assert len(json.dumps(prepare_for_models("other", "fit", model, size=256).seen)) == len(json.dumps(model.seen))
    bytes_per_image = len(model.seen["trained"]["photos"]) / 24
    assert len(base64.b64decode(model.seen["trained"]["photos"])) == 24 * 47
    assert bytes_per_image * 20_000 < 2_000_000
    assert len(base64.b64decode(model.seen["trained"]["crops"])) == 24 * 100


@pytest.mark.parametrize(
    ("change", "fragment"),
    [({"format_version": 99}, "later sa_yolo"), ({"trained": {"photos": "AAAA", "files": ""}}, "damaged")],
)
def test_unreadable_provenance_record_is_rejected(model, change, fragment):
    with pytest.raises(UserError, match=fragment):
        prepare_for_models("set", "test", ProvenanceRecord(model.seen | change, {}))
