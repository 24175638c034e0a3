import hashlib

import huggingface_hub as hub
import pytest
import torch
from torch.nn import functional

import sa_yolo
from sa_yolo import ModelSpec, UserError
from sa_yolo.config.settings import LossGains
from sa_yolo.explain import Explainer
from sa_yolo.losses.terms import Targets
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.models.layers.blocks import ConvChain
from sa_yolo.models.layers.depthwise import convert_depthwise_layers
from sa_yolo.models.layers.packed import pack_convolutions
from sa_yolo.models.pretrained import resolve_initialization
from tests.models.untrained import save_untrained_model
from tests.models.weight_folders import write_weight_directory
from tests.support import TINY_SETTINGS, draw_stain_scene

SPEC = ModelSpec.named("sa-yolo11n")


@pytest.fixture(autouse=True)
def empty_hub(tmp_path, monkeypatch):
    """An empty cache, and a client that fails the test if it is called."""
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: pytest.fail("the network was used"))


def build_pretrained_model(spec, pretrained):
    start = resolve_initialization(spec, str(pretrained))
    detector = sa_yolo.build_model(start.spec, 2)
    return detector, start.load_into(detector)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_backbone_loads_weights_from_directory(architecture):
    directory, model = write_weight_directory(architecture, mean=[0.1, 0.2, 0.3], std=[2, 2, 2])
    detector, attributions = build_pretrained_model(SPEC, directory)
    images = torch.rand(1, 3, 64, 96)
    normalised = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 2
    expected = model.forward_intermediates(normalised, intermediates_only=True)[-1]
    torch.testing.assert_close(detector.eval().get_pretrained_layers()(images)[5], expected)
    digest = hashlib.sha256((directory / "model.safetensors").read_bytes()).hexdigest()
    assert attributions == [{"use": "backbone", "source": directory.name, "sha256": digest, "licence": "mit"}]


@pytest.mark.parametrize(
    ("arch", "backbone"),
    [
        ("sa-yolo11n-p2-asff-edam", "test_convnext"),
        ("sa-yolov8n", "test_vit"),
        ("sa-yolov5n-p2", "test_efficientnet"),
        ("yolov7", "test_resnet"),
    ],
)
def test_timm_backbone_trains_with_each_neck(arch, backbone):
    detector = sa_yolo.build_model(arch, 2, backbone=backbone, placement=["backbone_p3", "p4"])
    targets = Targets(torch.tensor([[[9.0, 9, 50, 60]]] * 2), torch.tensor([[1], [0]]), 0.2)
    with torch.autocast("cpu", torch.bfloat16):
        terms = detector.compute_losses(torch.rand(2, 3, 64, 96), targets, LossGains())
    sum(terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters() if parameter.requires_grad)
    is_frozen = not any(parameter.requires_grad for parameter in detector.get_pretrained_layers().parameters())
    assert is_frozen == (backbone == "test_vit")


@pytest.mark.parametrize("backbone", ["test_convnext", "test_vit"])
def test_saved_timm_model_runs_without_download(backbone):
    model = save_untrained_model("sa-yolo11n", backbone=backbone)
    (actual,) = sa_yolo.load(model).predict(draw_stain_scene()[0], conf=0, tile_size=128)
    assert len(actual)
    explainer = Explainer(model)
    first_layer = next(name for name in explainer.layers() if ".model." in name)
    assert explainer.explain(draw_stain_scene()[0], [first_layer], conf=0, box=1).heat.max() == 1


@pytest.mark.parametrize(
    ("backbone", "chains"), [("mobilenetv4_conv_small", 45), ("test_convnext", 9), ("efficientvit_b0", 0)]
)
def test_packed_backbone_preserves_feature_maps(backbone, chains):
    features = TimmFeatures(backbone)
    images = torch.rand(4, 3, 64, 96)
    for name, weight in features.named_parameters():
        if name.endswith(("gamma", "bias")):  # they start at about 0, which would hide their layers
            torch.nn.init.normal_(weight, std=0.3)
    calibrate_batch_norm(features, images)
    with torch.no_grad():
        expected = features.eval()(images)
        features.fuse()
        assert sum(isinstance(layer, ConvChain) for layer in features.modules()) >= chains
        pack_convolutions(features, torch.float32)
        actual = features(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(("kernel", "stride", "is_float32"), [(5, 1, True), (3, 2, True), (3, 1, False)])
def test_slow_depthwise_convolution_computes_in_float32(kernel, stride, is_float32):
    layer = torch.nn.Conv2d(8, 8, kernel, stride, groups=8)
    x = torch.randn(2, 8, 12, 12).bfloat16()
    exact = layer(x.float()).bfloat16()
    convert_depthwise_layers(layer)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x)
    assert actual.dtype == torch.bfloat16
    assert torch.equal(actual, exact) == is_float32


def test_ssd_renormalization_preserves_vgg_features():
    detector = sa_yolo.build_model("ssd", 2)
    weights = {
        f"features.{name}": torch.randn_like(tensor)
        for name, tensor in detector.get_pretrained_layers().state_dict().items()
    }
    detector.load_backbone(weights, [0.3, 0.4, 0.5], [0.2, 0.2, 0.2])
    images = torch.rand(1, 3, 8, 8)
    normalised = (images - torch.tensor([0.3, 0.4, 0.5]).view(3, 1, 1)) / 0.2
    expected = functional.conv2d(normalised, weights["features.0.weight"], weights["features.0.bias"])
    result = detector.detector.backbone.features[0](detector._normalize_images(images).tensors)
    torch.testing.assert_close(result[..., 1:-1, 1:-1], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(detector.detector.backbone.extra[0][5].weight, weights["features.12.weight"])


def test_invalid_arguments_raise_error_with_remedy():
    def get_error_message(pretrained, spec=SPEC):
        with pytest.raises(UserError) as caught:
            build_pretrained_model(spec, pretrained)
        return str(caught.value)

    directory, _ = write_weight_directory("test_resnet")
    assert "timm.list_pretrained" in get_error_message("resnet18.no_such_tag")
    assert "no directory" in get_error_message("weights/missing")
    assert "cc-by-nc-4.0" in get_error_message("auto", SPEC.changed(backbone="convnextv2_atto"))
    assert "takes the weights of a vgg16" in get_error_message(directory, ModelSpec.named("ssd"))
    (directory / "config.json").write_text('{"architecture": "test_efficientnet"}')
    assert "does not hold the weights" in get_error_message(directory)
    (directory / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "damaged" in get_error_message(directory)
    (directory / "config.json").write_text('{"model_type": "dinov2"}')
    assert "names no timm `architecture`" in get_error_message(directory)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    assert "can hold code" in get_error_message(directory)
    assert "--model.init" in get_error_message(directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="timm architecture"):
        SPEC.changed(backbone="hf-hub:owner/model")


@pytest.mark.parametrize("freezes", [True, False])
def test_freeze_general_keeps_frozen_weights_unchanged(scenes, freezes):
    directory, _ = write_weight_directory("test_convnext")
    before = build_pretrained_model(SPEC, directory)[0].get_pretrained_layers().model.state_dict()
    settings = TINY_SETTINGS | {"pretrained": str(directory), "optimization": {"freeze_general": freezes}}
    run = sa_yolo.fit(scenes, epochs=1, trainer={"limit_train_batches": 2}, verbose=False, **settings)
    after = read_checkpoint(run.last).load_model().get_pretrained_layers().model.state_dict()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    general = {name for name in before if name.startswith(("stem", "stages_0")) or "conv_dw" in name}
    assert general < set(before)
    assert unchanged == (general if freezes else set())
