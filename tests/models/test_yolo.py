import pytest
import torch

import sa_yolo
from sa_yolo.config.model_spec import PRESETS, YOLO_SCALES
from sa_yolo.config.registry import ATTENTION_REGISTRY, BOX_LOSS_REGISTRY
from sa_yolo.config.settings import LossGains
from sa_yolo.losses.iou import BOX_LOSSES
from sa_yolo.losses.terms import Targets
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.models.factory import YOLO_FAMILIES
from sa_yolo.models.inference_wrapper import compute_model_statistics
from sa_yolo.models.layers.attention import ATTENTION_FACTORIES
from sa_yolo.models.layers.packed import PackedConvolution, can_pack, pack_convolutions
from sa_yolo.models.layers.self_attention import SelfAttention
from sa_yolo_kernels import SimAMWS

# Parameters with 80, 3 and 1 classes, and GFLOPs of the convolutions at 640 px with 80.
PUBLISHED = {
    "yolo11n": (2624080, 2590425, 2590035, 6.5),
    "yolo11s": (9458752, 9428953, 9428179, 21.5),
    "yolo11m": (20114688, 20055321, 20053779, 68.0),
    "yolo11l": (25372160, 25312793, 25311251, 86.9),
    "yolo11x": (56966176, 56877241, 56874931, 194.9),
    "yolov8n": (3157200, 3011433, 3011043, 8.7),
    "yolov8s": (11166560, 11136761, 11135987, 28.6),
    "yolov5n": (1872157, 1767976, 1765270, 4.5),
    "yolov5s": (7235389, 7027720, 7022326, 16.4),
    "yolov7": (37622682, 37207344, 37196556, 105.8),
}
OTHER_COUNTS = {
    "yolov8m": 25902640,
    "yolov8l": 43691520,
    "yolov8x": 68229648,
    "yolov5m": 21190557,
    "yolov5l": 46563709,
    "yolov5x": 86749405,
}


def count_parameters(arch, classes=80, is_fused=False):
    with torch.device("meta"):
        model = sa_yolo.build_model(arch, classes)
    return sum(parameter.numel() for parameter in (model.fuse() if is_fused else model).parameters())


@pytest.mark.parametrize("arch", PUBLISHED)
def test_model_size_matches_published_values(arch):
    assert tuple(count_parameters(arch, classes) for classes in (80, 3, 1)) == PUBLISHED[arch][:3]
    assert count_parameters(f"sa-{arch}") == PUBLISHED[arch][0]
    assert compute_model_statistics(PRESETS[arch], 80, 320)["gflops"] * 4 == pytest.approx(PUBLISHED[arch][3], abs=0.07)


def test_variant_parameter_counts_match_published_values():
    assert {arch: count_parameters(arch) for arch in OTHER_COUNTS} == OTHER_COUNTS
    assert count_parameters("yolov5s-p2", 3) == 7172000
    assert (count_parameters("yolov5s", is_fused=True), count_parameters("yolov7", is_fused=True)) == (
        7225885,
        36905341,
    )


SMALL = [arch for arch, spec in PRESETS.items() if spec.scale == "n" or arch in ("yolov7", "sa-yolov7-p2-asff-edam")]
CHANGES = [{"attention": name} for name in ATTENTION_FACTORIES] + [{"box_loss": name} for name in BOX_LOSSES]


@pytest.mark.parametrize(
    ("arch", "changes"),
    [(arch, {}) for arch in SMALL] + [(arch, change) for arch in ("yolo11n", "yolov5n") for change in CHANGES],
)
def test_variant_trains_every_parameter(arch, changes):
    model, images = sa_yolo.build_model(arch, 2, **changes), torch.rand(2, 3, 64, 96)
    targets = Targets(torch.tensor([[[9.0, 9, 50, 60]], [[0, 0, 0, 0]]]), torch.tensor([[1], [-1]]), 0.2)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(images)
        sum(model.compute_losses(images, targets, LossGains(), output).values()).backward()
    assert output.boxes.shape[:2] == output.scores.shape[:2]
    assert output.boxes.dtype == output.scores.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    assert model.spec.name == arch or changes


