import csv
import hashlib
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

import sa_yolo
from sa_yolo.cli import main
from sa_yolo.core.boxes import clip_boxes, compute_areas
from sa_yolo.inference import pipeline
from sa_yolo.inference.background_writer import WriteErrorCollector
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inspection.registration import scene_cache, scene_loader
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.io.video import VideoFrame
from sa_yolo.predict.live_findings import LiveFindingsWriter
from tests.support import TINY, draw_stain_scene, run_cli, run_failing_cli

SOUTH_WEST = {
    GPS.GPSLatitudeRef: "S",
    GPS.GPSLatitude: (33.0, 27.0, 36.0),
    GPS.GPSLongitudeRef: "W",
    GPS.GPSLongitude: (70.0, 39.0, 0.0),
    GPS.GPSAltitudeRef: b"\1",
    GPS.GPSAltitude: 12.5,
}


def save_geotagged_image(path, gps, capture_time="2026:05:04 10:20:30"):
    exif = Image.Exif()
    exif[IFD.GPSInfo], exif[IFD.Exif] = gps, {Base.DateTimeOriginal: capture_time, Base.OffsetTimeOriginal: "-04:00"}
    Image.fromarray(draw_stain_scene()[0]).save(path, exif=exif)


def read_findings(directory="."):
    with open(Path(directory, "findings.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_findings_include_location_time_crop_and_model_hash(trained):
    save_geotagged_image("=a.jpg", SOUTH_WEST)
    Image.fromarray(draw_stain_scene(2)[0]).save("b.png")
    run_cli("predict", trained / "best.ckpt", "=a.jpg", "b.png", "--out=out")
    first, *_, last = rows = read_findings("out")
    assert (first["source"], first["time"], last["time"]) == ("'=a.jpg", "2026-05-04T10:20:30-04:00", "")
    assert [first[key] for key in ("latitude", "longitude", "altitude")] == ["-33.46", "-70.65", "-12.5"]
    assert first["altitude_kind"] == "sea level"
    assert first["model"] == hashlib.sha256((trained / "best.ckpt").read_bytes()).hexdigest()
    assert all(Image.open(Path("out", row["crop"])).size == (192, 192) for row in rows)
    features = json.loads(Path("out/findings.geojson").read_text())["features"]
    assert [features[0]["geometry"]["coordinates"], features[-1]["geometry"]] == [[-70.65, -33.46], None]

    run_cli("predict", trained / "best.ckpt", "b.png", "--out=none", "--ignore=oil stain (synthetic)")
    assert read_findings("none") == []


@pytest.mark.parametrize("is_textured", [True, False])
def test_tracking_bridges_detection_dropout_during_pan(is_textured):
    """Two defects are closer than the camera's motion during the dropout. If `is_textured`, the pan also reverses."""
    random = np.random.default_rng(0)
    ground = cv2.resize(random.integers(256, size=(30, 150, 3), dtype=np.uint8), (1500, 300)) * is_textured
    defects = np.float32([[420, 100, 440, 116], [470, 102, 490, 118], [700, 200, 730, 220]])
    steps = [8] * 24 + ([-5] * 4 if is_textured else [8] * 4) + [8] * 50
    findings = LiveFindingsWriter(Path(), ["crack"], [], "hash", WriteErrorCollector())
    for frame_index, left in enumerate(np.cumsum(steps)):
        boxes = clip_boxes(defects - np.float32([left, 0, left, 0]), 400, 300)
        boxes = boxes[(compute_areas(boxes) > 100) & (not 20 <= frame_index < 28)]
        boxes += np.float32(random.normal(0, 0.5, boxes.shape))
        scores = np.full(len(boxes), 0.9 if frame_index == 45 else 0.5)
        frame = {"path": "clip.mp4", "frame": frame_index, "seconds": frame_index / 25, "fps": 25}
        image_fields = {"width": 400, "height": 300, "pixels": ground[:, left : left + 400]}
        findings.add_prediction(
            Prediction(boxes, np.zeros(len(boxes), int), scores, class_names=["crack"], **frame, **image_fields)
        )
    findings.close()
    rows = read_findings()
    assert [row["frame"] for row in rows] == ["45"] * 3
    spans_dropout = [float(row["first_seconds"]) < 0.8 < 1.12 < float(row["last_seconds"]) for row in rows]
    assert spans_dropout == [True, True, False]
    assert [path.name[-10:] for path in Path("frames").iterdir()] == ["000045.jpg"], "only the best frame is kept"


def test_since_gives_defects_their_earlier_ids(exports, capsys):
    for name in ("then", "now"):
        Path(f"in/{name}").mkdir(parents=True)
        Image.fromarray(draw_stain_scene(1)[0]).save(f"in/{name}/a.jpg", quality=90 + len(name))
    run_cli("predict", exports["onnx"], "in/then", "--out=then")
    run_cli("predict", exports["onnx"], "in/now", "--out=now", "--since=then")
    expected = {row["defect_id"]: "still there" for row in read_findings("then")}
    assert {row["defect_id"]: row["change"] for row in read_findings("now")} == expected != {}
    assert "contains no detections.json" in run_failing_cli(capsys, "predict", exports["onnx"], "in/now", "--since=in")


def test_merged_shards_equal_unsharded_run(exports, capsys):
    Path("in").mkdir()
    for name, seed in zip("abc", (1, 2, 3), strict=True):
        Image.fromarray(draw_stain_scene(seed)[0]).save(f"in/{name}.jpg")
    command = ["predict", exports["onnx"], "in", "--no-pictures"]
    run_cli(*command, "--out=unsharded")
    for shard_index in (1, 2, 3, 4):  # the last shard is empty
        run_cli(*command, f"--shard={shard_index}/4", f"--out=parts/{shard_index}")
    capsys.readouterr()
    run_cli("report", "parts/3", "parts/1", "--out=some")
    assert "2 of 4 shards" in capsys.readouterr().out
    run_cli("report", "parts", "--out=joined")
    assert "shards" not in capsys.readouterr().out
    assert read_findings("joined") == read_findings("unsharded") != []
    assert "1 <= INDEX <= COUNT" in run_failing_cli(capsys, *command, "--shard=0/4")
    assert "such as 2/8" in run_failing_cli(capsys, *command, "--shard=2")


def test_interrupted_stream_writes_report_from_saved_frames(exports, monkeypatch):
    def read_interrupted_stream(*_):
        yield from (VideoFrame(draw_stain_scene()[0], frame_index, frame_index / 5, 5) for frame_index in range(5))
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "read_stream", read_interrupted_stream)
    assert (
        main(["predict", str(exports["onnx"]), "rtsp://me:secret@127.0.0.1/key", "--out=out", "--no-pictures"]) == 130
    )
    row = read_findings("out")[0]
    assert (row["frames_seen"], row["asset"]) == ("5", row["source"])
    assert Path("out", row["crop"]).is_file()
    assert not any(b"secret" in path.read_bytes() for path in Path("out").rglob("*.*"))


def test_near_misses_are_excluded_from_boxes_and_findings(exports):
    Image.fromarray(draw_stain_scene()[0]).save("a.jpg")
    (best, *_), *_ = (prediction.scores for prediction in sa_yolo.load(exports["onnx"]).predict("a.jpg"))
    run_cli("predict", exports["onnx"], "a.jpg", "--out=out", f"--conf={(best + 1) / 2}")
    (image,) = json.loads(Path("out/detections.json").read_text())["images"]
    assert (image["boxes"], read_findings("out")) == ([], [])
    assert image["near_misses"][0]["score"] == pytest.approx(best, abs=1e-4)


def test_equipment_classes_propagate_from_check_to_report(scenes, capsys):
    shutil.copytree(scenes, "set")
    for path in Path("set").rglob("labels/**/*.txt"):
        path.write_text("0 0.5 0.5 0.1 0.1\n1 0.5 0.5 0.8 0.8\n")
    settings = yaml.safe_load(Path("set/data.yaml").read_text()) | {"names": ["oil", "big tank"], "nc": 2}
    Path("set/data.yaml").write_text(yaml.safe_dump(settings))
    run_cli("check", "set", "--quick")
    assert "treats 'big tank' as equipment" in capsys.readouterr().out
    fit = ["fit", "set", *TINY, "--epochs=1", "--trainer.limit_train_batches=1"]
    assert "is no class" in run_failing_cli(capsys, *fit, "--data.equipment=tank")
    run_cli(*fit, "--data.equipment", "big tank", "--out=run")
    Image.fromarray(draw_stain_scene()[0]).save("a.jpg")
    run_cli("predict", "run/best.ckpt", "a.jpg", "--out=out", "--conf=big tank=0", "--conf=oil=1", "--max-detections=3")
    assert json.loads(Path("out/detections.json").read_text())["equipment"] == ["big tank"]
    assert read_findings("out") == []
    assert Path("out/equipment.csv").read_text("utf-8").count("big tank") >= 1


@pytest.mark.parametrize("cache_state", ["valid", "deleted", "corrupt"])
def test_report_reads_features_that_predict_cached(exports, monkeypatch, cache_state):
    for index in range(3):
        Image.fromarray(np.roll(draw_stain_scene()[0], index, 1)).save(f"{index}.jpg")
    run_cli("predict", exports["onnx"], "0.jpg", "1.jpg", "2.jpg", "--out=out", "--no-pictures")
    cache_file = Path("out", scene_cache.FILE_NAME)
    if cache_state != "valid":
        cache_file.unlink()
    if cache_state == "corrupt":
        cache_file.write_text("not a database")
    read_sources = []
    read_pixels = scene_loader.read_pixels
    monkeypatch.setattr(
        scene_loader, "read_pixels", lambda image, side: read_sources.append(image.source) or read_pixels(image, side)
    )
    images = []
    for entry in json.loads(Path("out/detections.json").read_text())["images"]:
        image = SurveyImage(entry["path"], entry["width"], entry["height"], Path(entry["path"]))
        image.content_id = entry["content_id"]
        image.observations = [Observation(image, "oil", tuple(box["xyxy"]), box["score"]) for box in entry["boxes"]]
        images.append(image)
    assert max(map(len, Associator([Path("out")]).group_observations(images))) == 3
    assert len(read_sources) == (0 if cache_state == "valid" else 3)
