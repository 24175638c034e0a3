"""The environment of the processes that the benchmarks start."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def build_child_environment() -> dict[str, str]:
    """Return environment variables that put this checkout on the import path and disable libraries' network access."""
    paths = [str(ROOT), str(ROOT / "kernels")]
    if os.environ.get("PYTHONPATH"):
        paths += [os.path.abspath(path) for path in os.environ["PYTHONPATH"].split(os.pathsep)]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",  # a process that is killed keeps its log
        "PYTHONUTF8": "1",  # Windows would write logs in a code page that lacks most letters
        "HF_HUB_OFFLINE": "1",
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
    }
