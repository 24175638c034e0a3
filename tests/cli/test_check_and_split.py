import json
import shutil
from pathlib import Path

import pytest
from PIL import ImageOps

from sa_yolo.data import split_files
from tests.data.sets import (
    BOXES,
    make_coco_json,
    make_random_image,
    make_voc_xml,
    read_splits,
    write_file,
    write_image,
    write_single_image_dataset,
)
from tests.support import TINY, run_cli, run_failing_cli, run_python


@pytest.fixture
def sites():
    """40 images, ten in each of four directories. Images 30 to 39 are flips of 0 to 9."""
    for index in range(40):
        name = f"site {index // 10}/p{index}"
        (ImageOps.mirror(make_random_image(index - 30)) if index >= 30 else make_random_image(index)).save(
            write_file(f"{name}.jpg", b"")
        )
        write_file(f"{name}.xml", make_voc_xml())


@pytest.fixture
def leaking_dataset():
    for name, seed in {"train/a": 0, "train/b": 1, "val/c": 2, "val/d": 0, "test/e": 2}.items():
        write_image(f"{name}.jpg", seed), write_file(f"{name}.xml", make_voc_xml())


def snapshot_dataset():
    return {path: path.is_file() and path.read_bytes() for path in Path("set").rglob("*")}


def read_split_by_index(directory):
    return {int(stem[1:]): split for split, stems in read_splits(directory).items() for stem in stems}


def test_check_json(capsys):
    write_single_image_dataset("voc"), write_image("b.jpg")
    run_cli("check", "set", "--json")
    report = json.loads(capsys.readouterr().out)
    boxes = [{"class": name, "xyxy": corners} for name, *corners in BOXES]
    assert report["images"] == [{"path": "a.jpg", "split": "train", "width": 64, "height": 48, "boxes": boxes}]
    assert report["problems"] == [{"path": "b.jpg", "message": "left out: no label file"}]


def test_check_warns_about_label_problems(capsys):
    write_single_image_dataset(
        "voc", [("Oil leak", 1, 1, 2, 9), ("oil_leak", 9, 9, 40, 40), ("_$\\bad{$", 20, 20, 50, 40)]
    )
    run_cli("check", "set", "--image-size=128", "--out=audit")
    output = capsys.readouterr().out
    assert "100% of the 'Oil leak' boxes would be under 4 px" in output
    assert "'oil_leak' boxes" not in output
    assert "'Oil leak' and 'oil_leak' differ only in case or spacing" in output
    assert {path.name for path in Path("audit").glob("*.png")} == {"box_sizes.png", "correlogram.png", "samples.png"}


def test_check_reports_data_leakage_without_torch(leaking_dataset):
    program = "import sys, sa_yolo.cli; sa_yolo.cli.main(); print({'torch', 'lightning'} & set(sys.modules))"
    output = run_python("-c", program, "check", "set", "--out=audit")
    assert "val/d.jpg: leak: it is in val, and its duplicate train/a.jpg is in train" in output
    assert "test/e.jpg: leak: it is in test, and its duplicate val/c.jpg is in val" in output
    assert "2 problem(s)" in output
    assert output.endswith("set()\n")
    assert Path("audit/leaks.png").exists()


