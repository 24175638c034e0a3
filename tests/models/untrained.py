from pathlib import Path

import numpy as np
import torch

import sa_yolo
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.models.layers.deformable import DeformableAttention
from sa_yolo.models.layers.sampling import TAP_COUNT
from tests.support import draw_stain_scene


def create_small_scenes(count):
    """Return uint8 images of 64 px."""
    return np.stack([draw_stain_scene(number)[0][::4, ::4] for number in range(count)])


def save_untrained_model(arch, **changes):
    """Save a random model whose outputs depend on the image and on every layer. Return the path."""
    model = sa_yolo.build_model(arch, 2, **changes)
    for name, module in model.named_modules():  # these two are initialized to have no effect
        if isinstance(module, DeformableAttention):
            # The offsets are the same everywhere, so that none lies where rounding could go either way.
            torch.nn.init.uniform_(module.control.bias[: 2 * TAP_COUNT], -2, 2)
            torch.nn.init.normal_(module.control.weight[2 * TAP_COUNT :], std=0.05)
        elif name.startswith("neck.attention") and name.endswith(".norm"):
            torch.nn.init.ones_(module.weight)
    calibrate_batch_norm(model, torch.from_numpy(create_small_scenes(8)).permute(0, 3, 1, 2) / 255)
    metadata = ModelMetadata(model.spec.as_dict(), ["a", "b"], 64, padding=model.padding)
    Checkpoint(Path("m.ckpt"), metadata, model.state_dict()).save_weights(Path("m.ckpt"))
    return "m.ckpt"
