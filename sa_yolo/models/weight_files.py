"""Find pretrained weights in a directory or in the Hugging Face cache, or download them."""

import hashlib
import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from sa_yolo.core.errors import UserError
from sa_yolo.models.backbones import timm_models
from sa_yolo.system.hub import CONFIG_FILE, WEIGHTS_FILE, download_weights, find_cached_directory

_FROM_SCRATCH_FLAG = "--model.pretrained none"


@dataclass(frozen=True)
class WeightFile:
    """A timm model's weights on this machine."""

    path: Path
    architecture: str
    source: str  # a repository on the Hugging Face Hub, or a directory's name
    licence: str
    mean: list[float]  # the normalization of its training images
    std: list[float]

    def read_weights(self) -> dict[str, Tensor]:
        return timm_models.read_weights(self.architecture, self.path)

    def create_attribution(self, use: str) -> dict[str, str]:
        """Return an entry of `ModelMetadata.pretrained`. `use` is "backbone" or "teacher"."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"use": use, "source": self.source, "sha256": digest, "licence": self.licence}


def find_weights(name_or_directory: str, flag: str = "--model.pretrained") -> WeightFile:
    """Open a directory of weights, or fetch those of a timm name. Cached weights need no network.

    Args:
        name_or_directory: Such as convnext_atto.d2_in1k, or a directory with config.json and model.safetensors.
        flag: The flag to name in error messages.
    """
    if find_spec("timm") is None:
        raise UserError(f"Pretrained weights need timm. Run `pip install timm`, or give `{_FROM_SCRATCH_FLAG}`.")
    path = Path(name_or_directory).expanduser()
    if path.is_file() and path.name in (CONFIG_FILE, WEIGHTS_FILE):
        path = path.parent
    if path.is_dir():
        return _read_weight_directory(path, source=path.resolve().name)
    if path.exists():
        raise UserError(
            f"{flag} takes a timm name or a directory that holds {CONFIG_FILE} and {WEIGHTS_FILE}, "
            f"and {path} is a file. "
            "To start from a checkpoint, use --model.init."
        )
    name = name_or_directory.removeprefix("timm/")
    if len(Path(name).parts) != 1:
        raise UserError(f"{flag}: there is no directory {path}.")
    repository, licence = timm_models.find_published_weights(name)
    alternative = f"train from scratch with `{_FROM_SCRATCH_FLAG}`"
    directory = find_cached_directory(repository) or download_weights(repository, licence, flag, alternative)
    # timm's table is kept up to date. The config.json of DINOv2 still names its original licence.
    return replace(_read_weight_directory(directory, repository), licence=licence)


def _read_weight_directory(directory: Path, source: str) -> WeightFile:
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (directory / name).is_file():
            raise UserError(
                f"{directory} has no {name}. A directory of pretrained weights holds a timm model's {CONFIG_FILE} and "
                f"{WEIGHTS_FILE}. Other formats can hold code, and are not read."
            )
    try:
        config = json.loads((directory / CONFIG_FILE).read_bytes())
        pretrained_config = config.get("pretrained_cfg", {})
        mean, std = timm_models.get_default_normalization(config["architecture"])
        return WeightFile(
            path=directory / WEIGHTS_FILE,
            architecture=config["architecture"],
            source=source,
            licence=str(pretrained_config.get("license", "unknown")),
            mean=pretrained_config.get("mean", mean),
            std=pretrained_config.get("std", std),
        )
    except (ValueError, LookupError, AttributeError, TypeError):
        raise UserError(
            f"{directory / CONFIG_FILE} names no timm `architecture`. "
            "Copy both files from a model at huggingface.co/timm."
        ) from None
