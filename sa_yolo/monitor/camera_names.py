"""Validate camera names, and derive stable ones for sources that are given without a name."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from sa_yolo.core.errors import UserError
from sa_yolo.io.streams import redact_address

_MAX_LENGTH = 64
_VALID_NAME = re.compile(rf"\w([\w .()-]{{0,{_MAX_LENGTH - 2}}}[\w)])?")
_SECRET_PARAMETER = re.compile(r"[\w-]*(pass|pwd|token|key|secret|auth|sig|user|usr|session)[\w-]*=[^&;]*", re.I)


def check_camera_name(name: str, location: str) -> None:
    """Raise a UserError, which starts with `location`, unless `name` is valid in a file name and an MQTT topic."""
    if not _VALID_NAME.fullmatch(name):
        raise UserError(
            f"{location}: the camera name {name!r} is invalid. Use up to {_MAX_LENGTH} letters and digits, with any of "
            "_ - . ( ) and spaces between them."
        )


def derive_url_name(url: str, template: str) -> str:
    """Return the host and a short digest of the rest, which stays the same when a password or token changes.

    Args:
        url: The expanded URL.
        template: The URL as it was written, with its ${NAME} references.
    """
    parts = urlsplit(url)
    resource = re.sub(r"^\w+://[^/?]*", "", template)
    identity = f"{parts.port}{_SECRET_PARAMETER.sub('', resource)}"
    host = urlsplit(redact_address(url)).hostname or ""
    return f"{_sanitize_name(host)}-{_compute_short_digest(identity)}"


def derive_directory_name(directory: Path, known_directories: Mapping[str, Path], used_names: Collection[str]) -> str:
    """Return the name under which `directory` is known, or else its base name, with a suffix if that is taken.

    Args:
        directory: An absolute path.
        known_directories: The resolved directory of each camera in the register.
        used_names: The names of this run's other cameras.
    """
    resolved_directory = directory.resolve()
    for name, known_directory in known_directories.items():
        if known_directory == resolved_directory:
            return name
    # A known camera whose directory is gone has moved, and keeps its name.
    reserved_names = [name for name, known_directory in known_directories.items() if known_directory.exists()]
    taken_names = {name.casefold() for name in (*used_names, *reserved_names)}
    base_name = _sanitize_name(directory.name)
    for name in (base_name, _sanitize_name(f"{directory.parent.name}-{directory.name}")):
        if name.casefold() not in taken_names:
            return name
    return f"{base_name}-{_compute_short_digest(str(resolved_directory))}"


def _sanitize_name(text: str) -> str:
    name = re.sub(r"[^\w .()-]+", "-", text)[: _MAX_LENGTH - 8].lstrip(" .()-").rstrip(" .(-")
    return name or "camera"


def _compute_short_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
