import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sa_yolo
from sa_yolo import UserError
from sa_yolo.config.registry import register_attention
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.models.architecture_check import require_unmodified_architecture
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from sa_yolo.training.sync_batch_norm import ReversibleSyncBatchNorm
from sa_yolo_kernels import SimAMWS


class SimAMWSSubclass(SimAMWS):
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("arch", "path", "replacement"),
    [
        ("sa-yolo11n", "neck.attention.p3", nn.Identity()),
        ("sa-yolo11n", "neck.attention.p4", torch.compile(nn.Sigmoid())),
        ("sa-yolo11n", "neck.attention.p5", SimAMWS(grid=1)),
        ("sa-yolo11n", "neck.attention.p5", SimAMWSSubclass()),
        ("sa-yolo11n", "neck.attention.p5", nn.Sequential(SimAMWS(), nn.ReLU())),
        ("sa-yolov5n", "backbone.attention.p2", SimAMWS()),
        ("yolov8n", "neck.attention.p3", SimAMWS()),
        ("yolo11n", "backbone.stem.activation", nn.ReLU()),
    ],
)
def test_check_rejects_replaced_layer(arch, path, replacement):
    model = sa_yolo.build_model(arch, 1)
    model.set_submodule(path, replacement, strict=True)
    with pytest.raises(UserError, match=rf"{path} was changed by hand.*register_attention"):
        require_unmodified_architecture(model)


def test_check_rejects_changed_simamws_argument():
    model = sa_yolo.build_model("sa-yolo11n", 1)
    model.neck.attention.p3.grid = 2
    with pytest.raises(UserError, match=r"from SimAMWS\(grid=3, lam=0.0001\) to SimAMWS\(grid=2"):
        require_unmodified_architecture(torch.compile(copy.deepcopy(model)))


@pytest.mark.parametrize(
    "changes", [{}, {"attention": "coordinate"}, {"attention": "norm"}, {"backbone": "test_efficientnet"}]
)
def test_check_accepts_sync_batch_norm(changes, clear_registries):
    register_attention("norm", nn.BatchNorm2d)
    model = sa_yolo.build_model("sa-yolo11n", 1, **changes)
    require_unmodified_architecture(ReversibleSyncBatchNorm().apply(model))


def test_check_accepts_reparametrizations_and_hooks(clear_registries):
    register_attention("conv", lambda channels: nn.Conv2d(channels, channels, 1))
    model = sa_yolo.build_model("yolo11n", 1, attention="conv")
    prune.l1_unstructured(model.neck.attention.p3, "weight", 0.5)
    parametrizations.weight_norm(model.neck.attention.p4)
    model.neck.attention.p5.register_forward_hook(lambda *_: None)
    require_unmodified_architecture(model)


def test_compiled_submodules_pass_check_and_reload():
    model = sa_yolo.build_model("sa-yolo11n", 1)
    model.neck.attention.p3 = torch.compile(model.neck.attention.p3)
    model.neck = torch.compile(model.neck)
    model.backbone.compile()
    require_unmodified_architecture(torch.compile(model))
    path = Path("model.ckpt")
    Checkpoint(path, ModelMetadata(model.spec.as_dict(), ["stain"], 64), model.state_dict()).save_weights(path)
    torch.testing.assert_close(list(read_checkpoint(path).load_model().parameters()), list(model.parameters()))
