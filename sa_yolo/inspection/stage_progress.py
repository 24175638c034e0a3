"""Progress of a report's stages, which is also forwarded to the `progress` argument of `sa_yolo.report`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sa_yolo.core.progress import Progress

ProgressCallback = Callable[[str, int, int], object]  # receives the description, the completed count and the total

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


class StageProgress(Progress):
    """A `Progress` that also calls the callback of the enclosing `forward_progress` block."""

    def advance(self, step_count: int = 1) -> None:
        super().advance(step_count)
        if (callback := _callback.get()) and self.total:
            callback(self.description, self.count, self.total)


@contextmanager
def forward_progress(callback: ProgressCallback | None) -> Iterator[None]:
    """Call `callback` after each step of every `StageProgress` within the block."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)
