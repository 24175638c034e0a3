from pathlib import Path

import pytest

from sa_yolo.data.formats import headers
from tests.support import TINY, run_cli, run_failing_cli


@pytest.fixture(autouse=True)
def unwritable_home(tmp_path, monkeypatch):
    """A regular file as the home directory, because permission bits do not restrict root."""
    home = tmp_path / "home"
    home.touch()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    for name in ("SA_YOLO_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


def test_fit_names_cache_variables_for_unwritable_home(scenes, capsys, monkeypatch, tmp_path):
    command = ["fit", scenes, *TINY, "--trainer.max_epochs=1", "--trainer.limit_train_batches=1", "--out=run"]
    message = run_failing_cli(capsys, *command)
    for expected in (str(tmp_path / "home"), "SA_YOLO_CACHE", "HF_HOME", "TRITON_CACHE_DIR"):
        assert expected in message

    monkeypatch.setenv("SA_YOLO_CACHE", str(tmp_path / "cache"))
    run_cli(*command)
    assert Path("run/best.ckpt").exists()


def test_check_skips_header_cache_for_unwritable_home(scenes, capsys, monkeypatch):
    monkeypatch.setattr(headers, "MIN_IMAGES_TO_CACHE", 1)
    run_cli("check", scenes)
    assert "No problems" in capsys.readouterr().out
