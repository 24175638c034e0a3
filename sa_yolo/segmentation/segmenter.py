"""The interface of a promptable segmenter, and the loading of SAM 2.1 behind it. It needs no torch."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.system.hub import CONFIG_FILE, WEIGHTS_FILE, download_weights, find_cached_directory
from sa_yolo.system.offline import import_offline

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
PUBLISHED_MODELS = tuple(f"facebook/sam2.1-hiera-{size}" for size in ("tiny", "small", "base-plus", "large"))
MISSING_EXTRA_MESSAGE = (
    'SAM 2.1 needs the `segment` extra. Run `pip install -e ".[segment]"` in the directory of sa-yolo.'
)
_LICENCE = "Apache-2.0"


class Prompt(NamedTuple):
    """Identifies one object by its xyxy box, by (x, y, is_positive) points, or by both."""

    box: tuple[float, ...] | None
    points: tuple[tuple[float, float, bool], ...] = ()


class Segmenter(Protocol):
    """A model that encodes an image once, and then answers prompts. Both methods may run concurrently."""

    def encode_image(self, pixels: np.ndarray) -> Any:
        """Return the embedding of uint8 RGB (H, W, 3)."""

    def predict_logits(self, embedding: Any, prompt: Prompt) -> np.ndarray:
        """Return (h, w) mask logits that cover the encoded image. `prompt` is normalized to [0, 1]."""


class SamLoader:
    """Loads SAM 2.1. The constructor only validates `model`, and neither imports torch nor downloads.

    Args:
        model: One of `PUBLISHED_MODELS`, or a directory with config.json and model.safetensors.
        device: auto, cpu, or a GPU such as cuda:0.
    """

    def __init__(self, model: str = DEFAULT_MODEL, device: str = "auto") -> None:
        self._device = device
        self._directory = None if model in PUBLISHED_MODELS else Path(model).expanduser().resolve()
        self.name = self._directory.name if self._directory else model
        if self._directory and not all((self._directory / name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE)):
            raise UserError(
                f"--sam {model} is not a directory with {CONFIG_FILE} and {WEIGHTS_FILE}. Give such a directory, or "
                f"one of {', '.join(PUBLISHED_MODELS)}."
            )

    def require_extra(self) -> None:
        if find_spec("transformers") is None:
            raise UserError(MISSING_EXTRA_MESSAGE)

    def find_directory(self) -> Path | None:
        """Return the directory of the weights, or None if `load_segmenter` would download them."""
        return self._directory or find_cached_directory(self.name)

    def load_segmenter(self) -> Segmenter:
        self.require_extra()
        directory = self.find_directory() or download_weights(
            self.name, _LICENCE, "--sam", "draw polygons by hand in `sa-yolo review`"
        )
        return import_offline("sa_yolo.segmentation.sam").SamSegmenter(directory, self._device)
