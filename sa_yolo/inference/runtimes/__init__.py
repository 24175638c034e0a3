"""The runtime interface, and the table of export formats. Only the checkpoint runtime imports torch."""

import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.inference.engine import Candidates, Engine
from sa_yolo.inference.runtimes.exported import OnnxRuntime, OpenVinoRuntime
from sa_yolo.system.process import raise_mmap_threshold

CudaGraphs = bool | Literal["auto"]


class Runtime(Protocol):
    """Runs a model's network on one backend."""

    metadata: ModelMetadata
    description: str  # the library, precision and device
    overlaps_batches: bool  # whether it benefits from a second batch in flight on another thread

    @property
    def device_line(self) -> str:
        """The description as a console message, with a remedy if an NVIDIA GPU is unused."""

    @property
    def batch_size(self) -> int:
        """The preferred batch size."""

    @property
    def engine(self) -> Engine[Any]:
        """The engine for a `Predictor`."""

    def __call__(self, inputs: np.ndarray) -> Candidates:
        """Map uint8 RGB (batch, height, width, 3) to boxes and scores, and with masks coefficients and prototypes."""


class ExportFormat(NamedTuple):
    name: str
    suffix: str
    weights_suffix: str | None  # of a separate weights file
    runtime: Callable[[Path], Runtime]

    @property
    def default_name(self) -> str:
        """The file name to use when the user provides only a directory."""
        return f"model{self.suffix}"

    def list_files(self, path: Path) -> list[Path]:
        return [path, path.with_suffix(self.weights_suffix)] if self.weights_suffix else [path]


EXPORT_FORMATS = {
    "onnx": ExportFormat("onnx", ".onnx", None, OnnxRuntime),
    "openvino": ExportFormat("openvino", ".xml", ".bin", OpenVinoRuntime),
}


def get_export_format(path: Path) -> ExportFormat | None:
    """Return the export format for the suffix of `path`, or None for a checkpoint."""
    return next((format for format in EXPORT_FORMATS.values() if format.suffix == path.suffix.lower()), None)


def resolve_model_file(path: Path) -> Path:
    """Return the export inside a directory that `sa-yolo export` wrote, or else `path` itself."""
    candidates = [path / format.default_name for format in reversed(EXPORT_FORMATS.values())]
    return next((file for file in candidates if file.is_file()), path)


def is_export(path: Path) -> bool:
    return get_export_format(resolve_model_file(path)) is not None


def compute_model_hash(path: Path) -> str:
    """Return the SHA-256 of the model file. For OpenVINO, it covers the .xml followed by the .bin."""
    path = resolve_model_file(path)
    format = get_export_format(path)
    digest = hashlib.sha256()
    for part in format.list_files(path) if format else [path]:
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def open_runtime(path: Path, device: str = "auto", cuda_graphs: CudaGraphs = False) -> Runtime:
    """Load a checkpoint or an export. `device` and `cuda_graphs` are as for `sa_yolo.load`."""
    if cuda_graphs not in (True, False, "auto"):
        raise UserError(f"cuda_graphs must be True, False or 'auto', got {cuda_graphs!r}.")
    raise_mmap_threshold()
    path = resolve_model_file(path)
    format = get_export_format(path)
    if format is None:
        try:
            torch_runtime = importlib.import_module("sa_yolo.torch_inference.runtime")  # optional: it needs torch
        except ModuleNotFoundError as error:
            raise UserError(f"{path} is not an export, and a checkpoint needs {error.name}. Export it first.") from None
        return torch_runtime.load_torch_runtime(path, device, cuda_graphs)
    if cuda_graphs is True or device not in ("auto", "cpu"):
        requested = "a GPU, which cuda_graphs=True requires" if cuda_graphs is True else device
        raise UserError(f"Exports run on the CPU, not on {requested}. Use the checkpoint there.")
    if not path.is_file():
        raise UserError(f"There is no model file at {path}.")
    return format.runtime(path)
