import logging

import pytest

from sa_yolo.core.logs import TO_STDOUT, log_to_console

PACKAGE_LOGGER = logging.getLogger("sa_yolo")
LOGGER = logging.getLogger("sa_yolo.example")


def get_logger_state():
    return PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate, list(PACKAGE_LOGGER.handlers)


def test_log_to_console_routes_records_by_stream(capsys):
    with log_to_console():
        LOGGER.debug("debug")
        LOGGER.info("info %d", 1)
        LOGGER.info("summary", extra=TO_STDOUT)
        LOGGER.warning("warning")
    assert capsys.readouterr() == ("summary\n", "info 1\nwarning\n")


def test_log_to_console_restores_logger_after_error():
    expected = get_logger_state()
    with pytest.raises(KeyError), log_to_console():
        raise KeyError
    assert get_logger_state() == expected


def test_log_to_console_bypasses_root_handlers(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    with log_to_console():
        LOGGER.warning("once")
    assert capsys.readouterr().err == "once\n"


@pytest.mark.parametrize(
    ("is_verbose", "expected"),
    [(True, "info\nwarning\nouter\n"), (False, "warning\nouter\n")],
    ids=["verbose", "quiet"],
)
def test_nested_block_overrides_verbosity(capsys, is_verbose, expected):
    with log_to_console():
        with log_to_console(is_verbose):
            LOGGER.info("info")
            LOGGER.warning("warning")
        LOGGER.info("outer")
    assert capsys.readouterr().err == expected


def test_quiet_block_preserves_host_configuration(caplog, capsys):
    with caplog.at_level(logging.INFO), log_to_console(is_verbose=False):
        LOGGER.info("info")
    assert caplog.messages == ["info"]
    assert capsys.readouterr() == ("", "")
