"""Every family goes through the same commands."""

import json
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from benchmarks.accuracy.overfit import measure_overfit_ap50
from sa_yolo.export.exporter import write_model
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.system.offline import import_offline
from sa_yolo.torch_inference.runtime import TorchRuntime
from tests.models.untrained import create_small_scenes, save_untrained_model
from tests.support import draw_stain_scene, read_history, run_cli, run_failing_cli


@pytest.mark.parametrize(("arch", "size"), [("yolov8n", 256), ("sa-yolov5n-p2-asff-edam", 128)])
def test_small_family_overfits(arch, size):
    """benchmarks/accuracy/overfit.py runs the others, which take minutes."""
    assert measure_overfit_ap50(arch, size=size) > 0.85


@pytest.mark.parametrize("arch", ["yolov7", "ssd", "faster-rcnn"])
def test_large_family_runs_from_fit_to_predict(arch, scenes, capsys):
    few = [
        "--model.pretrained=none",
        "--data.batch_size=2",
        "--trainer.limit_train_batches=1",
        "--trainer.limit_val_batches=1",
    ]
    run_cli(
        "fit",
        "--data.path",
        scenes,
        "--model.arch",
        arch,
        "--data.image_size=64",
        *few,
        "--trainer.max_epochs=1",
        "--out=run",
    )
    run_cli("fit", "--ckpt_path=run/last.ckpt", *few, "--trainer.max_epochs=2")
    assert [row["val/loss"] > 0 for row in read_history("run")] == [True, True]
    run_cli("test", "--ckpt_path=run/last.ckpt", "--trainer.limit_test_batches=1", "--out=run")
    assert json.loads(Path("run/metrics.json").read_text())["images"] == 2
    (prediction,) = sa_yolo.load("run/last.ckpt").predict(draw_stain_scene()[0], conf=0)
    assert len(prediction)
    assert 128 < prediction.boxes.max() <= 256
    if arch != "yolov7":
        assert "Only the YOLO families export" in run_failing_cli(capsys, "export", "run/last.ckpt")
    for checkpoint in Path("run").glob("*.ckpt"):  # 1 GB in all
        checkpoint.unlink()


@pytest.mark.parametrize(
    ("file", "arch", "changes"),
    [
        ("m.onnx", "yolov5n-p2-asff-edam", {"attention": "non-local", "backbone": "test_vit"}),
        ("m.xml", "yolov8n-p2-asff-dam", {"attention": "coordinate", "backbone": "test_convnext"}),
    ],
)
def test_export_matches_checkpoint_for_optional_modules(file, arch, changes):
    checkpoint = read_checkpoint(save_untrained_model(arch, **changes))
    write_model(checkpoint, Path(file), None, None)
    # On the third scene this random model is ill-conditioned: PyTorch's own float32 is half a pixel from float64.
    scenes = create_small_scenes(2)[[0, 1, 0]]
    images = np.concatenate([scenes, scenes[:, :, :32]], 2)  # neither the batch nor the shape that was traced
    if file == "m.onnx":
        boxes, scores = sa_yolo.load(file).runtime(images)
    else:  # by default, OpenVINO uses bfloat16 on a CPU that supports it
        compiled = import_offline("openvino").compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        boxes, scores = compiled(images).to_tuple()
    expected_boxes, expected_scores = TorchRuntime(checkpoint.load_model(), checkpoint.metadata, "cpu", exact=True)(
        images
    )
    # An untrained model magnifies rounding: torch's own float32 and float64 differ by 2 px in a dozen corners.
    assert np.isclose(boxes, expected_boxes, rtol=0, atol=0.1).mean() > 0.995
    assert np.isclose(scores, expected_scores, rtol=0.01, atol=1e-6).mean() > 0.995
    np.testing.assert_allclose(boxes, expected_boxes, rtol=0, atol=4)
