import os
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.specifiers import SpecifierSet

from tests.support import ROOT, TINY, run_python

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def test_wheel_trains_outside_checkout(scenes, tmp_path):
    builder = WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    program = """
import sys, sa_yolo_kernels
from sa_yolo.config import shipped
from sa_yolo.cli import main
print(shipped.__file__, sa_yolo_kernels.__file__)
sys.exit(main())
"""
    arguments = ["fit", "--config=paper-a", "--data.path", scenes, *TINY, "--trainer.max_epochs=1"]
    output = run_python("-c", program, *arguments, PYTHONPATH=str(tmp_path / "site"))
    assert output.splitlines()[0].count(str(tmp_path / "site")) == 2
    assert Path("runs/fit-1/best.ckpt").exists()
    assert not Path("site/kernels").exists(), "that name would hide Hugging Face's package"


def test_requires_python_admits_only_pinned_minor_version():
    specifiers = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["requires-python"])
    assert list(specifiers.filter(f"3.{minor}" for minor in range(30))) == [PYTHON_VERSION]


def write_executable(path, exit_status=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\nexit {exit_status}\n")
    Path(path).chmod(0o755)


@pytest.fixture
def list_make_commands(tmp_path):
    """Return a function that lists the commands of a target, with only .venv/bin and bin on PATH."""
    make = shutil.which("make") or pytest.skip("needs make")
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy2(ROOT / name, name)
    Path("bin").mkdir()
    Path("bin/cat").symlink_to(shutil.which("cat"))
    environment = {"PATH": os.pathsep.join([str(tmp_path / ".venv/bin"), str(tmp_path / "bin")])}
    return lambda target: subprocess.check_output([make, "--dry-run", target], env=environment, text=True)


@pytest.mark.parametrize("target", ["demo", "test", "lint", "bench"])
@pytest.mark.parametrize(
    ("uv_path", "exit_status", "expected_uv"),
    [
        pytest.param("bin/uv", 0, "uv", id="installed"),
        pytest.param("elsewhere/uv", 0, ".uv/bin/uv", id="absent"),
        pytest.param("bin/uv", 127, ".uv/bin/uv", id="failing-shim"),
        pytest.param(".venv/bin/uv", 0, ".uv/bin/uv", id="inside-venv"),
    ],
)
def test_make_creates_venv_through_uv(list_make_commands, target, uv_path, exit_status, expected_uv):
    write_executable(uv_path, exit_status)
    commands = list_make_commands(target)
    assert f"{expected_uv} venv --clear --seed --python {PYTHON_VERSION} .venv" in commands.splitlines()
    assert ("pip install uv" in commands) == (expected_uv != "uv")


@pytest.mark.parametrize(("venv_version", "is_stale"), [("3.11", True), (PYTHON_VERSION, False)])
def test_make_replaces_only_stale_venv(list_make_commands, venv_version, is_stale):
    for path in ("bin/uv", f".venv/bin/python{venv_version}", ".venv/installed"):
        write_executable(path)
    commands = list_make_commands("demo")
    assert ("uv venv" in commands) == ("uv pip install" in commands) == is_stale
