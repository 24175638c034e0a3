import math
from dataclasses import replace

import pytest
import torch

import sa_yolo
from sa_yolo.config.settings import Optimization
from sa_yolo.training.ema import compute_ema_decay
from sa_yolo.training.muon import Muon
from sa_yolo.training.optimization import build_optimizer, set_learning_rates

SGD = Optimization("sgd", 0.01, 0.01, 0.937, 0.0005, 3, 0.8, 0.1, 0.9999, 2000)


def test_only_convolution_weights_decay():
    network = sa_yolo.build_model("yolo11n", 1)
    decayed = [
        p
        for group in build_optimizer(SGD, network, False).param_groups
        if group["weight_decay"]
        for p in group["params"]
    ]
    assert set(decayed) == {layer.weight for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)}


@pytest.mark.parametrize(
    ("progress", "rate", "bias_rate", "momentum"),
    [(0, 0, 0.1, 0.8), (0.01, 0.0049505, 0.0549505, 0.8685), (0.5, 0.00505, 0.00505, 0.937), (1, 1e-4, 1e-4, 0.937)],
)
def test_schedule_decays_after_warmup(progress, rate, bias_rate, momentum):
    optimizer = build_optimizer(SGD, torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.BatchNorm2d(1)), False)
    set_learning_rates(SGD, optimizer, progress, epoch_count=150)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate, rate, bias_rate])
    assert optimizer.param_groups[0]["momentum"] == pytest.approx(momentum)


def test_ema_decay_ramps_from_zero():
    assert [compute_ema_decay(SGD, updates) for updates in (0, 2000)] == pytest.approx([0, 0.9999 * (1 - 1 / math.e)])
    assert [compute_ema_decay(replace(SGD, ema_ramp_steps=0), updates) for updates in (0, 1)] == [0, 0.9999]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("outputs", "inputs", "kernel"), [(16, 8, 3), (64, 16, 1)])
def test_muon_orthogonalizes_only_matrix_updates(layout, outputs, inputs, kernel):
    layer = torch.nn.Conv2d(inputs, outputs, kernel).to(memory_format=layout)
    optimizer = Muon(layer.parameters(), 0.1, weight_decay=0)
    weight, bias = (parameter.detach().clone() for parameter in layer.parameters())
    layer.weight.grad, layer.bias.grad = torch.randn_like(weight), torch.ones_like(bias)
    left, _, right = torch.linalg.svd(layer.weight.grad.flatten(1), full_matrices=False)
    optimizer.step()
    step = (weight - layer.weight).flatten()
    assert torch.cosine_similarity(step, (left @ right).flatten(), 0) > 0.97
    assert step.square().mean().sqrt().item() == pytest.approx(0.03, rel=0.2)
    torch.testing.assert_close(layer.bias, bias - 0.1)
