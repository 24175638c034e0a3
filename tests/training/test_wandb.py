import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml
from PIL import Image

from sa_yolo import UserError
from sa_yolo.api.config_parser import resolve_settings
from sa_yolo.cli import dashboard
from sa_yolo.config.settings import WandbSettings, flatten_settings
from sa_yolo.config.shipped import TRACKING_DIRECTORY
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.synthetic import SCENE_SIZE, draw_polygon_scene
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.training.wandb_logging import has_login, log_checkpoint, log_evaluation, open_wandb_logger
from tests.loopback import serve_http
from tests.support import TINY, read_history, run_failing_cli, run_python
from tests.training.wandb_server import WandbHandler
from tests.wandb_records import build_offline_environment, list_dashboard_keys, read_sessions

PROGRAM = "import json, sys; from sa_yolo.cli import main; assert not any(map(main, json.loads(sys.argv[1])))"
SWEEP = yaml.safe_load((TRACKING_DIRECTORY / "sweep.yaml").read_text())
API_KEY = "0" * 40


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A mock W&B server, and a client that is configured for it with no credentials and no cached settings."""
    with serve_http(WandbHandler) as server:
        server.uploads = {}
        variables = build_offline_environment(tmp_path / "home") | {
            "NETRC": str(tmp_path / "netrc"),
            "WANDB_BASE_URL": server.url,
            "WANDB_CONFIG_DIR": str(tmp_path),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_SILENT": "true",  # or `wandb.login` requests the user's name, to print it
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        wandb.teardown()
        yield server
        wandb.teardown()


def write_netrc(host, api_key=API_KEY):
    Path("netrc").write_text(f"machine {host}\n  login user\n  password {api_key}\n")


def log_checkpoint_run(content):
    """Log a run in the directory `model` with a checkpoint of `content`. Return its mode."""
    checkpoint_path = Path("model/best.ckpt")
    checkpoint_path.parent.mkdir(exist_ok=True)
    checkpoint_path.write_bytes(content)
    settings = WandbSettings("project")
    with open_wandb_logger(settings, checkpoint_path.parent, "train") as logger:
        log_checkpoint(settings, logger, checkpoint_path)
        return logger.experiment.settings.mode


def test_offline_run_keeps_its_id_across_resume(scenes, tmp_path):
    first = ["fit", "--config=wandb", f"--data.path={scenes}", *TINY, "--trainer.max_epochs=1", "--out=run"]
    private = ["--wandb.photos=false", "--wandb.checkpoint=false"]
    second = ["fit", "--config=wandb", "--ckpt_path=run/last.ckpt", "--trainer.max_epochs=2", *private]
    run_python("-c", PROGRAM, json.dumps([first, second]), **build_offline_environment(tmp_path))

    started, resumed = read_sessions("run")
    assert started.run.run_id == resumed.run.run_id
    assert started.exit_code == resumed.exit_code == 0
    assert "sa-yolo11n" in json.dumps(started.config)
    logged = [row for session in (started, resumed) for row in session.history if "train/loss" in row]
    for key in ("epoch", "train/loss", "uiou_scale", "val/map50_95"):
        assert [row[key] for row in logged] == pytest.approx([row[key] for row in read_history("run")], rel=1e-5)
    assert {"val_classes/oil stain (synthetic)/recall", SWEEP["metric"]["name"]} <= set(logged[0])
    assert list_dashboard_keys("Training") <= started.keys

    boxes = [json.loads(path.read_text()) for path in started.files.rglob("*.boxes2D.json")]
    corners = [value for layer in boxes for box in layer["box_data"] for value in box["position"].values()]
    assert corners
    assert all(0 <= value <= 1 for value in corners)
    (model,) = (artifact for artifact in started.artifacts if artifact.type == "model")
    assert [entry.path for entry in model.manifest.contents] == ["best.ckpt"]
    assert "val/detections" not in resumed.keys
    assert "model" not in [artifact.type for artifact in resumed.artifacts]


def test_log_evaluation_includes_masks(server):
    pixels, instances = draw_polygon_scene("several", np.random.default_rng(0))
    Image.fromarray(pixels).save("a.png")
    image = LabelledImage(Path("a.png"), SCENE_SIZE, SCENE_SIZE, instances)
    evaluation = evaluate_detections([image], [instances.select(np.array([0]))], ["oil"])
    settings = WandbSettings("project")
    Path("run").mkdir()
    with open_wandb_logger(settings, Path("run"), "score") as logger:
        log_evaluation(settings, logger, "test", evaluation)
    (session,) = read_sessions("run")
    areas = [(np.asarray(Image.open(path)) == 0).sum() for path in session.files.rglob("*.mask.png")]
    assert sorted(areas) == pytest.approx([instances.area_px[0], instances.area_px.sum()], rel=0.02)
    assert "mask_map50" in next(session.files.rglob("per_class*.table.json")).read_text()


def test_sweep_parameters_are_fit_options():
    values = {key: parameter.get("value", parameter.get("max")) for key, parameter in SWEEP["parameters"].items()}
    flags = [f"--{key}={value}" for key, value in values.items()]
    settings = flatten_settings(resolve_settings(["wandb"], flags).as_dict())
    assert {key: settings[key] for key in values} == values | {"data.path": str(Path("photos").absolute())}


def test_dashboard_upload_requires_login(capsys, server):
    for view in dashboard.build_workspaces(dashboard.DEFAULT_LAYOUT_PATH, "team", "project"):
        sent = view._to_model().model_dump_json(by_alias=True)
        assert all(key in sent for key in list_dashboard_keys(view.name))
    assert "wandb login" in run_failing_cli(capsys, "dashboard", "team/project")
    Path("bad.yaml").write_text("View: {job_type: train, sections: {A: {pies: [x]}}}")
    assert "pies" in run_failing_cli(capsys, "dashboard", "team/project", "--layout=bad.yaml")


@pytest.mark.parametrize(
    ("base_url", "netrc_host", "expected"),
    [
        (None, "api.forge.coreweave.com", True),
        (None, "api.wandb.ai", True),
        (None, "localhost:8080", False),
        ("http://localhost:8080", "localhost:8080", True),
        ("http://localhost:8080", "api.forge.coreweave.com", False),
    ],
)
def test_has_login_reads_files_written_by_wandb_login(server, monkeypatch, base_url, netrc_host, expected):
    monkeypatch.delenv("WANDB_BASE_URL")
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):  # no request is expected, and none may reach the real server
        monkeypatch.setenv(name, server.url)
    if base_url:
        Path("settings").write_text(f"[default]\nbase_url = {base_url}\n")
    write_netrc(netrc_host)
    assert has_login() == expected


def test_has_login_rejects_malformed_api_key(server):
    write_netrc(server.url.removeprefix("http://"), api_key="short")
    with pytest.raises(UserError, match="wandb login --relogin"):
        has_login()


def test_logged_in_run_uploads_checkpoint_artifact(server):
    write_netrc(server.url.removeprefix("http://"))
    assert log_checkpoint_run(b"weights") == "online"
    assert server.uploads["/artifact/best.ckpt"] == b"weights"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_configured_mode_overrides_login(server, monkeypatch, mode):
    write_netrc(server.url.removeprefix("http://"))
    monkeypatch.setenv("WANDB_MODE", mode)
    assert log_checkpoint_run(b"weights") == mode
    assert not server.uploads


@pytest.mark.parametrize(
    ("destination", "upload_path"), [("model", "/artifact/best.ckpt"), ("renamed", "/file/best.ckpt")]
)
def test_sync_of_copied_offline_run_uploads_checkpoint(server, monkeypatch, tmp_path, destination, upload_path):
    assert log_checkpoint_run(b"weights") == "offline"
    wandb.teardown()
    Path("model/best.ckpt").write_bytes(b"weights of a resumed run")
    Path("other-machine").mkdir()
    shutil.move("model", tmp_path / "other-machine" / destination)
    shutil.rmtree(tmp_path / "home", ignore_errors=True)
    monkeypatch.chdir("other-machine")
    run_python("-m", "wandb", "sync", *Path(destination).glob("wandb/offline-run-*"), WANDB_API_KEY=API_KEY)
    assert server.uploads[upload_path] == b"weights"
