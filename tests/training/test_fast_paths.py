"""How settings, the Trainer and the self-test's result choose a run's fast paths, without a GPU."""

from functools import partial, update_wrapper
from types import MethodType, SimpleNamespace

import pytest
import torch
from lightning import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

import sa_yolo
from sa_yolo.config.settings import ModelSettings
from sa_yolo.training import fast_paths
from sa_yolo.training.fast_paths import FastPaths
from sa_yolo.training.module import DetectionModule
from sa_yolo.training.self_test import FUSED_BATCH_NORM, TRAINING_GRAPH

BOTH = {TRAINING_GRAPH, FUSED_BATCH_NORM}


class ExtraLoss(DetectionModule):
    def training_step(self, batch, batch_index):
        return super().training_step(batch, batch_index) + 1


class ReadGradients(Callback):
    def on_after_backward(self, trainer, module):
        pass


@pytest.fixture(scope="module")
def network():
    return sa_yolo.build_model("yolo11n", 1)


def make_trainer(**changes):
    defaults = {"strategy": SingleDeviceStrategy("cuda:0"), "precision": "bf16-mixed", "_detect_anomaly": False}
    return SimpleNamespace(**defaults | {"is_global_zero": True, "callbacks": [], "lr_scheduler_configs": []} | changes)


def build_cli_module():
    """Return a module with `configure_optimizers` set on the instance, as LightningCLI does for `--optimizer`."""
    module = DetectionModule()
    method = update_wrapper(
        partial(LightningCLI.configure_optimizers, optimizer=None), LightningCLI.configure_optimizers
    )
    module.configure_optimizers = MethodType(method, module)
    return module


def choose(network, trainer=None, module_class=DetectionModule, **settings):
    trainer = trainer or make_trainer()
    obstacle = fast_paths.find_graph_obstacle(trainer, module_class(), DetectionModule, network)
    return fast_paths.choose_fast_paths(trainer, ModelSettings(**settings), network, None, obstacle)


@pytest.mark.parametrize(
    ("settings", "passed", "expected"),
    [
        ({}, BOTH, FastPaths(True, True)),
        ({}, {TRAINING_GRAPH}, FastPaths(True, False)),
        ({}, {FUSED_BATCH_NORM}, FastPaths(False, False)),
        ({}, set(), FastPaths(False, False)),
        ({"backend": "torch"}, BOTH, FastPaths(True, False)),
        ({"backend": "triton"}, set(), FastPaths(False, True)),
        ({"cuda_graphs": False}, None, FastPaths(False, False)),
        ({"cuda_graphs": True}, None, FastPaths(True, False)),
        ({"cuda_graphs": True, "backend": "triton"}, None, FastPaths(True, True)),
    ],
)
def test_choose_fast_paths(network, monkeypatch, settings, passed, expected):
    """`passed` is None where the self-test must not run."""
    monkeypatch.setattr(fast_paths, "resolve_backend", lambda *_: "triton")
    monkeypatch.setattr(fast_paths, "get_enabled_paths", lambda suite, *_: passed & set(suite.paths))
    assert choose(network, **settings) == expected


def test_batch_norm_is_not_tested_where_triton_cannot_run(network, monkeypatch):
    monkeypatch.setattr(fast_paths, "resolve_backend", lambda *_: "torch")
    monkeypatch.setattr(fast_paths, "get_enabled_paths", lambda suite, *_: set(suite.paths))
    assert choose(network) == FastPaths(True, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"trainer": make_trainer(strategy=DDPStrategy(parallel_devices=[torch.device("cuda:0")]))}, "single device"),
        ({"trainer": make_trainer(precision="16-mixed")}, "got 16-mixed"),
        ({"trainer": make_trainer(_detect_anomaly=True)}, "detect_anomaly"),
        ({"module_class": ExtraLoss}, "ExtraLoss overrides training_step"),
        ({"module_class": build_cli_module}, "overrides configure_optimizers"),
        ({"trainer": make_trainer(lr_scheduler_configs=[object()])}, "scheduler"),
        ({"compile": True}, "model.compile"),
    ],
)
def test_auto_stays_eager_with_the_cause(network, monkeypatch, caplog, arguments, cause):
    monkeypatch.setattr(DDPStrategy, "local_rank", 0)
    assert choose(network, **arguments) == FastPaths(False, False)
    (message,) = caplog.messages
    assert cause in message


@pytest.mark.parametrize("target", ["network.head", "network.head.bins"])
def test_auto_stays_eager_with_a_hook(caplog, target):
    network = sa_yolo.build_model("yolo11n", 1).requires_grad_()
    register_hook = network.head.register_forward_hook if target == "network.head" else network.head.bins.register_hook
    register_hook(lambda *_: None)
    assert choose(network) == FastPaths(False, False)
    assert f"{target} has a hook" in caplog.text


@pytest.mark.parametrize("backbone", ["own", "convnext_atto", "mobilenetv4_conv_small"])
def test_shipped_backbones_have_no_obstacle(backbone):
    network = sa_yolo.build_model("sa-yolo11n", 1, backbone=backbone)
    assert fast_paths.find_graph_obstacle(make_trainer(), DetectionModule(), DetectionModule, network) is None


def test_auto_stays_eager_with_a_registered_component(network, monkeypatch, caplog):
    monkeypatch.setattr(type(network.spec), "find_subprocess_obstacle", lambda _: "se is registered from Python")
    monkeypatch.setattr(fast_paths, "get_enabled_paths", None)
    assert choose(network) == FastPaths(False, False)
    assert caplog.messages == [f"The {TRAINING_GRAPH} is off: se is registered from Python."]
    assert choose(network, cuda_graphs=True).cuda_graph


def test_forced_graph_is_off_under_the_tuners_scheduler(network):
    assert not choose(network, make_trainer(lr_scheduler_configs=[object()]), cuda_graphs=True).cuda_graph


def test_auto_is_silent_on_a_cpu(network, caplog):
    assert choose(network, make_trainer(strategy=SingleDeviceStrategy("cpu"))) == FastPaths(False, False)
    assert not caplog.messages


@pytest.mark.parametrize(("callback", "expected"), [(Callback(), False), (ReadGradients(), True)])
def test_has_gradient_hook(callback, expected):
    module = DetectionModule()
    module._trainer = make_trainer(callbacks=[callback, *module.configure_callbacks()])
    assert fast_paths.has_gradient_hook(module, DetectionModule) == expected
