"""The thread count of a benchmark case."""

import os
import sys

from sa_yolo.system.process import count_usable_cores, keep_freed_memory


def get_target_count() -> int:
    """Return the number of usable cores, or OMP_NUM_THREADS if that is lower."""
    return min(count_usable_cores(), int(os.environ.get("OMP_NUM_THREADS", count_usable_cores())))


def apply_target_count() -> None:
    """Set torch's thread count. Ultralytics lowers it whenever it selects a device, so it is set repeatedly."""
    import torch

    torch.set_num_threads(get_target_count())


def apply_cli_process_settings() -> None:
    """Apply the process-wide settings of the `sa-yolo` command, which the Python API leaves unchanged."""
    keep_freed_memory()
    apply_target_count()


def get_current_count() -> int:
    """Return torch's current thread count.

    A process without torch runs an export, and ONNX Runtime and OpenVINO size their pools by the usable cores.
    """
    torch = sys.modules.get("torch")
    return count_usable_cores() if torch is None else torch.get_num_threads()
