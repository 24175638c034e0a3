"""Training through CUDA graphs. With a GPU these tests use real graphs, and otherwise tests/fake_cuda_graph.py."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback
from PIL import Image

import sa_yolo
from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.system import hardware
from sa_yolo.system.self_test import decide_fast_path
from sa_yolo.training import fast_paths, graph_step, self_test
from sa_yolo_kernels import batch_norm_silu
from tests.fake_cuda_graph import use_fake_graphs_on_cpu
from tests.models.untrained import save_untrained_model
from tests.models.weight_folders import write_weight_directory
from tests.support import ROOT, TINY, TINY_SETTINGS, draw_stain_scene, run_failing_cli

DEVICE = hardware.get_default_device()


@pytest.fixture
def graphs(monkeypatch):
    """Allows `cuda_graphs=True` on a CPU."""
    use_fake_graphs_on_cpu(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(fast_paths, "find_graph_obstacle", lambda *_: None)
        monkeypatch.setattr("sa_yolo.training.trainer.should_use_cuda_graphs", lambda *_: True)


def measure_graph(spec, teacher=None, optimizer="muon"):
    dtype = "bfloat16" if DEVICE.type == "cuda" else "float32"
    arguments = (spec.as_dict(), teacher, optimizer, dtype, "auto", 0, False, (2, 3, 64, 96))
    return next(self_test.measure_paths(DEVICE, *arguments))


def fit(scenes, out, trainer=None, **settings):
    options = {"limit_train_batches": 4, "limit_val_batches": 0, "precision": 32, "deterministic": True}
    defaults = TINY_SETTINGS | {"epochs": 2, "batch_size": 4, "verbose": False, "workers": 0}
    return sa_yolo.fit(scenes, out=out, trainer=options | (trainer or {}), **defaults | settings)


def load_weights(path, key):
    state = torch.load(path, map_location="cpu", weights_only=True)[key]
    return torch.cat([tensor.flatten() for tensor in state.values() if tensor.is_floating_point()])


def assert_same_training(actual, expected, start):
    """Compares the change from the run `start`, for the weights and for their EMA."""
    for key in ("current_model_state", "state_dict"):
        initial = load_weights(start.last, key)
        actual_change, expected_change = (load_weights(run.last, key) - initial for run in (actual, expected))
        assert (actual_change - expected_change).norm() < 0.02 * expected_change.norm()
    assert actual.history[-1]["train/loss"] == pytest.approx(expected.history[-1]["train/loss"], rel=0.01)
    assert actual.history[-1]["step"] == expected.history[-1]["step"]


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(hardware, "measure_seconds", lambda *_: 1.0)


@pytest.mark.parametrize("recipe", ["default", "best", "small", "paper-a", "paper-b"])
def test_graph_step_matches_eager_step(graphs, untimed, recipe):
    model = yaml.safe_load((ROOT / f"configs/{recipe}.yaml").read_text()).get("model", {})
    spec = ModelSpec.named(model.get("arch", "sa-yolo11s")).changed(scale="n", backbone=model.get("backbone"))
    teacher = "convnext_atto" if recipe == "default" else None
    measurement = measure_graph(spec, teacher, model.get("optimization", {}).get("optimizer", "muon"))
    assert measurement.error < (measurement.tolerance if DEVICE.type == "cuda" else 0.01)


def test_graph_step_matches_eager_step_with_masks(graphs, untimed):
    measurement = measure_graph(ModelSpec.named("yolo11n").changed(masks=True), optimizer="sgd")
    assert measurement.error < (measurement.tolerance if DEVICE.type == "cuda" else 0.01)


def test_self_test_detects_learning_rate_frozen_at_capture(graphs, untimed, monkeypatch):
    use_rates = graph_step._use_device_rates
    monkeypatch.setattr(graph_step, "_use_device_rates", lambda optimizer, _: use_rates(optimizer, [2e-4] * 3))
    assert not decide_fast_path(measure_graph(ModelSpec.named("yolo11n"), optimizer="adamw")).is_enabled


@pytest.mark.parametrize("scale", [1, 1.1], ids=["correct", "wrong"])
def test_self_test_checks_fused_batch_norm(graphs, untimed, monkeypatch, scale):
    """On a CPU the op runs in Triton's interpreter, which is too slow for a network's layers."""
    monkeypatch.setattr(self_test, "batch_norm_silu", lambda x, norm: batch_norm_silu(x, norm) * scale)
    monkeypatch.setattr(self_test, "_BATCH_NORM_SHAPES", [(2, 8, 5, 7)])
    if DEVICE.type == "cpu":
        monkeypatch.setattr(self_test, "set_fused_batch_norm", lambda *_: None)
    arguments = (ModelSpec.named("yolo11n").as_dict(), None, "sgd", "float32", "auto", 0, True, (2, 3, 64, 64))
    _, measurement = self_test.measure_paths(DEVICE, *arguments)
    assert decide_fast_path(measurement).is_enabled == (scale == 1)


def test_self_test_detects_stale_input(graphs, untimed, monkeypatch):
    first_batches = {}
    pad_boxes = graph_step.pad_boxes_for_graph
    monkeypatch.setattr(graph_step, "pad_boxes_for_graph", lambda batch: first_batches.setdefault(0, pad_boxes(batch)))
    assert not decide_fast_path(measure_graph(ModelSpec.named("yolo11n"), optimizer="sgd")).is_enabled


class HalveGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for parameter in module.network.neck.parameters():
            parameter.grad = parameter.grad / 2


class FreezeNeck(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if trainer.global_step == 5:
            module.network.neck.requires_grad_(False).eval()


@pytest.mark.parametrize(
    ("trainer", "callbacks"),
    [
        ({"accumulate_grad_batches": 3}, []),  # 4 batches leave a shorter last window
        ({"accumulate_grad_batches": 2}, [HalveGradients()]),
        ({}, [FreezeNeck()]),
    ],
    ids=["accumulation", "gradient hook", "layers frozen mid-run"],
)
def test_fit_with_graphs_matches_eager_fit(scenes, graphs, trainer, callbacks):
    """SGD at a low rate, because larger steps amplify rounding."""
    optimization = {"optimizer": "sgd", "learning_rate": 1e-5, "warmup_epochs": 0, "ema_ramp_steps": 4}
    settings = {"callbacks": callbacks, "optimization": optimization}
    eager = fit(scenes, "eager", trainer, cuda_graphs=False, **settings)
    graphed = fit(scenes, "graphed", trainer, cuda_graphs=True, **settings)
    start = fit(scenes, "start", trainer, cuda_graphs=False, optimization=optimization | {"learning_rate": 0})
    assert_same_training(graphed, eager, start)


def test_distillation_with_graphs_resumes_exactly(scenes, graphs):
    class KeepFirstEpoch(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.strategy.checkpoint_io.wait()
                shutil.copy("complete/last.ckpt", "first.ckpt")

    Path("unlabelled").mkdir()
    for index in range(3):
        Image.fromarray(draw_stain_scene(index)[0]).save(f"unlabelled/{index}.png")
    teacher, _ = write_weight_directory("test_convnext")
    settings = {"teacher": str(teacher), "unlabelled": "unlabelled", "cuda_graphs": True}
    complete = fit(scenes, "complete", callbacks=[KeepFirstEpoch()], **settings)
    resumed = sa_yolo.fit(resume="first.ckpt", out="resumed", cuda_graphs=True, workers=0, verbose=False)
    assert complete.history[-1]["train/feature_loss"] > 0
    for key in ("current_model_state", "state_dict"):
        assert torch.equal(load_weights(resumed.last, key), load_weights(complete.last, key))


def test_crowded_batch_keeps_every_box(graphs):
    network = sa_yolo.build_model("yolo11n", 3).to(DEVICE, memory_format=torch.channels_last)
    eager, graphed = (self_test._TrainingReplica(network, None, "sgd", torch.float32) for _ in range(2))
    sparse = self_test._make_batch((2, 3, 64, 64), DEVICE, torch.channels_last)
    other = self_test._make_batch((2, 3, 64, 64), DEVICE, torch.channels_last)
    crowded = sparse._replace(
        boxes=torch.cat([sparse.boxes, other.boxes[:, :9]], 1),
        labels=torch.cat([sparse.labels, other.labels[:, :9]], 1),
    )
    for batch in [sparse, crowded] * 3:
        expected = eager.train_eagerly(batch, 0.5)
        torch.testing.assert_close(graphed.train_through_graph(batch, 0.5), expected, rtol=1e-3, atol=1e-4)
    assert len(graphed.graph_step.runner.graphs) == 2


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model.arch=ssd", "requires a YOLO"),
        ("--trainer.accelerator=cpu", "CUDA device"),
        ("--model.cuda_graphs=maybe", "--model.cuda_graphs expects bool or 'auto', got 'maybe'."),
    ],
)
def test_forced_graphs_are_rejected_with_the_cause(scenes, capsys, flag, cause):
    assert cause in run_failing_cli(
        capsys, "fit", "--data.path", scenes, *TINY, "--model.cuda_graphs=true", flag, "--out=run"
    )
    assert not Path("run").exists()


def test_forced_graphs_are_rejected_for_a_loss_with_data_dependent_shapes(scenes, monkeypatch):
    monkeypatch.setattr("sa_yolo.training.trainer.should_use_cuda_graphs", lambda *_: True)
    with pytest.raises(sa_yolo.UserError, match="data-dependent shapes"):
        fit(scenes, "run", arch="yolov7", cuda_graphs=True)


def test_forced_graphs_are_rejected_by_test_on_a_cpu(scenes, capsys):
    flags = ["--model.cuda_graphs=true", "--trainer.accelerator=cpu"]
    assert "requires a CUDA device" in run_failing_cli(capsys, "test", save_untrained_model("yolo11n"), scenes, *flags)
