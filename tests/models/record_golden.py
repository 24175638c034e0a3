"""Records `golden/` by running Ultralytics as a black box: `YOLO_OFFLINE=1 python -m tests.models.record_golden`."""

import json

import numpy as np
import torch

from tests.models.peer_like import CLASSES, GOLDEN, create_seeded_images, seed_weights

ARCHITECTURES = ("yolo11n", "yolo11m", "yolov8n")
# The constructor arguments of each torch layer.
ARGUMENTS = {
    "Conv2d": ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    "BatchNorm2d": ("num_features", "eps"),
    "MaxPool2d": ("kernel_size", "stride", "padding"),
}


def serialize_module_tree(module):
    kind = type(module).__name__
    arguments = {name: getattr(module, name) for name in ARGUMENTS.get(kind, ())}
    if kind == "Conv2d":
        arguments["bias"] = module.bias is not None
    return {
        "kind": kind,
        "arguments": arguments,
        "attributes": {name: getattr(module, name) for name in ("f", "add") if hasattr(module, name)},
        "children": {name: serialize_module_tree(child) for name, child in module._modules.items()},
    }


if __name__ == "__main__":
    from ultralytics import __version__
    from ultralytics.nn.tasks import DetectionModel

    for arch in ARCHITECTURES:
        model = DetectionModel(f"{arch}.yaml", nc=len(CLASSES), verbose=False)
        seed_weights(model)
        with torch.no_grad():
            decoded = model.double().eval()(create_seeded_images())[0].transpose(1, 2)
        tree = json.dumps(serialize_module_tree(model)).encode()
        np.savez_compressed(GOLDEN / f"{arch}.npz", tree=tree, decoded=decoded.numpy(), version=__version__)
