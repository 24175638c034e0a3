"""Decides whether inference uses the device engine."""

import logging
from typing import Literal

import torch

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.system import self_test

GRAPH_PATH = "CUDA graph path for inference"
VALIDATION_PATH = "CUDA graph for validation"
_SUITE_MODULE = "sa_yolo.torch_inference.self_test_suite"
_REMEDY = "Omit --cuda-graphs or --model.cuda_graphs."

_logger = logging.getLogger(__name__)


def should_use_cuda_graphs(
    cuda_graphs: bool | Literal["auto"], spec: ModelSpec, device: torch.device, includes_loss: bool = False
) -> bool:
    """Resolve `cuda_graphs`. "auto" asks the cached self-test, and True raises a UserError if it cannot be met.

    `includes_loss` is for validation, whose graph also holds the loss. It requires `spec.has_fixed_shapes`.
    """
    if cuda_graphs == "auto":
        if device.type != "cuda" or not spec.is_yolo:
            return False
        if obstacle := spec.find_subprocess_obstacle():
            if not includes_loss:  # training logs its own warning
                _logger.warning("The %s is off: %s.", GRAPH_PATH, obstacle)
            return False
        paths = (GRAPH_PATH, VALIDATION_PATH) if spec.has_fixed_shapes else (GRAPH_PATH,)
        suite = self_test.SelfTestSuite(_SUITE_MODULE, paths)
        enabled = self_test.get_enabled_paths(suite, device, spec.name, {"spec": spec.as_dict()})
        return GRAPH_PATH in enabled and (VALIDATION_PATH in enabled or not includes_loss)
    if cuda_graphs and not spec.is_yolo:
        raise UserError(f"cuda_graphs=True requires a YOLO architecture, got {spec.name}. {_REMEDY}")
    if cuda_graphs and device.type != "cuda":
        raise UserError(f"cuda_graphs=True requires a CUDA device, got {device}. {_REMEDY}")
    return cuda_graphs
