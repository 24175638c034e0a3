"""`sa-yolo segment`, and its output as a dataset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from sa_yolo.cli import main
from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.split_files import save_split
from sa_yolo.segmentation import job
from sa_yolo.segmentation.segmenter import SamLoader
from tests.review.support import open_session
from tests.segmentation.support import (
    DISC_AREA,
    DISC_BOX,
    RING_AREA,
    RING_BOX,
    FakeLoader,
    write_coco_split,
    write_stain_dataset,
    write_stain_image,
)


@pytest.fixture
def loader(monkeypatch):
    loader = FakeLoader()
    monkeypatch.setattr(job, "SamLoader", lambda *_: loader)
    write_stain_dataset(Path("boxes"))
    return loader


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_areas(directory):
    return {image.path.stem: image.instances.area_px.tolist() for image in read_dataset(directory).images}


def test_segment_changes_only_polygons_of_plain_boxes(loader, capsys):
    source_files = read_files("boxes")
    assert main(["segment", "boxes", "--out", "out"]) == 0
    assert "3 boxes have a model-labelled polygon in out.\n1 boxes got no polygon" in capsys.readouterr().out
    assert read_files("boxes") == source_files
    source, result = read_dataset("boxes"), read_dataset("out")
    assert result.class_names == source.class_names
    for split, images in source.splits.items():
        for expected, image in zip(images, result.splits[split], strict=True):
            assert image.path == expected.path
            assert image.instances.to_table().tolist() == expected.instances.to_table().tolist()
            assert image.instances.ignored.tolist() == expected.instances.ignored.tolist()
    expected_areas = {"a": [RING_AREA, DISC_AREA], "b": [1800, np.nan, np.nan], "c": [], "d": [RING_AREA]}
    assert read_areas("out") == {
        name: pytest.approx(areas, 0.02, nan_ok=True) for name, areas in expected_areas.items()
    }
    assert ["model-labelled" in problem.message for problem in result.problems] == [True]


def test_segment_encodes_crops_of_large_image(loader):
    write_coco_split(Path("large"), "train", {"a.png": [{"box": DISC_BOX}]}, size=(4000, 3000))
    assert read_areas(sa_yolo.segment("large").directory) == {"a": [pytest.approx(DISC_AREA, 0.02)]}
    assert np.max(loader.segmenter.encoded_shapes) < 160


def test_segment_resumes_after_interruption(loader, monkeypatch):
    expected_areas = read_areas(sa_yolo.segment("boxes", out="expected").directory)
    total_count = len(loader.segmenter.encoded_shapes)
    decode_image = job.decode_image

    def interrupt_at_last_image(path):
        if path.stem == "d":
            raise KeyboardInterrupt
        return decode_image(path)

    with monkeypatch.context() as patch:
        patch.setattr(job, "decode_image", interrupt_at_last_image)
        assert main(["segment", "boxes", "--out=out"]) == 130
    with Path("out/polygons.jsonl").open("a") as file:
        file.write('{"image": "val/d.p')
    with pytest.raises(UserError, match="Run it again to resume"):
        read_dataset("out")
    for _ in range(2):
        sa_yolo.segment("boxes", out="out")
    np.testing.assert_equal(read_areas("out"), expected_areas)
    assert (len(loader.segmenter.encoded_shapes), loader.load_count) == (2 * total_count, 3)


@pytest.mark.parametrize("change", ["box", "image"])
def test_changed_source_loses_polygon_until_segmented_again(loader, change):
    sa_yolo.segment("boxes", out="out")
    if change == "box":
        write_coco_split(Path("boxes"), "val", {"d.png": [{"box": RING_BOX}]})
    else:
        write_stain_image("boxes/val/d.png", background=255)
    assert np.isnan(read_areas("out")["d"]).all()
    assert "run `sa-yolo segment` again" in read_dataset("out").problems[-1].message
    loader.segmenter.encoded_shapes.clear()
    sa_yolo.segment("boxes", out="out")
    assert read_areas("out")["d"] == [pytest.approx(RING_AREA, 0.03)]
    assert len(loader.segmenter.encoded_shapes) == 1


def test_output_follows_source_and_survives_split(loader):
    shutil.move("boxes", "project/boxes")
    sa_yolo.segment("project/boxes", out="project/out")
    Path("project").rename("moved")
    save_split(Path("lists"), read_dataset("moved/out"), seed=0)
    assert read_areas("lists")["a"] == pytest.approx([RING_AREA, DISC_AREA], 0.02)
    Path("moved/boxes").rename("elsewhere")
    with pytest.raises(UserError, match="has moved from"):
        read_dataset("moved/out")


def test_review_shows_which_polygons_are_model_labelled(loader):
    with open_session(sa_yolo.segment("boxes").directory) as session:
        authors = [[box.polygons_made_by for box in session.list_boxes(image)] for image in session.dataset.images]
    assert authors == [["model", "model"], ["person", None], [], ["model"]]


@pytest.mark.parametrize(
    ("out", "expected"),
    [
        ("boxes", "not empty"),
        ("boxes/train", "not empty"),
        ("other", "not empty"),
        ("other-out", "has the polygons of"),
    ],
)
def test_segment_refuses_occupied_output_directory(loader, out, expected):
    sa_yolo.segment(write_stain_dataset(Path("other")), out="other-out")
    files = read_files(out)
    with pytest.raises(UserError, match=expected):
        sa_yolo.segment("boxes", out=out)
    assert read_files(out) == files


@pytest.mark.parametrize(
    ("changes", "expected"), [({"format_version": 2}, "later sa_yolo"), ({"source": 1}, "damaged")]
)
def test_read_dataset_rejects_invalid_manifest(loader, changes, expected):
    path = sa_yolo.segment("boxes").directory / "sa_yolo_segment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=expected):
        read_dataset(path.parent)


def test_segment_accepts_other_model_after_failed_download(loader):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "load_segmenter", SamLoader().load_segmenter)  # the tests are offline
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
        with pytest.raises(UserError, match="--sam DIRECTORY"):
            sa_yolo.segment("boxes", out="out")
    loader.name = "local"
    assert sa_yolo.segment("boxes", out="out").polygon_count == 3


def test_segment_without_extra_names_remedy(monkeypatch, capsys):
    monkeypatch.setattr("sa_yolo.segmentation.segmenter.find_spec", lambda _: None)
    assert main(["segment", str(write_stain_dataset(Path("boxes"))), "--out=out"]) == 1
    assert ".[segment]" in capsys.readouterr().err
    assert not Path("out").exists()
