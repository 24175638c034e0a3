"""The real Hub client against a loopback mock of the Hub."""

import hashlib
import logging
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import pytest

from sa_yolo import UserError
from sa_yolo.models.weight_files import find_weights
from tests.loopback import MockHandler, serve_http
from tests.models.weight_folders import write_weight_directory

MODEL_NAME = "test_resnet.r160_in1k"
TIMEOUT_SECONDS = 1


class HubHandler(MockHandler):
    """Serves `server.directory`, after consuming `server.failures`: HTTP statuses, "timeout" or "disconnect"."""

    def do_GET(self):
        self.server.request_count += 1
        match self.server.failures.pop(0) if self.server.failures else None:
            case None:
                content = (self.server.directory / Path(self.path).name).read_bytes()
                headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(content).hexdigest()}
                self.send_content(content, headers=headers)
            case "timeout":
                threading.Event().wait(TIMEOUT_SECONDS + 0.2)
            case "disconnect":
                self.close_connection = True
            case status:
                self.send_content(b"", status)

    do_HEAD = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve_http(HubHandler) as server:
        server.directory, _ = write_weight_directory("test_resnet", tmp_path / "published")
        server.failures, server.request_count = [], 0
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": TIMEOUT_SECONDS,
        }
        for name, value in constants.items():
            monkeypatch.setattr(hub.constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))  # no backoff
        yield server


def test_download_is_logged_first_and_cached(server, caplog):
    messages = []

    def record_message(record):
        if record.name.startswith("sa_yolo"):
            messages.append((record.getMessage(), list(Path("cache").rglob("*.json"))))
        return True

    with caplog.at_level(logging.INFO, "sa_yolo"), caplog.filtering(record_message):
        weights = find_weights(MODEL_NAME)
    published_bytes = (server.directory / "model.safetensors").read_bytes()
    ((message, files_at_message),) = messages
    assert f"timm/{MODEL_NAME} ({len(published_bytes) / 1e6:.0f} MB, apache-2.0)" in message
    assert not files_at_message
    assert weights.path.read_bytes() == published_bytes
    assert weights.source == f"timm/{MODEL_NAME}"

    request_count = server.request_count
    assert find_weights(MODEL_NAME) == weights
    assert server.request_count == request_count


@pytest.mark.parametrize("failure", [429, 503, "timeout"])
def test_download_retries_transient_failure(server, failure):
    server.failures = [failure, 503]
    assert find_weights(MODEL_NAME).path.read_bytes() == (server.directory / "model.safetensors").read_bytes()
    assert not server.failures


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (403, "HTTP 403 Forbidden"),
        (429, "HTTP 429 Too Many Requests"),
        (503, "HTTP 503 Service Unavailable"),
        ("disconnect", "disconnected"),
    ],
)
def test_download_error_names_cause_and_remedies(server, failure, expected):
    server.failures = [failure] * 100
    with pytest.raises(UserError, match=rf"{expected}.*--model.pretrained none.*--model.teacher DIRECTORY"):
        find_weights(MODEL_NAME, flag="--model.teacher")


def test_unwritable_hub_cache_names_hf_home(server, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE")
    Path("cache").touch()  # a file as the parent directory fails for root too
    with pytest.raises(UserError, match="Set HF_HOME to a writable directory"):
        find_weights(MODEL_NAME)