def test_anchor_points_are_row_major_from_finest_level():
    output = sa_yolo.build_model("sa-yolo11n", 3)(torch.rand(2, 3, 64, 96))
    assert output.class_logits.shape == (2, 8 * 12 + 4 * 6 + 2 * 3, 3)
    assert output.centres[[0, 1, 12, 96, -1]].tolist() == [[4, 4], [12, 4], [4, 12], [8, 8], [80, 48]]
    distances = (output.side_logits[1, 96].softmax(1) * torch.arange(16)).sum(1) * 16
    torch.testing.assert_close(output.boxes[1, 96], 8 + distances * torch.tensor([-1, -1, 1, 1]))


def test_attention_follows_placement():
    def get_simamws_grids(model):
        return {name: layer.grid for name, layer in model.named_modules() if isinstance(layer, SimAMWS)}

    assert get_simamws_grids(sa_yolo.build_model("yolo11n")) == {}
    assert get_simamws_grids(sa_yolo.build_model("sa-yolo11n")) == {
        f"neck.attention.p{level}": 3 for level in (3, 4, 5)
    }
    moved = sa_yolo.build_model("sa-yolo11n", placement=["backbone_p2", "p4"], grid=1)
    assert get_simamws_grids(moved) == {"backbone.attention.p2": 1, "neck.attention.p4": 1}
    baseline, images = sa_yolo.build_model("yolo11n"), torch.rand(2, 3, 64, 64)
    baseline.load_state_dict(moved.state_dict())
    assert not torch.allclose(baseline(images).boxes, moved(images).boxes)


def test_self_attention_matches_per_head_reference():
    layer, x = SelfAttention(128).eval(), torch.randn(1, 128, 3, 5)
    attended, values = [], []
    for head in layer.query_key_value(x)[0].flatten(1).split(128):
        query, key, value = head[:32], head[32:64], head[64:]
        attended.append(value @ (query.T @ key / 32**0.5).softmax(1).T)
        values.append(value)
    expected = layer.project(torch.cat(attended).view_as(x) + layer.position(torch.cat(values).view_as(x)))
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("arch", ["sa-yolo11n", "yolov7"])
def test_fusion_preserves_output(arch):
    model, images = sa_yolo.build_model(arch, 2).double(), torch.rand(2, 3, 64, 64, dtype=torch.float64)
    for _ in range(3):
        model(images)
    before = model.eval()(images)
    torch.testing.assert_close(model.fuse()(images), before)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


@pytest.mark.parametrize(
    "arguments",
    [
        {"arch": "yolo12"},
        {"grid": 0},
        {"placement": ["p9"]},
        {"num_classes": 0},
        {"placement": ["p2"]},
        {"arch": "ssd", "p2": True},
    ],
)
def test_build_model_rejects_invalid_arguments(arguments):
    with pytest.raises(sa_yolo.UserError):
        sa_yolo.build_model(**arguments)


@pytest.mark.parametrize("arch", ["sa-yolo11n", "yolov5n-p2-asff-edam", "yolov7"])
def test_packing_preserves_output(arch):
    model, images = sa_yolo.build_model(arch, 2), torch.rand(4, 3, 64, 96)
    calibrate_batch_norm(model, images)
    with torch.no_grad():
        expected = model.fuse()(images)
        pack_convolutions(model, torch.float32)
        torch.testing.assert_close(model(images).boxes, expected.boxes, rtol=0.01, atol=0.5)


@pytest.mark.parametrize("changed", [None, lambda x, *_: x[:, :, ::2, ::2]], ids=["gone", "another meaning"])
def test_packing_falls_back_without_private_operators(changed, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn._convolution_pointwise, "default", changed)
    monkeypatch.setattr("sa_yolo.models.layers.packed.can_pack", can_pack.__wrapped__)
    model = sa_yolo.build_model("yolo11n", 2).fuse()
    pack_convolutions(model, torch.float32)
    assert not any(isinstance(layer, PackedConvolution) for layer in model.modules())


def test_builtin_names_match_implementations():
    assert (tuple(ATTENTION_FACTORIES), tuple(BOX_LOSSES)) == (
        ATTENTION_REGISTRY.builtin_names,
        BOX_LOSS_REGISTRY.builtin_names,
    )
    assert {name: tuple(family.SCALES) for name, family in YOLO_FAMILIES.items()} == YOLO_SCALES
