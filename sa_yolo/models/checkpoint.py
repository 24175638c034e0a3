"""Read checkpoints. They hold only tensors and plain values, so loading one runs no code."""

import os
import pickle
import re
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.registry import ATTENTION_REGISTRY, REGISTRIES
from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import METADATA_KEY, ModelMetadata, create_invalid_model_error
from sa_yolo.io.files import open_atomic
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.factory import build_from_spec
from sa_yolo_kernels import Backend

_WEIGHT_PREFIX = "network."


@dataclass(frozen=True)
class Checkpoint:
    """A stored model: its metadata, its weights, and the record of the run that produced it."""

    path: Path
    metadata: ModelMetadata
    weights: dict[str, Tensor]  # the EMA
    completed_epochs: int = 0  # 0 for imported weights, which cannot be resumed
    settings: dict[str, Any] = field(default_factory=dict)  # the run's config
    split: dict[str, dict[str, int]] = field(default_factory=dict)  # each split's image names and byte sizes
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # those that a `DetectionModule` subclass saved
    extra_weights: dict[str, Tensor] = field(default_factory=dict)  # a subclass's, outside the network

    @property
    def spec(self) -> ModelSpec:
        try:
            return ModelSpec(**self.metadata.spec)
        except TypeError:
            raise create_invalid_model_error(self.path) from None

    def require_registrations(self) -> None:
        """Raise a UserError if the spec names a custom attention module or box loss that is unavailable."""
        for setting, registry in REGISTRIES.items():
            if setting in self.metadata.spec and not registry.is_available(name := self.metadata.spec[setting]):
                raise UserError(
                    f"{self.path} uses the custom model.{setting} {name!r}, which is not registered in this process. "
                    f"To load it, {registry.describe_remedy(name)}."
                )

    def load_into(self, model: DetectionModel) -> DetectionModel:
        """Load the weights into a model that has the same spec, and return that model."""
        requested = model.spec.as_dict()
        stored = self.spec.as_dict()
        differences = [
            f"{key} {stored[key]}, not {requested[key]}" for key in requested if requested[key] != stored[key]
        ]
        if differences:
            raise UserError(
                f"{self.path} does not match the model asked for: it has {'; '.join(differences)}. "
                "Leave out the --model flags or, to start another model from it, use `fit --model.init`."
            )
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            attention = model.spec.attention
            if attention not in ATTENTION_REGISTRY.builtin_names and re.search(r"\.attention\.p\d", str(error)):
                raise UserError(
                    f"The attention weights in {self.path} do not fit the module that is registered as {attention!r}. "
                    "Register the same factory as when it was trained."
                ) from error
            raise UserError(f"{self.path} is damaged: its weights do not fit its own architecture.") from None
        return model

    def load_model(self, backend: Backend = "auto") -> DetectionModel:
        """Build the trained model, in evaluation mode."""
        with torch.random.fork_rng([]):  # the discarded initialization must not advance the caller's RNG
            return self.load_into(build_from_spec(self.spec, len(self.metadata.class_names), backend)).eval()

    def save_weights(self, path: Path) -> None:
        """Write the model without optimizer state, so training cannot resume from the file."""
        weights = {_WEIGHT_PREFIX + name: value for name, value in self.weights.items()}
        with open_atomic(path) as file:
            stored = self.metadata.as_dict() | {"settings": self.settings, "split": self.split}
            torch.save({METADATA_KEY: stored, "state_dict": weights}, file)


def require_torch_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no model file at {path}. Give a run's best.ckpt or last.ckpt.")
    if not zipfile.is_zipfile(path):
        raise create_invalid_model_error(path)


def _find_logged_map50(content: dict[str, Any]) -> float | None:
    """Return the val mAP50 of an older checkpoint's epoch, which only its training history stores."""
    history = content.get("callbacks", {}).get("RunRecorder", {}).get("history", [])
    return history[-1].get("val/map50") if history else None


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Read a run's best.ckpt or last.ckpt, or imported weights. This makes no network request."""
    path = Path(path)
    require_torch_file(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        stored = content[METADATA_KEY] if isinstance(content, dict) else {}
        metadata = ModelMetadata.from_dict(stored, path)
        if "val_map50" not in stored:
            metadata = replace(metadata, val_map50=_find_logged_map50(content))
        # torch.compile adds this component for each module that it wraps.
        state = {name.replace("_orig_mod.", ""): value for name, value in content["state_dict"].items()}
        network_names = [name for name in state if name.startswith(_WEIGHT_PREFIX)]
        checkpoint = Checkpoint(
            path,
            metadata,
            {name.removeprefix(_WEIGHT_PREFIX): state.pop(name) for name in network_names},
            content.get("epoch", -1) + 1,
            stored.get("settings", {}),
            stored.get("split", {}),
            content.get("hyper_parameters", {}),
            state,
        )
        checkpoint.require_registrations()  # here, so that the error names the file before its settings are parsed
        return checkpoint
    except (pickle.UnpicklingError, RuntimeError, LookupError, TypeError, EOFError):
        raise create_invalid_model_error(path) from None
