import os

# No test may download weights, or use previously downloaded ones.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = os.path.join(os.path.dirname(__file__), "no-such-cache")
if "PYTEST_XDIST_WORKER" in os.environ:  # before torch: threads that share a core contend with each other
    os.environ["OMP_NUM_THREADS"] = "1"
# A fixed count, or training would follow the machine's load, and a seeded run would not be bitwise reproducible.
os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests.browsers import add_browser_option, browser, chromium_only  # noqa: F401

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the real kernels then run on the CPU

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    add_browser_option(parser)


def pytest_collection_modifyitems(items):
    # One xdist worker then trains the model, while the other runs tests that do not wait for it.
    items.sort(key=lambda item: "trained" not in item.fixturenames)
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SA_YOLO_CACHE", str(shared_directory / "cache"))
        yield


def create_once(directory, *commands):
    """Run `commands` under a file lock, unless `directory` exists."""
    from tests.support import run_cli

    with FileLock(f"{directory}.lock"):
        for command in () if directory.exists() else commands:
            run_cli(*command)
    return directory


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A YOLO dataset of 40 synthetic scenes: 32 train, 4 val, 4 test."""
    from sa_yolo.data.synthetic import write_scenes

    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, 40)
    return directory


@pytest.fixture(scope="session")
def trained(shared_directory, private_cache):
    """The run directory of a model that is trained on synthetic stains."""
    directory = shared_directory / "trained"
    settings = ["--data.synthetic_scenes=210", "--data.image_size=128", "--trainer.max_epochs=14"]
    return create_once(directory, ["fit", "--config=demo", *settings, "--out", directory])


@pytest.fixture(scope="session")
def demo_scenes(trained):
    """The dataset that `trained` was trained on."""
    from sa_yolo.data.synthetic import get_cached_scenes

    return get_cached_scenes(210)


@pytest.fixture(scope="session")
def exports(trained, demo_scenes, shared_directory):
    """`trained` as an ONNX file with a fixed batch of 2, and as an OpenVINO directory with a dynamic one."""
    directory, export = shared_directory / "exports", ["export", trained / "best.ckpt"]
    create_once(
        directory,
        [*export, "--format=onnx", "--batch=2", "--data", demo_scenes, "--out", directory / "m.onnx"],
        [*export, "--format=openvino", "--batch=dynamic", "--out", directory / "openvino"],
    )
    return {"onnx": directory / "m.onnx", "openvino": directory / "openvino"}
