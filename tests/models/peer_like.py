"""Writes a file like those of Ultralytics, without it: its recorded tree of layers, filled with seeded weights.

`golden/` holds each tree, and what Ultralytics computed with these weights. `record_golden.py` made them.
"""

import json
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

GOLDEN = Path(__file__).parent / "golden"
CLASSES = ("person", "oil stain (synthetic)")


def create_seeded_images():
    return torch.from_numpy(np.random.RandomState(1).rand(1, 3, 64, 96))


@torch.no_grad()
def seed_weights(model):
    """Every layer then matters to the output. NumPy promises that `RandomState` never changes."""
    random = np.random.RandomState(0)

    def fill(tensor, low, high):
        tensor.copy_(torch.from_numpy(random.uniform(low, high, tensor.shape)))

    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            fill(layer.weight, 0.8, 1.2)
            fill(layer.bias, -0.3, 0.3)
            fill(layer.running_mean, -0.2, 0.2)
            fill(layer.running_var, 0.8, 1.2)
        elif isinstance(layer, nn.Conv2d) and ".dfl." not in name:  # that one holds the numbers 0 to 15
            limit = (5 / layer.weight[0].numel()) ** 0.5
            for parameter in layer.parameters():
                fill(parameter, -limit, limit)


def write_ultralytics_file(path, arch="yolo11n", change=lambda model: None):
    """Returns the boxes (centre and size) and scores that Ultralytics gave for `create_seeded_images`."""
    golden = np.load(GOLDEN / f"{arch}.npz")
    fake = types.ModuleType("ultralytics.nn")

    def build(node):
        if hasattr(nn, node["kind"]):
            made = getattr(nn, node["kind"])(**node["arguments"])
        else:
            if not hasattr(fake, node["kind"]):
                setattr(fake, node["kind"], type(node["kind"], (nn.Module,), {"__module__": fake.__name__}))
            made = getattr(fake, node["kind"])()
        vars(made).update(node["attributes"])
        for name, child in node["children"].items():
            made.add_module(name, build(child))
        return made

    model = build(json.loads(golden["tree"].item()))
    model.names = dict(enumerate(CLASSES))
    seed_weights(model)
    change(model)
    with mock.patch.dict(sys.modules, {"ultralytics": fake, "ultralytics.nn": fake}):
        torch.save({"model": None, "ema": model, "train_args": {"imgsz": 100}}, path)
    return torch.from_numpy(golden["decoded"])
