import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import sa_yolo
from sa_yolo import ModelSpec, UserError
from sa_yolo.config.registry import bind_registrations, register_attention, register_box_loss
from sa_yolo.config.settings import LossGains
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.losses import complete_iou_loss
from sa_yolo.losses.custom import resolve_box_loss
from sa_yolo.losses.terms import Targets
from sa_yolo.models.checkpoint import Checkpoint, read_checkpoint
from tests.models.custom_components import ChannelGate, build_batch, compute_l1_loss
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("clear_registries")
COMPONENTS = "tests.models.custom_components"
ENTRY_POINTS = f"""
[sa_yolo.attention]
gate = {COMPONENTS}:ChannelGate
broken = no_such_module:Layer
constant = math:pi
eca = {COMPONENTS}:ChannelGate
[sa_yolo.box_losses]
l1 = {COMPONENTS}:compute_l1_loss
"""


def compute_losses(model, box_count=1):
    torch.manual_seed(1)
    images, boxes, labels = build_batch(box_count)
    return model.compute_losses(images, Targets(boxes, labels, 0.25), LossGains())


def save_checkpoint(**changes):
    model = sa_yolo.build_model("yolo11n", 1, **changes)
    path = Path("model.ckpt")
    Checkpoint(path, ModelMetadata(model.spec.as_dict(), ["stain"], 64), model.state_dict()).save_weights(path)
    return path


def test_attention_factory_receives_channels_of_each_placement():
    register_attention("gate", ChannelGate)
    model = sa_yolo.build_model("yolo11n", 1, attention="gate", placement=("backbone_p2", "p4"))
    gates = {name: layer.conv.in_channels for name, layer in model.named_modules() if isinstance(layer, ChannelGate)}
    assert gates == {"backbone.attention.p2": 64, "neck.attention.p4": 128}


@pytest.mark.parametrize(
    ("register", "name", "implementation", "expected"),
    [
        (register_attention, "simamws", ChannelGate, "'simamws' is a built-in name"),
        (register_attention, "none", ChannelGate, "'none' is a built-in name"),
        (register_box_loss, "ciou", compute_l1_loss, "'ciou' is a built-in name"),
        (register_attention, "package.module:Gate", ChannelGate, "name must be a letter"),
        (register_attention, ChannelGate, "gate", "name must be a letter"),
        (register_box_loss, "l1", None, "function must be callable, got None"),
    ],
)
def test_register_rejects_invalid_arguments(register, name, implementation, expected):
    with pytest.raises(UserError, match=expected):
        register(name, implementation)


def test_register_warns_when_replacing_custom_name(caplog):
    register_attention("gate", ChannelGate)
    register_attention("gate", ChannelGate)
    assert not caplog.messages
    register_attention("gate", nn.Identity)
    assert "'gate' replaces an earlier registration" in caplog.text
    assert type(sa_yolo.build_model("yolo11n", 1, attention="gate").neck.attention.p3) is nn.Identity


def test_unknown_name_error_lists_choices_and_remedy():
    register_attention("gate", ChannelGate)
    with pytest.raises(UserError, match=r"'gait'.*Did you mean gate.*non-local, gate.*register_attention\('gait'"):
        ModelSpec(attention="gait")


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (lambda channels: torch.sigmoid, "must return an nn.Module"),
        (lambda channels: nn.AdaptiveAvgPool2d(1), r"input's shape \(1, 64, 24, 32\), got shape \(1, 64, 1, 1\)"),
    ],
)
def test_build_model_rejects_invalid_attention(factory, expected):
    register_attention("invalid", factory)
    with pytest.raises(UserError, match=expected):
        sa_yolo.build_model("yolo11n", 1, attention="invalid")


def test_fusion_ignores_attributes_of_custom_module():
    class FusingGate(ChannelGate):
        def __init__(self, channels):
            super().__init__(channels)
            self.fuse = nn.Conv2d(channels, channels, 1)

    register_attention("fusing", FusingGate)
    sa_yolo.build_model("yolo11n", 1, attention="fusing").fuse()


