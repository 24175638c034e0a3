"""Detect oil leaks and insulator defects in inspection images.

Example:
    >>> run = sa_yolo.fit("images/", epochs=50)  # doctest: +SKIP
    >>> sa_yolo.evaluate(run.best).map50  # doctest: +SKIP
    >>> for prediction in sa_yolo.load(run.best).predict("flight/"):  # doctest: +SKIP
    ...     print(prediction.path, prediction.names)
"""

import importlib
from typing import TYPE_CHECKING, Any

from sa_yolo.core.errors import UserError

if TYPE_CHECKING:
    from sa_yolo.api.evaluation import Calibration, calibrate, evaluate
    from sa_yolo.api.export import export_model
    from sa_yolo.api.training import Run, fit
    from sa_yolo.config.model_spec import ModelSpec
    from sa_yolo.config.registry import register_attention, register_box_loss
    from sa_yolo.data.curation.check import CheckResult, check
    from sa_yolo.data.curation.split_command import split
    from sa_yolo.evaluation.scores import Scores
    from sa_yolo.export.exporter import Export
    from sa_yolo.inference.detector import Detector, load
    from sa_yolo.inference.prediction import Prediction
    from sa_yolo.models.factory import build_model
    from sa_yolo.reports.builder import report, update_defects
    from sa_yolo.segmentation.job import segment
    from sa_yolo.training.data_module import DetectionData
    from sa_yolo.training.module import DetectionModule

# Each name is imported on first use, so that `import sa_yolo` does not import torch.
_MODULE_BY_NAME = {
    "fit": "api.training",
    "Run": "api.training",
    "evaluate": "api.evaluation",
    "calibrate": "api.evaluation",
    "Calibration": "api.evaluation",
    "Scores": "evaluation.scores",
    "export_model": "api.export",
    "Export": "export.exporter",
    "check": "data.curation.check",
    "CheckResult": "data.curation.check",
    "split": "data.curation.split_command",
    "segment": "segmentation.job",
    "report": "reports.builder",
    "update_defects": "reports.builder",
    "load": "inference.detector",
    "Detector": "inference.detector",
    "Prediction": "inference.prediction",
    "DetectionModule": "training.module",
    "DetectionData": "training.data_module",
    "ModelSpec": "config.model_spec",
    "build_model": "models.factory",
    "register_attention": "config.registry",
    "register_box_loss": "config.registry",
}
__all__ = [
    "Calibration",
    "CheckResult",
    "DetectionData",
    "DetectionModule",
    "Detector",
    "Export",
    "ModelSpec",
    "Prediction",
    "Run",
    "Scores",
    "UserError",
    "build_model",
    "calibrate",
    "check",
    "evaluate",
    "export_model",
    "fit",
    "load",
    "register_attention",
    "register_box_loss",
    "report",
    "segment",
    "split",
    "update_defects",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'sa_yolo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sa_yolo.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULE_BY_NAME])