def test_split_keeps_duplicates_together_at_exact_ratios(sites, capsys):
    before = snapshot_dataset()
    run_cli("split", "set", "--out=lists")
    split_by_index = read_split_by_index("lists")
    assert [len(stems) for stems in read_splits("lists").values()] == [32, 4, 4]
    assert all(split_by_index[index] == split_by_index[index + 30] for index in range(10))
    assert sorted(index // 10 for index, split in split_by_index.items() if split == "val") == [0, 1, 2, 3]
    assert snapshot_dataset() == before
    assert "already holds" in run_failing_cli(capsys, "split", "set", "--out=lists")


def test_split_survives_moving_dataset(sites, capsys):
    run_cli("split", "set", "--out=set/lists", "--ratios=3:1")
    before = read_splits("set/lists")
    shutil.move("set", "moved")
    assert read_splits("moved/lists") == before
    (
        Path("moved/site 1/p11.jpg").rename("moved/site 1/new.jpg"),
        Path("moved/site 1/p11.xml").rename("moved/site 1/new.xml"),
    )
    run_cli("check", "moved/lists")
    output = capsys.readouterr().out
    assert "p11.jpg: in " in output
    assert "new.jpg: left out" in output


def test_split_format_version_1_loads(capsys):
    write_single_image_dataset("voc")
    Path("lists").mkdir()
    manifest = '{"format_version": 1, "source": ["/gone/set", "../set"], "format": "voc", "seed": 0}'
    for name, text in zip(split_files.SPLIT_FILES, (manifest, "", "a.jpg\n", ""), strict=True):
        Path("lists", name).write_text(text)
    assert read_splits("lists") == {"val": ["a"]}
    Path("lists/sa_yolo_split.json").write_text(manifest.replace(": 1,", ": 99,"))
    assert "later sa_yolo" in run_failing_cli(capsys, "check", "lists")


@pytest.mark.parametrize(
    ("header", "row", "suffix"),
    [
        ("image,flight", "p{0}.jpg,F{1}", ""),
        ("\ufeffFlights of May;;\r\n;;\r\nNote;File name;Group", 'x;"C:\\old\\P{0}.JPG"; f{1} ', ""),
        ("photo\tflight\tpilot", "p{0}\t{1}\tx", ":Flight"),
    ],
)
def test_split_reads_groups_from_csv(sites, header, row, suffix):
    Path("tags.csv").write_text("\n".join([header, *(row.format(index, index % 10) for index in range(40)), ""]))
    run_cli("split", "set", "--out=lists", f"--groups=tags.csv{suffix}")
    split_by_index = read_split_by_index("lists")
    assert all(split_by_index[index] == split_by_index[index % 10] for index in range(40))


def test_split_merges_directory_groups_through_duplicates(sites, capsys):
    run_cli("split", "set", "--out=lists", "--groups=folders")
    assert {index // 10 for index, split in read_split_by_index("lists").items() if split == "train"} == {0, 3}
    assert "do not fit the exact sizes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("image,site\np1.jpg,a", "no group for 39"),
        ("image,site\np1.jpg,a\np1,b", "line 3"),
        ("a,b\n1,2", "header"),
        ("image,x,y\n", "FILE.csv:COLUMN"),
    ],
)
def test_split_rejects_invalid_groups_csv(sites, capsys, text, expected_message):
    Path("tags.csv").write_text(text)
    assert expected_message in run_failing_cli(capsys, "split", "set", "--groups=tags.csv")


def test_evaluation_reuses_split_created_by_fit(sites, capsys):
    before = snapshot_dataset()
    run_cli("fit", "--data.path=set", *TINY, "--trainer.max_epochs=1", "--out=run")
    assert snapshot_dataset() == before
    held_out = Path("run/split/test.txt").read_text().splitlines()
    assert len(held_out) == 4
    shutil.move("set", "moved")
    shutil.move("run/best.ckpt", "alone.ckpt")
    run_cli("test", "--ckpt_path=alone.ckpt", "--data.path=moved", "--seed_everything=5", "--out=scores")
    assert [
        entry["file_name"] for entry in json.loads(Path("scores/coco_ground_truth.json").read_text())["images"]
    ] == held_out
    assert "leaks" not in capsys.readouterr().err


def test_leaking_split_is_reported_by_fit_then_test(leaking_dataset, capsys):
    run_cli("fit", "--data.path=set", *TINY, "--trainer.max_epochs=1", "--out=run")
    assert "The split leaks: 1 of 2 val images" in capsys.readouterr().err
    assert "None of the 1 test images" in run_failing_cli(capsys, "test", "--ckpt_path=run/best.ckpt", "--out=run")

    shutil.rmtree("set")
    content = make_coco_json(file_name="z.jpg")
    content["categories"].reverse()
    write_image("z.jpg", 9), write_file("coco.json", content)
    run_cli("test", "--ckpt_path=run/best.ckpt", "--data.path=set", "--out=coco")
    ground_truth = json.loads(Path("coco/coco_ground_truth.json").read_text())
    assert [(entry["image_id"], entry["category_id"]) for entry in ground_truth["annotations"]] == [(42, 0), (42, 7)]
    assert ground_truth["categories"] == [{"id": 0, "name": "leak"}, {"id": 7, "name": "rust"}]
