"""Reviews as training data: reading them as datasets, exporting them, and fine-tuning on them."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import sa_yolo
from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.io.images import decode_image
from sa_yolo.io.video import read_frame, read_video
from tests.review.support import (
    build_box_record,
    create_flight_results,
    decide_box,
    draw_box,
    get_labels_by_stem,
    mark_checked,
    open_session,
    write_random_image,
    write_results,
)
from tests.support import draw_stain_scene, run_cli, run_failing_cli, write_video

CHECKED_LABELS = {"a": [("rust", 10, 20, 30, 40), ("tower", 5, 5, 300, 230)], "c": []}


@pytest.fixture
def partial_review():
    """Image a is corrected and checked, b has one accepted box and is unchecked, and c is checked as background."""
    with open_session(create_flight_results()) as session:
        decide_box(session, 0, 1, status="rejected")
        draw_box(session, 0, "rust", (10, 20, 30, 40))
        decide_box(session, 1, 0, xyxy=(100, 100, 150, 130))
        mark_checked(session, 0)
        mark_checked(session, 2)


def test_read_dataset_includes_only_checked_images(partial_review):
    dataset = read_dataset("found")
    assert get_labels_by_stem(dataset) == CHECKED_LABELS
    assert {image.path.parent.name for image in dataset.images} == {"flight"}
    assert "1 image(s) with accepted boxes" in dataset.problems[0].message


def test_check_rejects_results_without_checked_images(capsys):
    create_flight_results()
    assert "sa-yolo review" in run_failing_cli(capsys, "check", "found")
    with open_session("found") as session:
        decide_box(session, 1, 0)
    assert "wholly checked" in run_failing_cli(capsys, "check", "found")


def test_checked_images_resolve_after_move_unless_replaced(partial_review):
    shutil.copytree("found", "far/away/found")
    assert get_labels_by_stem(read_dataset("far/away/found")) == CHECKED_LABELS
    Path("both").mkdir()
    for name in ("found", "flight"):
        shutil.move(name, "both")
    assert get_labels_by_stem(read_dataset("both/found")) == CHECKED_LABELS
    write_random_image("both/flight/a.jpg", seed=9)
    dataset = read_dataset("both/found")
    assert (list(get_labels_by_stem(dataset)), dataset.problems[0].path) == (["c"], "../flight/a.jpg")


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_dataset_export_round_trips(partial_review, format, capsys):
    run_cli("review", "found", "--export", format, "--out=set")
    dataset = read_dataset("set")
    assert (get_labels_by_stem(dataset), dataset.problems) == (CHECKED_LABELS, [])
    if format == "yolo":
        made_by_values = [line.split(",")[2] for line in Path("set/made_by.csv").read_text().splitlines()[1:]]
    else:
        stored = json.loads(Path("set/annotations.json").read_text())
        made_by_values = [entry["attributes"]["made_by"] for entry in stored["annotations"]]
    assert made_by_values == ["model", "person"]
    assert "not empty" in run_failing_cli(capsys, "review", "found", "--export", format, "--out=flight")


@pytest.mark.parametrize("format", ["cvat", "label-studio"])
def test_task_export_becomes_labels_only_after_completion(partial_review, format):
    run_cli("review", "found", "--export", format)
    directory = Path(f"found/exports/{format}-1")
    with pytest.raises(UserError):
        read_dataset(directory)
    if format == "cvat":
        zipfile.ZipFile(directory / "annotations.zip").extractall(directory)
    else:
        tasks = json.loads((directory / "tasks.json").read_text())
        completed_tasks = [{"data": task["data"], "annotations": task["predictions"]} for task in tasks]
        (directory / "tasks.json").write_text(json.dumps(completed_tasks))
    assert get_labels_by_stem(read_dataset(directory)) == {
        "b": [("crack", 100, 100, 150, 130), ("rust", 200, 20, 260, 60)]
    }


def test_export_writes_transposed_images_with_unique_names():
    exif = Image.Exif()
    exif[0x0112] = 6
    write_random_image("flight/north/a.jpg", size=(240, 320), exif=exif)
    write_random_image("flight/south/A.jpg", seed=1)
    with open_session("flight") as session:
        session.add_class("crack")
        for image_index in (0, 1):
            draw_box(session, image_index, "crack", (250 + image_index, 10, 310, 50))
            mark_checked(session, image_index)
    run_cli("review", "flight", "--export=yolo", "--out=set")
    assert get_labels_by_stem(read_dataset("set")) == {
        "a": [("crack", 250, 10, 310, 50)],
        "A-2": [("crack", 251, 10, 310, 50)],
    }
    assert Image.open("set/images/a.jpg").size == (320, 240)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_read_frame_matches_sequential_decoding(name):
    write_video(name, [np.full((48, 64, 3), 6 * frame_index, np.uint8) for frame_index in range(40)], fps=30)
    for frame in list(read_video(name))[::3]:
        np.testing.assert_array_equal(read_frame(name, frame.frame_index, round(frame.seconds, 3)), frame.pixels)


def test_checked_frame_survives_video_deletion():
    write_video("a.mp4", [np.full((240, 320, 3), 40 * frame_index, np.uint8) for frame_index in range(5)])
    detections = [build_box_record("crack", 0.9, 1, 2, 30, 40)]
    write_results(
        [
            {"path": "a.mp4", "frame": frame_index, "seconds": frame_index / 10, "boxes": detections}
            for frame_index in range(5)
        ]
    )
    with open_session("found") as session:
        mark_checked(session, 3)
    Path("a.mp4").unlink()
    dataset = read_dataset("found")
    assert get_labels_by_stem(dataset) == {"a_000003": [("crack", 1, 2, 30, 40)]}
    assert decode_image(dataset.images[0].path).mean() == pytest.approx(120, abs=6)


def test_fit_on_review_compares_old_model_with_new(trained, demo_scenes):
    Path("new").mkdir()
    for seed in range(12):
        Image.fromarray(draw_stain_scene(seed)[0]).save(f"new/{seed}.jpg")
    old_checkpoint = trained / "best.ckpt"
    run_cli("predict", old_checkpoint, "new", "--out=found")
    with open_session("found") as session:
        for image_index in range(10):
            mark_checked(session, image_index)
    trainer_limits = {"limit_train_batches": 1, "limit_val_batches": 1}
    run = sa_yolo.fit([demo_scenes, "found"], init=old_checkpoint, epochs=1, trainer=trainer_limits, verbose=False)

    rows = {(row.site, row.model): row for row in run.comparison.rows}
    assert list(rows) == [(site, model) for site in (demo_scenes.name, "found") for model in ("old", "new")]
    assert rows["found", "old"].photos == 1
    old_metrics = sa_yolo.evaluate(old_checkpoint, demo_scenes, verbose=False)
    old_row = rows[demo_scenes.name, "old"]
    assert (old_row.photos, old_row.defects) == (old_metrics.images, old_metrics.boxes)
    assert old_row.map50 == pytest.approx(old_metrics.map50, abs=0.03)
    assert "neither has seen" in str(run)
    assert len(json.loads((run.folder / "comparison.json").read_text())["rows"]) == 4


def test_export_reads_store_named_by_out():
    write_random_image("flight/a.jpg")
    with open_session("flight", out=Path("decisions")) as session:
        draw_box(session, 0, session.add_class("crack"), (1, 2, 30, 40))
        mark_checked(session, 0)
    run_cli("review", "flight", "--out=decisions", "--export=yolo")
    assert get_labels_by_stem(read_dataset("decisions/exports/yolo-1")) == {"a": [("crack", 1, 2, 30, 40)]}


def test_export_makes_no_negative_for_added_class(partial_review, capsys):
    with open_session("found") as session:
        session.add_class("nest")
        mark_checked(session, 2)
    run_cli("review", "found", "--export=yolo", "--out=yolo")
    assert "checked before the classes ['nest']" in capsys.readouterr().out
    assert get_labels_by_stem(read_dataset("yolo")) == {"c": []}
    run_cli("review", "found", "--export=coco", "--out=coco")
    ignored_boxes = [image.instances.boxes[image.instances.ignored].tolist() for image in read_dataset("coco").images]
    assert ignored_boxes == [[[0, 0, 320, 240]], []]


def test_cvat_export_follows_cvat_rules(partial_review):
    """The rules are those of CVAT's raw label editor, and of its importer, which keeps only declared attributes."""
    run_cli("review", "found", "--export=cvat", "--out=tasks")
    labels = {label["name"]: label for label in json.loads(Path("tasks/classes.json").read_text())}
    for label in labels.values():
        (attribute,) = label["attributes"]
        assert (label["type"], attribute["input_type"], attribute["mutable"]) == ("rectangle", "select", False)
        assert re.fullmatch("#[0-9a-fA-F]{6}", label["color"])
        assert attribute["default_value"] == "person"  # for boxes that are drawn in CVAT
    boxes = list(
        ElementTree.fromstring(zipfile.Path("tasks/annotations.zip", "annotations.xml").read_bytes()).iter("box")
    )
    assert [box.findtext("attribute[@name='made_by']") for box in boxes] == ["person", "model"]
    for box in boxes:
        (attribute,) = labels[box.get("label")]["attributes"]
        assert box.findtext(f"attribute[@name='{attribute['name']}']") in attribute["values"]


def test_label_studio_export_follows_interface(partial_review):
    run_cli("review", "found", "--export=label-studio", "--out=tasks")
    image_tag, labels_tag = ElementTree.parse("tasks/interface.xml").getroot()
    (task,) = json.loads(Path("tasks/tasks.json").read_text())
    assert list(task["data"]) == [image_tag.get("value").removeprefix("$")]
    (prediction,) = task["predictions"]
    assert len(prediction["result"]) == 2
    for result in prediction["result"]:
        value = result["value"]
        assert (result["from_name"], result["to_name"]) == (labels_tag.get("name"), image_tag.get("name"))
        assert set(value["rectanglelabels"]) <= {label.get("value") for label in labels_tag}
        assert 0 <= value["x"] < value["x"] + value["width"] <= 100
