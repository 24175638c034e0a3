"""Validate the YAML file and the flags of `sa-yolo watch`, and merge them into a `WatchConfig`."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely

from sa_yolo.config.yaml_file import read_yaml_mapping
from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.monitor.camera_names import check_camera_name, derive_directory_name, derive_url_name
from sa_yolo.monitor.config import CameraConfig, Region, WatchConfig
from sa_yolo.monitor.sources.cursors import read_camera_directories
from sa_yolo.monitor.urls import HTTP_SCHEMES, MQTT_SCHEMES, STREAM_SCHEMES, expand_variables, parse_url

FORMAT_VERSION = 1
_KEYS = (
    *("model", "out", "cameras", "interval", "webhook", "mqtt", "retention_days"),
    *("conf", "tile", "tile_size", "device", "format_version"),
)
_CAMERA_KEYS = ("source", "interval", "timeout", "ignore", "scale")
_MAX_NUMBER = 1e8
_CAMERAS_EXAMPLE = "cameras: {yard: {source: /srv/ftp/yard}}"


def build_watch_config(
    config_path: Path | None, sources: Sequence[str], flags: Mapping[str, Any], once: bool = False
) -> WatchConfig:
    """Merge the YAML file at `config_path` with the command line.

    Args:
        config_path: The file. Relative paths in it start at its directory.
        sources: Further directories and URLs, whose cameras get derived names.
        flags: Values under the file's top-level keys, which take precedence over the file's.
        once: Whether to handle what is new and exit.

    Raises:
        UserError: If a value is missing or invalid.
    """
    settings = _read_config_file(config_path) if config_path else {}
    settings |= {key: _parse_setting(key, value, f"--{key.replace('_', '-')}", Path()) for key, value in flags.items()}
    for key, remedy in (("model", "a checkpoint or an export as the first argument"), ("out", "--out DIRECTORY")):
        if key not in settings:
            raise UserError(f"watch requires {remedy}, or the key `{key}` in its YAML file.")
    known_directories = read_camera_directories(settings["out"])
    cameras = list(settings.pop("cameras", ()))
    for number, text in enumerate(sources, 1):
        source = _parse_source(text, f"SOURCE {number}", Path())
        if isinstance(source, Path):
            name = derive_directory_name(source, known_directories, [camera.name for camera in cameras])
            known_directories[name] = source.resolve()
        else:
            name = derive_url_name(source, text)
        cameras.append(CameraConfig(name, source))
    _check_cameras(cameras, settings["out"])
    interval = settings.pop("interval", None)
    if isinstance(settings.get("conf"), dict):
        settings["class_conf"] = settings.pop("conf")
        settings["conf"] = settings["class_conf"].pop(None, None)
    cameras = [replace(camera, interval=camera.interval or interval) for camera in cameras]
    return WatchConfig(cameras=tuple(cameras), once=once, **settings)


def _read_config_file(path: Path) -> dict[str, Any]:
    content = read_yaml_mapping(path, "cameras", has_strict_keys=True)
    _check_keys(content, _KEYS, str(path))
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format_version {version!r}, and this sa_yolo reads {FORMAT_VERSION}. Upgrade.")
    return {
        key: _parse_setting(key, value, f"{path}: {key}", path.parent)
        for key, value in content.items()
        if value is not None
    }


def _parse_setting(key: str, value: Any, setting: str, directory: Path) -> Any:
    """Return the validated value of a top-level or camera `key`. `setting` names it in errors."""
    match key:
        case "model" | "out":
            return _parse_path(_require_text(value, setting), setting, directory)
        case "source":
            return _parse_source(_require_text(value, setting), setting, directory)
        case "webhook":
            return parse_url(_require_text(value, setting), HTTP_SCHEMES, setting)
        case "mqtt":
            return _parse_mqtt_url(_require_text(value, setting), setting)
        case "interval" | "timeout":
            return _parse_number(value, setting, "a positive number of seconds, such as 60")
        case "retention_days":
            return _parse_number(value, setting, "a positive number of days, such as 30")
        case "tile_size":
            return round(_parse_number(value, setting, "a positive number of pixels, such as 640"))
        case "conf":
            return _parse_confidence(value, setting)
        case "tile":
            if not isinstance(value, bool):
                raise UserError(f"{setting} must be true or false, got {value!r}.")
            return value
        case "cameras":
            return _parse_cameras(value, setting, directory)
        case "ignore":
            return _parse_regions(value, setting)
        case "scale":
            return ScaleMarks.from_mapping(value, directory.absolute(), setting)
    return _require_text(value, setting)


def _parse_cameras(value: Any, setting: str, directory: Path) -> list[CameraConfig]:
    if not isinstance(value, dict):
        raise UserError(f"{setting} must map each camera's name to its settings, as in `{_CAMERAS_EXAMPLE}`.")
    cameras = []
    for name, entry in value.items():
        check_camera_name(name, setting)
        location = f"{setting}.{name}"
        mapping = entry if isinstance(entry, dict) else {"source": entry}
        _check_keys(mapping, _CAMERA_KEYS, location)
        if mapping.get("source") is None:
            raise UserError(f"{location} has no `source`. Give an upload directory, a snapshot URL or an RTSP URL.")
        fields = {
            key: _parse_setting(key, item, f"{location}.{key}", directory)
            for key, item in mapping.items()
            if item is not None
        }
        cameras.append(CameraConfig(name, **fields))
    return cameras


def _parse_source(text: str, setting: str, directory: Path) -> Path | str:
    if "://" in expand_variables(text, setting):
        return parse_url(text, HTTP_SCHEMES + STREAM_SCHEMES, setting)
    path = _parse_path(text, setting, directory)
    if not os.path.exists(path) and {"@", "?"} & set(expand_variables(text, setting)):  # the value may hold a secret
        raise UserError(f"{setting} is neither a directory nor a URL. Start a URL with http://, https:// or rtsp://.")
    return path


def _parse_path(text: str, setting: str, directory: Path) -> Path:
    return Path(os.path.abspath(directory / os.path.expanduser(expand_variables(text, setting))))


def _parse_mqtt_url(text: str, setting: str) -> str:
    url = parse_url(text, MQTT_SCHEMES, setting)
    topic_prefix = unquote(url.partition("://")[2].partition("/")[2])
    if {"+", "#", "?"} & set(topic_prefix) or url.endswith("#"):
        raise UserError(f"{setting}: the URL's path is the topic prefix, which cannot contain +, # or ?. Remove it.")
    return url


def _parse_confidence(value: Any, setting: str) -> float | dict[str | None, float]:
    """Parse one threshold, or a mapping from class names to thresholds, in which None stands for the other classes."""
    if isinstance(value, dict):
        return {name: _parse_number(item, setting, "a score between 0 and 1", 1) for name, item in value.items()}
    return _parse_number(value, setting, "a score between 0 and 1, or a mapping from class names to scores", 1)


def _parse_regions(value: Any, setting: str) -> tuple[Region, ...]:
    if not isinstance(value, list):
        raise UserError(f"{setting} must be a list of regions, such as [[0, 0, 640, 40]], got {value!r}.")
    is_single_box = bool(value) and not isinstance(value[0], list)
    is_single_polygon = bool(value) and all(isinstance(item, list) and len(item) == 2 for item in value)
    return tuple(_parse_region(item, setting) for item in ([value] if is_single_box or is_single_polygon else value))


def _parse_region(value: Any, setting: str) -> Region:
    try:
        points = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        points = np.zeros(0)
    if points.shape == (4,) and (points[:2] < points[2:]).all():
        points = points[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    is_polygon = points.shape[1:] == (2,) and len(points) >= 3 and (np.abs(points) < _MAX_NUMBER).all()
    if not is_polygon or points.max() <= 1 or not shapely.Polygon(points).is_valid:
        raise UserError(
            f"{setting}: {value!r} is not a region. Give [left, top, right, bottom], or three or more [x, y] vertices "
            "in order around a polygon, in the image's pixels."
        )
    return tuple((x, y) for x, y in points.tolist())


def _parse_number(value: Any, setting: str, description: str, maximum: float = _MAX_NUMBER) -> float:
    try:
        number = float(str(value))  # also accepts a quoted number, and rejects a bool
    except ValueError:
        number = 0.0
    if not 0 < number <= maximum:
        raise UserError(f"{setting} must be {description}, got {value!r}.")
    return number


def _require_text(value: Any, setting: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{setting} must be one non-empty string, got {type(value).__name__}. Put it in quotes.")
    return value


def _check_keys(mapping: Mapping[str, Any], valid_keys: Collection[str], location: str) -> None:
    for key in mapping:
        if key not in valid_keys:
            hint = format_suggestion(key, valid_keys)
            raise UserError(f"{location}: the key {key!r} is unknown.{hint} The keys are {', '.join(valid_keys)}.")


def _check_cameras(cameras: Sequence[CameraConfig], out: Path) -> None:
    if not cameras:
        raise UserError(f"watch requires a SOURCE after the model, or `{_CAMERAS_EXAMPLE}` in its YAML file.")
    names = set()
    known_directories = read_camera_directories(out)
    for camera in cameras:
        if camera.name.casefold() in names:
            raise UserError(f"Two cameras are named {camera.name}. List each once, and name them in a YAML file.")
        names.add(camera.name.casefold())
        if not isinstance(camera.source, Path):
            continue
        directory = camera.source.resolve()
        # A known directory that is missing is an outage, which must not keep the other cameras from starting.
        if not os.path.isdir(directory) and directory != known_directories.get(camera.name):
            raise UserError(f"{camera.source} is not a directory. Give the directory to which the camera uploads.")
        if out.resolve().is_relative_to(directory):
            raise UserError(f"--out {out} is inside {camera.source}, which watch only reads. Choose another directory.")
