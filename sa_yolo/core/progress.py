"""Progress with the time remaining: a bar on a terminal, and periodic log records elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self

_BAR_DELAY_SECONDS = 1.0
_FIRST_RECORD_SECONDS = 2.0
_RECORD_INTERVAL_SECONDS = 10.0

_logger = logging.getLogger(__name__)


class Progress:
    """A context manager that reports progress, if INFO records are enabled. Short work reports nothing.

    Args:
        description: What is being done, such as "Comparing images".
        total: The number of steps, or None if it is unknown.
    """

    def __init__(self, description: str, total: int | None = None) -> None:
        self.description = description
        self.total = total
        self.count = 0
        self._start_time = time.monotonic()
        self._next_record_time = self._start_time + _FIRST_RECORD_SECONDS
        self._bar = None
        if _logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            from tqdm import tqdm  # lazy, so that importing this module does not delay a command's start

            self._bar = tqdm(desc=description, total=total, leave=False, delay=_BAR_DELAY_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, step_count: int = 1) -> None:
        """Record that `step_count` more steps are complete."""
        self.count += step_count
        if self._bar is not None:
            self._bar.update(step_count)
        elif (now := time.monotonic()) >= self._next_record_time and self.count != self.total:
            self._next_record_time = now + _RECORD_INTERVAL_SECONDS
            _logger.info("%s: %s", self.description, self._format_status(now - self._start_time))

    def _format_status(self, elapsed_seconds: float) -> str:
        if not (self.total and 0 < self.count < self.total):
            return f"{self.count} done in {format_duration(elapsed_seconds)}"
        remaining_seconds = elapsed_seconds * (self.total - self.count) / self.count
        return f"{self.count} of {self.total}, {format_duration(remaining_seconds)} remaining"


def format_duration(seconds: float) -> str:
    """Return `[H:]MM:SS`, as the progress bar shows it."""
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes:02}:{seconds:02}"


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, and count each as one step of a `Progress`. `total` defaults to their length, if they have one."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with Progress(description, total) as progress:
        for item in items:
            yield item
            progress.advance()
