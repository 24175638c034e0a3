"""Route the library's log records to the console. Library code logs, and never prints."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_PACKAGE_LOGGER = logging.getLogger("sa_yolo")
# Pass this as `extra` for a record that belongs on standard output, such as an epoch's summary.
TO_STDOUT = {"to_stdout": True}


class _ConsoleHandler(logging.Handler):
    """Resolves its stream for each record, so that it follows a redirection of `sys.stdout` or `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if getattr(record, "to_stdout", False) else sys.stderr
        tqdm_module = sys.modules.get("tqdm")  # without it there is no progress bar to clear and redraw
        with tqdm_module.tqdm.external_write_mode(stream) if tqdm_module and stream.isatty() else nullcontext():
            stream.write(f"{self.format(record)}\n")
            stream.flush()


@contextmanager
def log_to_console(is_verbose: bool = True) -> Iterator[None]:
    """Write the package's records to the console within the block, and restore the logger afterwards.

    Args:
        is_verbose: Whether INFO records are written. Warnings always are. If False, the host program's own handlers
            still receive the records that its logging configuration enables.
    """
    level, propagates, handlers = _PACKAGE_LOGGER.level, _PACKAGE_LOGGER.propagate, _PACKAGE_LOGGER.handlers
    _PACKAGE_LOGGER.handlers = [handler for handler in handlers if not isinstance(handler, _ConsoleHandler)]
    is_nested = len(_PACKAGE_LOGGER.handlers) < len(handlers)
    if is_verbose or is_nested:
        console_level = logging.INFO if is_verbose else logging.WARNING
        _PACKAGE_LOGGER.addHandler(_ConsoleHandler(console_level))
        _PACKAGE_LOGGER.setLevel(console_level)  # progress bars follow the logger's level
        _PACKAGE_LOGGER.propagate = False  # or a root handler would write each record again
    try:
        yield
    finally:
        _PACKAGE_LOGGER.handlers, _PACKAGE_LOGGER.propagate = handlers, propagates
        _PACKAGE_LOGGER.setLevel(level)
