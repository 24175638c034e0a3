"""The arguments and the YAML file of `sa-yolo watch`."""

import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.cli.watch import parse_watch_arguments
from sa_yolo.monitor.camera_names import check_camera_name, derive_directory_name
from sa_yolo.monitor.urls import HTTP_SCHEMES, parse_url, split_credentials
from tests.monitor.edge_support import read_manual_example
from tests.monitor.test_sources import capture_once
from tests.support import run_failing_cli

CONFIG = """
model: ../model.onnx
out: results
interval: 30
conf: {oil: 0.4}
webhook: https://127.0.0.1/${TOKEN}
cameras:
  01: ../north/cam
  no:
    source: rtsp://ana:${TOKEN}@127.0.0.1/live
    interval: "5"
    ignore: [[0, 0, 64, 8], [[0, 0], [9, 0], [0, 9]]]
    scale: {points: [[0, 0], [90, 0], [90, 90], [0, 90]], size_m: [2, 1]}
"""


@pytest.fixture(autouse=True)
def create_inputs(scratch_directory, monkeypatch):
    Path("model.onnx").touch()
    for name in ("north/cam", "south/cam", "etc"):
        Path(name).mkdir(parents=True)
    monkeypatch.setenv("TOKEN", "SECRET")


def parse_cameras(*sources):
    return parse_watch_arguments("watch", ["model.onnx", *sources, "--out=out"]).cameras


def list_names(*sources):
    return [camera.name for camera in parse_cameras(*sources)]


@pytest.mark.parametrize("arguments", [["etc/a.yaml"], ["--config", "etc/a.yaml"], ["model.onnx", "etc/a.yaml"]])
def test_parse_watch_arguments_reads_yaml_file(arguments):
    Path("etc/a.yaml").write_text(CONFIG)
    config = parse_watch_arguments("watch", [*arguments, "--interval=20"])
    assert (config.model, config.out) == (Path("model.onnx").absolute(), Path("etc/results").absolute())
    assert (config.conf, config.class_conf, config.webhook) == (None, {"oil": 0.4}, "https://127.0.0.1/SECRET")
    first, second = config.cameras
    assert (first.name, first.source, first.interval) == ("01", Path("north/cam").absolute(), 20)
    assert (second.name, second.source, second.interval) == ("no", "rtsp://ana:SECRET@127.0.0.1/live", 5)
    assert second.ignore == (((0, 0), (64, 0), (64, 8), (0, 8)), ((0, 0), (9, 0), (0, 9)))
    assert second.scale.points_m[2] == [2, 1]
    assert "SECRET" not in repr(config)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("interval: 30", "intervall: 30", "the key 'intervall' is unknown. Did you mean interval?"),
        ("interval: 30", "interval: 5m", "interval must be a positive number of seconds, such as 60, got '5m'"),
        ('"5"', "true", "cameras.no.interval must be a positive number"),
        ("  no:", "  01:", "line 9, column 3: invalid YAML: the key '01' is repeated"),
        ("  no:", "  a/b:", "the camera name 'a/b' is invalid"),
        ("source:", "url:", "cameras.no: the key 'url' is unknown"),
        ("north/cam", "north/other", "other is not a directory"),
        ("[0, 0, 64, 8]", "[10, 10, 5, 5]", "cameras.no.ignore: [10, 10, 5, 5] is not a region"),
        ("[0, 0, 64, 8]", "[0, 0, 0.5, 0.5]", "in the image's pixels"),
        ("size_m: [2, 1]", "size_m: 2", "cameras.no.scale: `size_m` must be"),
        ("${TOKEN}@", "${UNSET_NAME}@", "environment variable UNSET_NAME, which is not set"),
        ("${TOKEN}@", "SECRET/#@", "cameras.no.source has no valid host and port"),
        ("rtsp://", "ftp://", "must start with one of http://, https://, rtsp://"),
        ("rtsp://", "", "cameras.no.source is neither a directory nor a URL"),
        ("webhook: https", "mqtt: https", "mqtt must start with one of mqtt://, mqtts://, got https://"),
        ("out: results", "out: ../north/cam/results", "which watch only reads"),
        ("out: results", "", "watch requires --out DIRECTORY"),
        ("out: results", "out: results\nformat_version: 2", "Upgrade"),
    ],
)
def test_watch_rejects_invalid_yaml_file(capsys, old, new, expected_message):
    Path("etc/a.yaml").write_text(CONFIG.replace(old, new))
    message = run_failing_cli(capsys, "watch", "etc/a.yaml")
    assert expected_message in message
    assert "SECRET" not in message


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["model.onnx"], "requires a SOURCE"),
        (["rtsp://ana:SECRET@127.0.0.1/a", "north"], "no model file at rtsp://127.0.0.1"),
        (["model.onnx", "north", "north/"], "Two cameras are named north"),
        (["model.onnx", "north", "--interval=0"], "--interval must be a positive number"),
        (["model.onnx", "north", "--interval", "http://127.0.0.1/SECRET"], "--interval must be"),
        (["model.onnx", "north", "--webhook=127.0.0.1/SECRET"], "--webhook must start with"),
        (["model.onnx", "north", "--mqtt=mqtt://127.0.0.1/a/#"], "topic prefix"),
        (["model.onnx", "north", *["--mqtt=mqtt://127.0.0.1"] * 2], "--mqtt takes one URL"),
    ],
)
def test_watch_rejects_invalid_arguments(capsys, arguments, expected_message):
    message = run_failing_cli(capsys, "watch", *arguments, "--out=out")
    assert expected_message in message
    assert "SECRET" not in message


def test_manual_yaml_example_is_valid(monkeypatch):
    for name in ("HOOK_TOKEN", "MQTT_PASSWORD", "PASSWORD"):
        monkeypatch.setenv(name, "SECRET")
    Path("a.yaml").write_text(read_manual_example("yaml").replace("/srv/ftp/yard", "north"))
    config = parse_watch_arguments("watch", ["a.yaml", "--out=out"])
    assert [(camera.name, len(camera.ignore)) for camera in config.cameras] == [("yard", 0), ("transformer-1", 2)]


def test_directory_names_survive_reordering_and_outage():
    cameras = parse_cameras("north/cam", "south/cam/")
    assert [camera.name for camera in cameras] == ["cam", "south-cam"]
    capture_once(*cameras)
    assert list_names(os.path.abspath("south/cam"), "etc/../north/cam") == ["south-cam", "cam"]
    Path("north").rename("west")
    assert list_names("north/cam") == list_names("west/cam") == ["cam"]


def test_url_names_depend_only_on_resource():
    template = "http://ana:{0}@127.0.0.1/image?channel={1}&pwd={0}"
    first, second = list_names(template.format("a", 1), template.format("a", 2))
    assert first.startswith("127.0.0.1-")
    assert first != second
    assert list_names(template.format("b", 2)) == [second]


@given(st.text(st.characters(exclude_characters="\0/", codec="utf-8"), min_size=1, max_size=80))
def test_derive_directory_name_is_valid(text):
    name = derive_directory_name(Path("/srv", text), {}, ["camera"])
    check_camera_name(name, "test")
    assert not set(name) & set('/\\+#$:*?"<>|\n')


@given(st.text("a1:/@?#&=+% é", min_size=1, max_size=8))
def test_parse_url_encodes_variables(secret):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKEN", secret)
        url = parse_url("http://ana:${TOKEN}@127.0.0.1/a?b=1&key=${TOKEN}", HTTP_SCHEMES, "source")
    assert split_credentials(url)[1] == ("ana", secret)
    assert parse_qs(urlsplit(url).query) == {"b": ["1"], "key": [secret]}
