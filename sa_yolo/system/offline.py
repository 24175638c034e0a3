"""Import optional libraries with their telemetry disabled."""

import importlib
import os
import sys
from types import ModuleType

from sa_yolo.core.errors import UserError


def import_offline(name: str) -> ModuleType:
    """Import the module `name` without telemetry. Raise a UserError if it is not installed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if name in ("openvino", "nncf"):
        # Both fall back to a stub when this import fails. Its opt-out variable is too recent to rely on.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}, which is not installed. Run `pip install {error.name}`.") from None
