import sys
from types import SimpleNamespace

import pytest

from sa_yolo.core import progress
from sa_yolo.core.logs import log_to_console
from sa_yolo.core.progress import Progress, track_progress
from tests.support import run_python


@pytest.fixture
def clock(monkeypatch):
    """A manual clock. Tests set `clock.seconds`."""
    state = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: state.seconds))
    return state


@pytest.mark.parametrize(
    ("total", "step_seconds", "expected"),
    [
        (4, [1, 2, 11, 12], ["2 of 4, 00:02 remaining"]),
        (4, [3, 12, 15], ["1 of 4, 00:09 remaining", "3 of 4, 00:05 remaining"]),
        (101, [40], ["1 of 101, 1:06:40 remaining"]),
        (None, [1, 65], ["2 done in 01:05"]),
        (1, [1, 3], ["2 done in 00:03"]),
        (3, [0.1, 0.2, 0.3], []),
    ],
    ids=["last step", "interval", "hours", "unknown total", "exceeded total", "short task"],
)
def test_progress_logs_periodically_without_terminal(clock, capsys, total, step_seconds, expected):
    with log_to_console(), Progress("Reading", total) as reporter:
        for seconds in step_seconds:
            clock.seconds = seconds
            reporter.advance()
    assert capsys.readouterr().err.splitlines() == [f"Reading: {status}" for status in expected]


def test_progress_draws_bar_on_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    with log_to_console(), Progress("Reading", 4) as reporter:
        reporter.advance()
    output = capsys.readouterr().err
    assert "Reading" in output
    assert "0/4" in output
    assert "\n" not in output


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_silent_without_info_logging(clock, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    with log_to_console(), log_to_console(is_verbose=False), Progress("Reading", 4) as reporter:
        clock.seconds = 60
        reporter.advance()
    assert capsys.readouterr() == ("", "")


def test_track_progress_infers_total(clock, capsys):
    items = []
    with log_to_console():
        for item in track_progress("abc", "Reading"):
            clock.seconds += 3
            items.append(item)
    assert items == ["a", "b", "c"]
    assert capsys.readouterr().err == "Reading: 1 of 3, 00:06 remaining\n"


def test_progress_imports_tqdm_lazily():
    assert run_python("-c", "import sys, sa_yolo.core.progress; print('tqdm' in sys.modules)").strip() == "False"
