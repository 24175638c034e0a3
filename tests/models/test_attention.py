"""Each module against its paper's formula, written for one image."""

import pytest
import torch
from torch.nn import functional

from sa_yolo.models.layers import attention


@pytest.fixture
def x():
    return torch.randn(1, 128, 4, 6)


@torch.no_grad()
def test_spatial_attention_matches_formula(x):
    layer = attention.SpatialAttention(128)
    padded = functional.pad(torch.stack([x[0].mean(0), x[0].max(0).values]), [3] * 4)
    logits = [[(padded[:, i : i + 7, j : j + 7] * layer.conv.weight[0]).sum() for j in range(6)] for i in range(4)]
    torch.testing.assert_close(layer(x), x * torch.tensor(logits).sigmoid())


def test_efficient_channel_attention_matches_formula(x):
    layer = attention.EfficientChannelAttention(128)
    padded = functional.pad(x[0].flatten(1).mean(1), [2, 2])
    gates = torch.stack([padded[channel : channel + 5] @ layer.conv.weight[0, 0] for channel in range(128)]).sigmoid()
    torch.testing.assert_close(layer(x), x * gates[:, None, None])


def test_coordinate_attention_matches_formula(x):
    layer = attention.CoordinateAttention(128).eval()

    def gate(line, output):
        return output(layer.squeeze(line.mean(1)[None, :, None, None])).sigmoid().flatten()

    rows = torch.stack([gate(x[0, :, i], layer.rows) for i in range(4)], 1)
    columns = torch.stack([gate(x[0, :, :, j], layer.columns) for j in range(6)], 1)
    torch.testing.assert_close(layer(x), x * rows[:, :, None] * columns[:, None])


def test_non_local_block_matches_formula(x):
    layer = attention.NonLocalBlock(128).eval()
    torch.testing.assert_close(layer(x), x)
    torch.nn.init.ones_(layer.norm.weight)
    keys, values = (functional.max_pool2d(part(x), 2)[0].flatten(1) for part in (layer.key, layer.value))
    pairs = (layer.query(x)[0].flatten(1).T @ keys).exp()
    gathered = (values @ (pairs / pairs.sum(1, keepdim=True)).T).view(1, 64, 4, 6)
    torch.testing.assert_close(layer(x), x + layer.norm(layer.project(gathered)))
