import csv
import itertools
import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.drawing import fonts
from sa_yolo.drawing.boxes import draw_boxes
from sa_yolo.inference.ood import build_ood_profile
from sa_yolo.inference.records import read_detections
from sa_yolo.io.images import decode_image
from sa_yolo.io.video import read_video
from tests.support import BLANK, draw_stain_scene, run_cli, run_failing_cli, write_video


def save_scene(path, seed=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_stain_scene(seed)[0]).save(path)


def read_results(directory="out"):
    return json.loads(Path(directory, "detections.json").read_text())


def read_csv_rows(name):
    with open(Path("out", name), encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_predict_keeps_results_despite_name_collisions_or_errors(trained, capsys):
    names = ["in/north/a.jpg", "in/north/a.png", "in/south/A.JPG", "in/south/a.jpg", "in/south/classes.jpg"]
    for seed, name in enumerate(names):
        save_scene(name, seed)
    Path("in/north/0.jpg").write_text("no"), Path("in/north/1.mp4").write_text("no"), Path("in/x.heic").write_text("no")
    message = run_failing_cli(
        capsys, "predict", trained / "best.ckpt", "in", names[0], "--out=out", "--labels=yolo", "--conf=0.05"
    )
    assert "3 input(s) could not be read" in message
    report = read_results()
    assert [image["path"] for image in report["images"]] == names
    assert [problem["path"] for problem in report["problems"]] == ["in/north/0.jpg", "in/north/1.mp4", "in/x.heic"]
    assert not report["complete"]
    assert len({str(path).lower() for path in Path("out/pictures").rglob("*.jpg")}) == 5
    assert len(list(Path("out/labels").rglob("*.txt"))) == 5 + 2
    assert Path("out/labels/south/classes.txt").read_text() == "oil stain (synthetic)\n"
    assert "already holds" in run_failing_cli(capsys, "predict", trained / "best.ckpt", "in", "--out=out")


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_predict_labels_round_trip(trained, format):
    save_scene("in/a.jpg")
    Image.new("RGB", (99, 64), "white").save("in/empty.jpg")
    run_cli("predict", trained / "best.ckpt", "in", "--out=in/out", f"--labels={format}")
    shutil.copytree("in/out/labels", "in", dirs_exist_ok=True)
    dataset = read_dataset("in")
    assert (dataset.format, dataset.class_names, dataset.problems) == (format, ["oil stain (synthetic)"], [])
    for labelled_image, image in zip(dataset.images, read_results("in/out")["images"], strict=True):
        np.testing.assert_allclose(
            labelled_image.instances.boxes, np.reshape([box["xyxy"] for box in image["boxes"]], (-1, 4)), atol=0.501
        )
    assert len(dataset.images[0].instances)
    for index, source in enumerate(("in", "in/**/*.jpg")):
        run_cli("predict", trained / "best.ckpt", source, f"--out=again{index}", "--no-pictures")
        assert len(read_results(f"again{index}")["images"]) == 2, "annotated outputs must not be read as inputs"


def test_predict_escapes_class_names(trained):
    content = torch.load(trained / "best.ckpt")
    content["sa_yolo"]["class_names"] = ["=1+1 <漏油&>"]
    torch.save(content, "m.ckpt")
    save_scene("@a.jpg")
    run_cli("predict", "m.ckpt", "@a.jpg", "--out=out", "--labels=voc")
    with open("out/detections.csv", encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    assert (row["path"], row["class"]) == ("'@a.jpg", "'=1+1 <漏油&>")
    assert [float(row[key]) for key in ("x1", "y1", "x2", "y2")] == read_results()["images"][0]["boxes"][0]["xyxy"]
    assert "=1+1 &lt;漏油&amp;&gt;" in Path("out/labels/@a.xml").read_text("utf-8")


def test_draw_boxes_falls_back_to_class_index():
    def draw_name(name):
        return draw_boxes(
            np.zeros((99, 200, 3), np.uint8), np.array([[9, 40, 90, 90.0]]), np.array([0]), [name]
        ).tobytes()

    assert draw_name("течь") != draw_name("скол")
    assert not fonts.can_draw_text("\U0010fffd")
    with pytest.warns(UserWarning, match="No installed font"):
        assert draw_name("\U0010fffd") == draw_name("class 0")


def test_predict_writes_annotated_video(trained):
    write_video("clip.mp4", [draw_stain_scene()[0]] * 3 + [np.full((256, 256, 3), BLANK)] * 3)
    run_cli("predict", trained / "best.ckpt", "clip.mp4", "--out=out", "--labels=voc")
    assert [(image["frame"], bool(image["boxes"])) for image in read_results()["images"]] == [
        (k, k < 3) for k in range(6)
    ]
    frames = [frame.pixels.astype(int) for frame in read_video("out/pictures/clip.mp4")]
    assert [(frame[..., 0] - frame[..., 1] > 140).sum() > 200 for frame in frames] == [True] * 3 + [False] * 3
    assert len(read_dataset("out/labels").images) == 3


def test_predict_accounts_for_every_file(exports, capsys):
    save_scene("in/a.jpg")
    shutil.copy("in/a.jpg", "in/no suffix")
    blank = Image.new("RGB", (256, 256), "white")
    blank.save("in/stack.tif", save_all=True, append_images=[Image.open("in/a.jpg")])
    for name in ("A.DNG", "lone.NEF"):
        blank.save(f"in/{name}", "TIFF")
    blank.save("in/clip.THM", "JPEG")
    write_video("in/clip.mp4", [draw_stain_scene()[0]])
    os.rename("in/clip.mp4", "in/clip.bak")
    for name in ("notes.txt", "thermal.seq", "flight.bin", ".hidden.jpg"):
        Path("in", name).write_text("no")

    console = run_failing_cli(capsys, "predict", exports["onnx"], "in", "--out=out", "--labels=yolo")
    result = read_results()
    inspected = [(Path(image["path"]).name, image.get("page")) for image in result["images"]]
    assert inspected == [("a.jpg", None), ("clip.bak", None), ("no suffix", None), ("stack.tif", 1), ("stack.tif", 2)]
    assert [Path(problem["path"]).name for problem in result["problems"]] == ["lone.NEF", "thermal.seq"]
    skipped = {Path(entry["path"]).name for entry in result["skipped"]}
    assert skipped == {"A.DNG", "clip.THM", "notes.txt", "flight.bin", ".hidden.jpg"}
    assert all(name in console and name in Path("out/report.html").read_text("utf-8") for name in skipped)
    assert console.count("Using ONNX Runtime") == 1
    assert "2" in [row["page"] for row in read_csv_rows("sightings.csv")]
    assert sorted(os.listdir("out/labels/stack pages")) == ["classes.txt", "stack_0002.jpg", "stack_0002.txt"]


def test_predict_rejects_annotated_output(exports, capsys):
    save_scene("a.jpg")
    run_cli("predict", exports["onnx"], "a.jpg", "--out=out")
    for name in ("pictures/a.jpg", "crops/000001.jpg"):
        shutil.copy(f"out/{name}", "copy.jpg")
        assert "drew boxes on" in run_failing_cli(capsys, "predict", exports["onnx"], "copy.jpg")


def test_predict_outputs_agree_at_max_detections(exports, capsys):
    save_scene("a.jpg")
    flags = ["--conf=oil stain (synthetic)=0.0001", "--conf=0.9", "--labels=yolo", "--max-detections=40"]
    run_cli("predict", exports["onnx"], "a.jpg", "--out=out", *flags)
    (image,) = read_results()["images"]
    count = len(image["boxes"])
    assert count > 5
    assert (
        count
        == len(read_csv_rows("findings.csv"))
        == len(read_csv_rows("detections.csv"))
        == len(os.listdir("out/crops"))
    )
    assert count == Path("out/labels/a.txt").read_text().count("\n")
    console = capsys.readouterr().out
    assert f"Found {count} oil" in console
    assert image["capped"]
    assert "--max-detections" in console
    assert "limit of 40 detections" in Path("out/report.html").read_text("utf-8")


def test_predict_continues_after_write_error(exports, capsys):
    save_scene("in/a.jpg")
    save_scene("in/a.jpg.d/b.jpg")
    os.rename("in/a.jpg", "in/a.png")  # its output file then collides with the other image's directory
    os.rename("in/a.jpg.d", "in/a.jpg")
    Image.new("RGB", (66_000, 8)).save("in/wider than a jpeg.png")
    assert "1 input(s) could not be read or written" in run_failing_cli(
        capsys, "predict", exports["onnx"], "in", "--out=out"
    )
    assert (len(read_results()["images"]), read_results()["complete"]) == (3, False)
    assert Image.open("out/pictures/wider than a jpeg.png").width == 66_000


@pytest.mark.parametrize("distribution", ["in-distribution", "noise", "no profile"])
def test_predict_prints_ood_warning_first(trained, demo_scenes, capsys, distribution):
    training_images = read_dataset(demo_scenes).splits["train"][:30]
    content = torch.load(trained / "best.ckpt")
    profile = build_ood_profile(
        training_images, [], lambda labelled_image: cv2.resize(decode_image(labelled_image.path), (128, 128))
    )
    content["sa_yolo"]["familiarity"] = {} if distribution == "no profile" else profile
    torch.save(content, "m.ckpt")
    paths = [labelled_image.path for labelled_image in training_images[:4]]
    if distribution == "noise":
        paths = ["noise.png"]
        Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(paths[0])
    capsys.readouterr()
    run_cli("predict", "m.ckpt", *paths, "--out=out")
    assert read_results()["unfamiliar"] == {"in-distribution": False, "noise": True, "no profile": None}[distribution]
    assert capsys.readouterr().out.startswith("These photos are unlike") == (distribution == "noise")
    assert ('"warnings": ["These photos' in Path("out/report.html").read_text("utf-8")) == (distribution == "noise")


def test_read_detections_checks_format_version():
    old = {"images": [{"path": "a.jpg", "width": 9, "height": 9, "boxes": []}], "problems": [], "complete": True}
    Path("old.json").write_text(json.dumps(old))
    read = read_detections(Path("old.json"))
    assert read.items() >= old.items()
    assert (read["unfamiliar"], read["gaps"]) == (None, [])
    Path("new.json").write_text(json.dumps(old | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        read_detections(Path("new.json"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["gone/"], "gone/"),
        (["a.jpg", "--conf=25"], "from 0 to 1"),
        (["a.jpg", "--device=gpu9"], "gpu9"),
        (["0", "a.jpg"], "last source"),
        (["a.jpg", "--conf=rust=0.3"], "oil stain (synthetic)"),
        (["a.jpg", "--conf=0,3"], "such as 0.3"),
        (["a.jpg", "--out=."], "among the files that are read"),
        ([".", "--out=."], "among the files that are read"),
    ],
)
def test_predict_rejects_invalid_options(trained, capsys, arguments, expected_message):
    save_scene("a.jpg")
    assert expected_message in run_failing_cli(capsys, "predict", trained / "best.ckpt", *arguments)
    assert not Path("runs").exists()


def test_info_matches_between_model_formats(trained, exports, capsys):
    def run_info(*arguments):
        capsys.readouterr()
        run_cli("info", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    published = run_info("yolo11n")
    assert (published["parameters"], round(published["gflops"], 1)) == (2624080, 6.5)
    checkpoint, *exported = (run_info(path) for path in (trained / "best.ckpt", *exports.values()))
    assert (checkpoint["architecture"], checkpoint["layers"]) == ("sa-yolo11n", published["layers"] + 3)
    for properties, key in itertools.product(
        exported, ("architecture", "parameters", "gflops", "class_names", "confidence", "image_size")
    ):
        assert properties[key] == checkpoint[key]
    assert "sa-yolo11s" in run_failing_cli(capsys, "info", "yolo12")
