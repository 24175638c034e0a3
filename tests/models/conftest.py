from pathlib import Path

import pytest

from sa_yolo.config.registry import REGISTRIES


def reset_registries():
    for registry in REGISTRIES.values():
        registry.registered.clear()
        vars(registry).pop("_entry_points", None)


@pytest.fixture
def clear_registries():
    """Isolate a test's registrations. The value is a function that clears them, as in a new process."""
    reset_registries()
    yield reset_registries
    reset_registries()


@pytest.fixture
def install_entry_points(clear_registries, tmp_path, monkeypatch):
    """A function that puts the metadata of a distribution, with the provided entry_points.txt, on `sys.path`."""

    def install_distribution(entry_points_text, name="plugin"):
        directory = Path(tmp_path, f"site-{name}", f"{name}-1.0.dist-info")
        directory.mkdir(parents=True)
        (directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (directory / "entry_points.txt").write_text(entry_points_text)
        monkeypatch.syspath_prepend(directory.parent)

    return install_distribution
