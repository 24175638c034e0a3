import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import sa_yolo
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.models.transfer import read_weights, transfer_weights
from tests.models.peer_like import create_seeded_images, write_ultralytics_file
from tests.support import read_history, run_cli, run_failing_cli, run_python

ULTRALYTICS_SCRIPT = """
import sys, torch
from ultralytics import YOLO
model = YOLO(sys.argv[1])
network = model.model
for layer in network.modules():  # so that every layer matters to the output
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.weight.data.uniform_(0.5, 1), layer.bias.data.normal_(0, 0.3)
        layer.momentum = 1.0
images = torch.rand(2, 3, 96, 128)
network.train()(images)
model.ckpt = {}
model.save("ultralytics.pt")
decoded = YOLO("ultralytics.pt").model.double().eval()(images.double())[0]
torch.save({"images": images, "decoded": decoded.detach()}, "expected.pt")
"""


@pytest.mark.skipif(importlib.util.find_spec("ultralytics") is None, reason="requires Ultralytics")
@pytest.mark.parametrize("arch", ["yolo11n", "yolo11s", "yolo11l", "yolov8n", "yolov8m"])
def test_imported_model_matches_ultralytics(arch, tmp_path):
    run_python(
        "-c",
        ULTRALYTICS_SCRIPT,
        f"{arch}.yaml",
        YOLO_OFFLINE="1",
        YOLO_CONFIG_DIR=str(tmp_path),
        NO_ALBUMENTATIONS_UPDATE="1",
    )
    program = "import sys; sys.modules['ultralytics'] = None; from sa_yolo.cli import main; sys.exit(main())"
    assert arch in run_python("-c", program, "import", "ultralytics.pt", "--out=imported.ckpt")
    expected = torch.load("expected.pt")
    output = read_checkpoint("imported.ckpt").load_model().double()(expected["images"].double())
    centres, sizes, scores = expected["decoded"].transpose(1, 2).split([2, 2, 80], 2)
    assert sizes.std() > 1
    torch.testing.assert_close(
        output.boxes, torch.cat([centres - sizes / 2, centres + sizes / 2], 2), rtol=0, atol=1e-4
    )
    unsaturated = (scores > 1e-9) & (scores < 1 - 1e-9)
    torch.testing.assert_close(output.class_logits[unsaturated], scores.logit()[unsaturated], rtol=0, atol=1e-4)
    torch.testing.assert_close(output.class_logits.sigmoid(), scores, rtol=0, atol=1e-4)


@pytest.mark.parametrize("arch", ["yolo11n", "yolo11m", "yolov8n"])
def test_imported_model_matches_golden_outputs(arch):
    centres, sizes, scores = write_ultralytics_file("ultralytics.pt", arch).split(2, 2)
    model = read_weights(Path("ultralytics.pt")).load_model().double()
    output = model(create_seeded_images())
    assert model.spec.name == arch
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    torch.testing.assert_close(output.boxes, corners, rtol=0, atol=1e-6)
    torch.testing.assert_close(output.scores, scores, rtol=0, atol=1e-8)
    assert (model(create_seeded_images().flip(3)).boxes - corners).abs().max() > 0.01, "the image must reach the output"


def test_imported_checkpoint_works_in_commands(scenes, capsys):
    write_ultralytics_file("ultralytics.pt")
    run_cli("import", "ultralytics.pt", "--out=imported.ckpt")
    assert "licence" in capsys.readouterr().out
    assert sa_yolo.load("imported.ckpt").class_names == ["person", "oil stain (synthetic)"]
    run_cli("test", "--ckpt_path=imported.ckpt", "--data.path", scenes, "--out=scores")
    assert json.loads(Path("scores/metrics.json").read_text())["image_size"] == 128
    assert "--model.init" in run_failing_cli(capsys, "fit", "--ckpt_path=imported.ckpt", "--data.path", scenes)
    assert "sa-yolo import" in run_failing_cli(capsys, "info", "ultralytics.pt")
    assert "already holds" in run_failing_cli(capsys, "import", "ultralytics.pt", "--out=ultralytics.pt")


class CodeExecutionProbe:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: setattr(model, "note", CodeExecutionProbe()), "mkdir"),
        (lambda model: model.model.append(nn.Identity()), "other layers"),
        (lambda model: setattr(model.model[12], "f", [-1, 4]), "wired"),
        (lambda model: model.model[0].add_module("act", nn.ReLU()), "ReLU"),
        (lambda model: model.model[0].add_module("act", nn.Identity()), "none of the scales"),
        (lambda model: delattr(model, "names"), "does not hold"),
    ],
)
def test_import_rejects_unsupported_file_without_running_it(change, expected, capsys):
    write_ultralytics_file("ultralytics.pt", change=change)
    assert expected in run_failing_cli(capsys, "import", "ultralytics.pt", "--out=imported.ckpt")
    assert [path.name for path in Path().iterdir()] == ["ultralytics.pt"]


def create_checkpoint(model, class_names):
    return Checkpoint(Path("old.ckpt"), ModelMetadata(model.spec.as_dict(), class_names, 64), model.state_dict())


def test_transfer_matches_classes_by_name():
    source = sa_yolo.build_model("yolo11n", 2)
    model = sa_yolo.build_model("sa-yolo11n", 3)
    initial_weight = model.head.classes.p3.output.weight.clone()
    summary = transfer_weights(create_checkpoint(source, ["a", "b"]), model, ["b", "c", "d"])
    assert all(fragment in summary for fragment in ("backbone, neck, head.sides, head.classes", "'c', 'd'", "simamws"))
    assert "will no longer find 'a'" in summary
    assert "--data.path" in summary
    torch.testing.assert_close(model.neck.state_dict(), source.neck.state_dict())
    torch.testing.assert_close(
        model.head.classes.p3.output.weight, torch.cat([source.head.classes.p3.output.weight[1:], initial_weight[1:]])
    )


def test_transfer_reports_class_tower_with_different_channels():
    source = create_checkpoint(sa_yolo.build_model("yolo11n", 80), [str(number) for number in range(80)])
    summary = transfer_weights(source, sa_yolo.build_model("yolo11n", 1), ["0"])
    assert summary.splitlines()[1].endswith("width: head.classes.p3, head.classes.p4, head.classes.p5.")
    assert "'5' and 74 more" in summary


def test_transfer_matches_anchor_head_classes_by_name():
    source = sa_yolo.build_model("yolov5n", 2)
    model = sa_yolo.build_model("yolov5n", 2)
    transfer_weights(create_checkpoint(source, ["a", "b"]), model, ["b", "a"])
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(model(images).scores, source(images).scores.flip(2))
    torch.testing.assert_close(model(images).boxes, source(images).boxes)


def test_fit_inherits_architecture_from_init(trained, scenes, capsys):
    options = [
        "--data.path",
        scenes,
        "--data.image_size=128",
        "--model.init",
        trained / "best.ckpt",
        "--trainer.max_epochs=1",
    ]
    run_cli("fit", *options, "--model.optimization.learning_rate=1e-5", "--out=run")
    assert "Loaded 100.00%" in capsys.readouterr().err
    assert read_history("run")[0]["val/map50"] > 0.5
    assert "arch: sa-yolo11n" in Path("run/config.yaml").read_text()
    assert "same scale" in run_failing_cli(capsys, "fit", *options, "--model.arch=yolo11s")
