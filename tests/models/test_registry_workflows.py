"""Custom components, and layers that were replaced by hand, through the public commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn

import sa_yolo
from sa_yolo import ModelSpec, UserError
from sa_yolo.config.registry import register_attention, register_box_loss
from sa_yolo.explain.explainer import Explainer
from sa_yolo.system import self_test
from sa_yolo.torch_inference.selection import should_use_cuda_graphs
from tests.models.custom_components import ChannelGate, compute_l1_loss
from tests.support import TINY_SETTINGS, run_python

pytestmark = pytest.mark.usefixtures("clear_registries")
STUDY_SCRIPT = """
import sys

from sa_yolo.config.registry import register_attention, register_box_loss
from sa_yolo.studies.definition import Study
from sa_yolo.studies.running import run_study
from tests.models.custom_components import ChannelGate, compute_l1_loss

register_attention("gate", lambda channels: ChannelGate(channels))  # the worker runs this line again
if __name__ == "__main__":
    register_box_loss("l1", compute_l1_loss)  # the worker receives this one pickled
    variants = {"custom": {"model.attention": "gate", "model.box_loss": "l1"}}
    options = {"model.arch": "yolo11n", "model.pretrained": "none", "data.image_size": 64, "trainer.max_epochs": 1}
    study = Study("custom", variants=variants, columns=["map50", "file_mb"], seeds=1)
    run_study(study, sys.argv[1], "out", options=options)
"""


def test_custom_components_run_from_fit_to_export(scenes, clear_registries):
    register_attention("gate", ChannelGate)
    register_box_loss("l1", compute_l1_loss)
    run = sa_yolo.fit(scenes, epochs=1, attention="gate", box_loss="l1", verbose=False, **TINY_SETTINGS)
    image = np.zeros((48, 64, 3), np.uint8)
    sa_yolo.evaluate(run.best, verbose=False)
    assert len(list(sa_yolo.load(run.best).predict(image))) == 1
    assert np.isfinite(Explainer(run.best).explain(image).heat).all()
    sa_yolo.export_model(run.best, out="model.onnx")

    clear_registries()
    assert len(list(sa_yolo.load("model.onnx").predict(image))) == 1
    sa_yolo.evaluate("model.onnx", scenes, verbose=False)
    for load_checkpoint in (sa_yolo.load, sa_yolo.evaluate, sa_yolo.export_model, Explainer):
        with pytest.raises(UserError, match=r"best.ckpt uses .* 'gate'.*register_attention"):
            load_checkpoint(run.best)


def test_study_workers_receive_registrations(scenes):
    Path("script.py").write_text(STUDY_SCRIPT)
    run_python("script.py", scenes)
    metrics = json.loads(Path("out/runs/custom/seed-0/metrics.json").read_text())
    assert "map50" in metrics


def test_python_registration_skips_self_test(monkeypatch, caplog):
    monkeypatch.setattr(self_test, "get_enabled_paths", lambda *_: pytest.fail("the self-test ran"))
    register_attention("gate", ChannelGate)
    assert not should_use_cuda_graphs("auto", ModelSpec(attention="gate"), torch.device("cuda"))
    (message,) = caplog.messages
    assert "register_attention('gate')" in message


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start"])
def test_fit_rejects_replaced_attention(scenes, hook):
    def replace_attention(self, trainer, module):
        module.network.neck.attention.p3 = nn.Identity()

    callback = type("AttentionReplacer", (Callback,), {hook: replace_attention})()
    with pytest.raises(UserError, match=r"neck.attention.p3.*register_attention"):
        sa_yolo.fit(scenes, epochs=1, out="run", callbacks=[callback], verbose=False, **TINY_SETTINGS)
    assert not list(Path("run").glob("*.ckpt"))
