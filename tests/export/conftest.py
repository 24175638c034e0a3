import copy
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
import torch

import sa_yolo
from sa_yolo.core.metadata import ClassThreshold
from sa_yolo.export import exporter
from sa_yolo.export.library_logs import suppress_library_logs
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.inference_wrapper import InferenceWrapper
from tests.models.untrained import create_small_scenes, save_untrained_model


class MaskModel:
    """An untrained two-class model with masks, whose exports share one slow conversion to ONNX."""

    def __init__(self, directory):
        self.directory = directory
        torch.manual_seed(0)
        with chdir(directory):
            checkpoint = read_checkpoint(directory / save_untrained_model("sa-yolo11n", masks=True))
        checkpoint.weights["head.bins"] *= 0.3  # or every box would cover the whole image
        checkpoint.save_weights(checkpoint.path)
        scores = InferenceWrapper(checkpoint.load_model())(torch.from_numpy(create_small_scenes(4)))[1].numpy()
        first, second = (
            tuple(ClassThreshold(float(np.quantile(scores[..., label], level))) for label, level in enumerate(levels))
            for levels in ((0.3, 0.5), (0.6, 0.8))
        )
        metadata = replace(checkpoint.metadata, fitted_thresholds=first, single_pass_thresholds=second)
        self.checkpoint = replace(checkpoint, metadata=metadata)
        with suppress_library_logs():
            self.network = exporter.convert_to_onnx(checkpoint, 1)
        self._exports = {}

    def save_checkpoint(self, name, **changes):
        path = self.directory / f"{name}.ckpt"
        replace(self.checkpoint, metadata=replace(self.checkpoint.metadata, **changes)).save_weights(path)
        return path

    def reuse_conversion(self, patch):
        patch.setattr(exporter, "convert_to_onnx", lambda *_: copy.deepcopy(self.network))

    def export(self, uses_tta, end_to_end=False, format="onnx"):
        """Return the paths of a checkpoint and its export. With TTA, the second class has only boxes."""
        name = f"{format}-{uses_tta}-{end_to_end}"
        if name in self._exports:
            return self._exports[name]
        checkpoint = self.save_checkpoint(name, second_look=uses_tta, box_only_classes=["b"] * uses_tta)
        with pytest.MonkeyPatch.context() as patch:
            self.reuse_conversion(patch)
            exported = sa_yolo.export_model(checkpoint, format, end_to_end=end_to_end, out=self.directory / name)
        return self._exports.setdefault(name, (checkpoint, exported.path))


@pytest.fixture(scope="session")
def mask_model(tmp_path_factory, private_cache):
    return MaskModel(tmp_path_factory.mktemp("mask-model"))
