"""Suppress the diagnostics of the ONNX exporter and the quantizers. Verification decides whether they succeeded."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sa_yolo.core.progress import Progress


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Suppress Python warnings and every logger's records up to WARNING, including those of this package."""
    with _disable_logging(logging.WARNING), warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def report_only_progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Apply `suppress_library_logs`, and yield a function that reports one of `total` steps despite it."""
    outer_level = logging.root.manager.disable
    with Progress(description, total) as progress, suppress_library_logs():

        def advance_progress() -> None:
            with _disable_logging(outer_level):
                progress.advance()

        yield advance_progress


@contextmanager
def _disable_logging(level: int) -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(previous_level)