@pytest.mark.parametrize("arch", ["yolo11n", "yolov5n", "yolov7"])
def test_custom_box_loss_matches_builtin_equivalent(arch):
    def compute_ciou_loss(predicted, target):
        assert predicted.shape == target.shape == (len(target), 4)
        assert (target[:, 2:] > target[:, :2]).all(), "padding reached the function"
        return complete_iou_loss(predicted, target)

    register_box_loss("custom", compute_ciou_loss)
    results = []
    for name in ("ciou", "custom"):
        torch.manual_seed(0)
        model = sa_yolo.build_model(arch, 1, box_loss=name)
        loss = compute_losses(model)["box"]
        assert loss > 0
        results.append((loss, torch.autograd.grad(loss, next(model.backbone.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("arch", ["yolo11n", "yolov5n"])
def test_custom_box_loss_is_not_called_without_objects(arch):
    register_box_loss("custom", lambda predicted, target: pytest.fail("called with no pairs"))
    loss = compute_losses(sa_yolo.build_model(arch, 1, box_loss="custom"), box_count=0)["box"]
    assert loss == 0
    assert loss.requires_grad


class ProgressLoss(nn.Module):
    def forward(self, predicted, target, progress):
        return predicted[:, 0] * progress


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda predicted, target: predicted[:, 0], 1),
        (lambda predicted, target: predicted[:, :1], 1),
        (lambda predicted, target, eps=3: predicted[:, 0] * eps, 3),
        (lambda predicted, target, progress: predicted[:, 0] * progress, 0.25),
        (lambda predicted, target, fraction: predicted[:, 0] * fraction, 0.25),
        (lambda predicted, target, progress, /: predicted[:, 0] * progress, 0.25),
        (lambda predicted, target, eps=3, *, progress=1: predicted[:, 0] * progress, 0.25),
        (ProgressLoss(), 0.25),
    ],
)
def test_custom_box_loss_receives_progress_if_declared(function, expected):
    register_box_loss("custom", function)
    losses = resolve_box_loss("custom")(torch.ones(2, 4), torch.ones(2, 4), 0.25, torch.tensor([True, False]))
    assert losses.tolist() == [expected, 0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda predicted, target: (predicted - target).mean(), r"shape \(2,\) for 2 pairs of boxes, got shape \(\)"),
        (lambda predicted, target: 0.0, "got float"),
        (lambda predicted: predicted, r"must accept \(predicted, target\)"),
        (lambda predicted, target, *, beta: predicted, r"got \(predicted, target, \*, beta\)"),
    ],
)
def test_custom_box_loss_rejects_invalid_function(function, expected):
    register_box_loss("custom", function)
    with pytest.raises(UserError, match=expected):
        resolve_box_loss("custom")(torch.ones(2, 4), torch.ones(2, 4), 0.25, None)


def test_model_keeps_box_loss_when_copied_or_pickled():
    register_box_loss("l1", compute_l1_loss)
    for name in ("uiou", "l1"):
        model = sa_yolo.build_model("yolo11n", 1, box_loss=name)
        for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(compute_losses(duplicate), compute_losses(model))


def test_entry_points_provide_components(install_entry_points):
    install_entry_points(ENTRY_POINTS)
    model = sa_yolo.build_model("yolo11n", 1, attention="gate", box_loss="l1")
    assert type(model.neck.attention.p3) is ChannelGate
    assert model.box_loss.function is compute_l1_loss
    assert model.spec.find_subprocess_obstacle() is None


def test_entry_point_cannot_replace_builtin(install_entry_points, caplog):
    install_entry_points(ENTRY_POINTS)
    ModelSpec(attention="gate")
    assert "'eca' is a built-in name" in caplog.text
    assert type(sa_yolo.build_model("yolo11n", 1, attention="eca").neck.attention.p3) is not ChannelGate


@pytest.mark.parametrize(
    ("name", "expected"),
    [("broken", "no_such_module:Layer .ModuleNotFoundError"), ("constant", "callable"), ("gate", "ambiguous")],
)
def test_invalid_entry_point_fails_only_when_built(install_entry_points, name, expected):
    install_entry_points(ENTRY_POINTS)
    install_entry_points("[sa_yolo.attention]\ngate = torch.nn:Identity", "other")
    spec = ModelSpec(scale="n", attention=name)
    with pytest.raises(UserError, match=expected):
        sa_yolo.build_model(spec)


def test_registration_does_not_import_torch():
    run_python(
        "-c",
        "import sys; from sa_yolo.config import model_spec, registry; registry.register_attention('custom', print); "
        "model_spec.ModelSpec(attention='custom'); assert 'torch' not in sys.modules",
    )


@pytest.mark.parametrize(
    ("setting", "register", "implementation"),
    [("attention", register_attention, ChannelGate), ("box_loss", register_box_loss, compute_l1_loss)],
)
def test_checkpoint_requires_registration(setting, register, implementation, clear_registries):
    register("custom", implementation)
    path = save_checkpoint(**{setting: "custom"})
    assert b"custom_components" not in path.read_bytes()
    assert f"register_{setting}('custom')" in read_checkpoint(path).load_model().spec.find_subprocess_obstacle()
    clear_registries()
    with pytest.raises(UserError, match=rf"model.ckpt uses .* 'custom'.*sa_yolo.register_{setting}\('custom'"):
        read_checkpoint(path).load_model()


def test_checkpoint_rejects_different_factory():
    register_attention("gate", ChannelGate)
    path = save_checkpoint(attention="gate")
    register_attention("gate", partial(ChannelGate, kernel_size=3))
    with pytest.raises(UserError, match="do not fit the module that is registered as 'gate'"):
        read_checkpoint(path).load_model()


def test_bind_registrations_restores_importable_callables(clear_registries):
    register_attention("gate", ChannelGate)
    register_attention("unused", lambda channels: nn.Identity())
    task = pickle.dumps(bind_registrations(sa_yolo.build_model, [ModelSpec(attention="gate")]))
    clear_registries()
    assert type(pickle.loads(task)("yolo11n", attention="gate").neck.attention.p3) is ChannelGate


def test_bind_registrations_reports_unpicklable_callable(clear_registries):
    register_attention("gate", lambda channels: nn.Identity())
    task = pickle.dumps(bind_registrations(print, [ModelSpec(attention="gate")]))
    clear_registries()
    with pytest.raises(UserError, match=r"'gate'.*worker process cannot import.*top level"):
        pickle.loads(task)()
