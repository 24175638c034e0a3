"""Support Lightning's stock callbacks in a run, and turn their configuration errors into user errors."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from sa_yolo.core.errors import UserError

LOG_DIRECTORY_NAME = "logs"
_CALLBACKS_REQUIRING_LOGGER = (LearningRateMonitor, DeviceStatsMonitor, ThroughputMonitor)
_CALLBACKS_PACKAGE = "lightning.pytorch.callbacks."


def add_required_logger(trainer: Trainer, run_directory: Path) -> None:
    """Give `trainer` a CSV logger in `run_directory` if a callback requires a logger and there is none."""
    callbacks: Sequence[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    if not trainer.loggers and any(isinstance(callback, _CALLBACKS_REQUIRING_LOGGER) for callback in callbacks):
        trainer.loggers = [CSVLogger(run_directory, LOG_DIRECTORY_NAME) if trainer.is_global_zero else DummyLogger()]


def configure_learning_rate_monitors(trainer: Trainer) -> None:
    """Make each `LearningRateMonitor` distinguish parameter groups by `pretrained` as well as by `name`.

    It rejects duplicate names, and the names cannot change because stored optimizer states contain them.
    """
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, LearningRateMonitor):
            vars(callback).update(_add_suffix=_format_group_name, _duplicate_param_group_names=_find_duplicate_names)


@contextmanager
def translate_configuration_errors() -> Iterator[None]:
    """Raise a one-line UserError for a MisconfigurationException, and for an error that a stock callback raises."""
    try:
        yield
    except (MisconfigurationException, RuntimeError, ValueError, TypeError, AttributeError, ImportError) as error:
        callback = _find_failed_callback(error)
        message = " ".join(str(error).split()).rstrip(".")
        if callback is not None:
            raise UserError(
                f"The callback {type(callback).__name__} cannot be used: {message}. "
                "Change its arguments, or remove it from trainer.callbacks."
            ) from None
        if isinstance(error, MisconfigurationException):
            raise UserError(f"The trainer's settings cannot be used: {message}.") from None
        raise


def _find_failed_callback(error: Exception) -> Callback | None:
    """Return the stock callback that raised `error`, unless it came from our code or the user's that this called."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module_name = frame.f_globals.get("__name__", "")
        if not module_name.startswith(("lightning.", "torch.")):
            break
        if module_name.startswith(_CALLBACKS_PACKAGE) and isinstance(frame.f_locals.get("self"), Callback):
            return frame.f_locals["self"]
    return None


def _format_group_name(prefix: str, groups: list[dict[str, Any]], index: int, use_names: bool = True) -> str:
    group = groups[index]
    return f"{prefix}/{'pretrained_' if group.get('pretrained') else ''}{group.get('name', f'pg{index + 1}')}"


def _find_duplicate_names(groups: list[dict[str, Any]]) -> set[str]:
    names = [_format_group_name("", groups, index) for index in range(len(groups))]
    return {name for name in names if names.count(name) > 1}
