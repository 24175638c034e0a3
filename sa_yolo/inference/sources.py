"""Expand a prediction source (path, glob, URL, array or iterable) into individual inputs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.io import file_types
from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.files import OUTPUT_MARKER
from sa_yolo.io.high_bit_depth import normalize_percentiles
from sa_yolo.io.image_loading import OversizedImageError, UnreadableImageError, open_image
from sa_yolo.io.images import convert_to_rgb
from sa_yolo.io.streams import redact_address
from sa_yolo.io.video import estimate_frame_count

_URL_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt")
# Unsupported image formats are inputs too, so that they are reported as problems.
_IMAGE_SUFFIXES = file_types.IMAGE_SUFFIXES | file_types.UNSUPPORTED_SUFFIXES


class FileInput(NamedTuple):
    """An image or video file."""

    path: str
    is_video: bool = False
    start_index: int = 0  # the number of frames or pages to skip, because an interrupted run has processed them


@dataclass(frozen=True)
class StreamInput:
    """A network stream's URL, or a camera index."""

    address: int | str = field(repr=False)

    @property
    def path(self) -> str:
        """The stream's name in outputs, without any password or key."""
        return redact_address(self.address)


Input = FileInput | StreamInput | np.ndarray


@dataclass
class InputListing:
    """The inputs in order, and the reason that each other matched path was skipped."""

    inputs: list[FileInput | StreamInput] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def list_inputs(names: Sequence[str]) -> InputListing:
    """Expand files, directories (recursively), globs, stream URLs and camera indices into deduplicated inputs.

    Raises:
        UserError: If a name matches no input.

    Example:
        >>> list_inputs(["flight/"]).skipped  # doctest: +SKIP
        {'flight/a.DNG': 'the RAW copy of a photo beside it'}
    """
    listing = InputListing()
    for name in names:
        _add_name(listing, name)

    distinct: dict[str | StreamInput, FileInput | StreamInput] = {}
    for item in listing.inputs:
        distinct.setdefault(os.path.abspath(item.path) if isinstance(item, FileInput) else item, item)
    raw_duplicates = file_types.find_redundant_raw_files([item.path for item in distinct.values()])
    listing.skipped |= dict.fromkeys(sorted(raw_duplicates), "the RAW copy of a photo beside it")
    listing.inputs = [item for item in distinct.values() if item.path not in raw_duplicates]
    if names and not listing.inputs:
        raise UserError(f"{names[0]} is a camera's small preview. Pass the original image or video.")
    return listing


def expand_input_name(name: str) -> list[FileInput | StreamInput]:
    """Return the inputs that `name` expands to."""
    return list_inputs([name]).inputs


def iterate_inputs(source: Any) -> Iterator[Input]:
    """Yield the inputs of `source` lazily, because an iterable may be infinite."""
    if isinstance(source, FileInput | StreamInput):
        yield source
    elif isinstance(source, int):
        yield StreamInput(source)
    elif isinstance(source, str | os.PathLike):
        yield from expand_input_name(os.fspath(source))
    elif isinstance(source, Image.Image):
        yield convert_to_rgb(source)
    elif isinstance(source, np.ndarray) and source.ndim != 4:
        yield _convert_to_rgb(source)
    elif isinstance(source, bytes | bytearray | memoryview):  # iterating it would yield camera indices
        raise UserError("Cannot predict on bytes. Open them with PIL.Image.open(io.BytesIO(...)).")
    elif _is_collection(source):
        for item in source:
            if isinstance(item, int):
                raise UserError("Cannot predict on a list of numbers. Pass a NumPy array, or one camera index.")
            yield from iterate_inputs(item)
    else:
        raise UserError(f"Cannot predict on a {type(source).__name__}. Pass paths, NumPy RGB arrays or PIL images.")


def is_file_source(source: Any) -> bool:
    """Return whether `source` consists only of files, which can be prefetched on another thread."""
    if isinstance(source, FileInput):
        return True
    if isinstance(source, list | tuple):
        return all(map(is_file_source, source))
    return isinstance(source, str | os.PathLike) and _parse_stream(os.fspath(source)) is None


def _is_collection(source: Any) -> bool:
    """Exclude other libraries' tensors, which are iterable but have an unknown layout."""
    is_tensor = hasattr(source, "shape") and not isinstance(source, np.ndarray)
    return isinstance(source, Iterable) and not is_tensor


def _parse_stream(name: str) -> StreamInput | None:
    if name.isdecimal() and not os.path.exists(name):
        return StreamInput(int(name))
    address = _URL_SCHEME.match(name.strip())
    if address is None:
        return None
    if address[1].lower() not in _STREAM_SCHEMES:
        raise UserError(f"A stream URL's scheme must be one of {', '.join(_STREAM_SCHEMES)}, got {address[1]}.")
    return StreamInput(name.strip())


def _add_name(listing: InputListing, name: str) -> None:
    stream = _parse_stream(name)
    if stream is not None:
        listing.inputs.append(stream)
        return
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        _add_file(listing, name, is_explicit=True)
        return

    initial_count = len(listing.inputs)
    matches = [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True))
    for match in matches:
        output = None if match == name else _find_output_directory(match, name)
        if output is not None:
            listing.skipped[str(output)] = "a folder that sa_yolo wrote"
        elif os.path.isdir(match):
            _add_directory(listing, match)
        else:
            _add_file(listing, os.path.normpath(match))
    if len(listing.inputs) == initial_count:
        verb = "holds" if os.path.exists(name) else "matches"
        reason = listing.skipped.get(os.path.normpath(name))
        raise UserError(f"{name} {verb} no image or video" + (f", but {reason}." if reason else "."))


def _add_directory(listing: InputListing, root: str) -> None:
    def join_root(path: str) -> str:
        return os.path.normpath(os.path.join(root, path))

    directory = DirectoryIndex(Path(root))
    for path in directory.list_files(*directory.by_suffix):
        _add_file(listing, join_root(path))
    # Unreadable subdirectories are added as inputs, so that they are reported as problems.
    listing.inputs += [FileInput(join_root(path)) for path in directory.unreadable]
    listing.skipped |= {join_root(path): reason for path, reason in directory.skip_reasons.items()}


def _add_file(listing: InputListing, path: str, is_explicit: bool = False) -> None:
    """An explicitly named file is an input regardless of content, so that an unreadable one is reported."""
    suffix = file_types.get_suffix(path)
    if suffix in file_types.PREVIEW_SUFFIXES:
        listing.skipped[path] = "a camera's small preview"
        return
    # Downloads and recovered files often have no suffix, or a wrong one.
    is_known = suffix in _IMAGE_SUFFIXES or suffix in file_types.VIDEO_SUFFIXES
    needs_probing = not is_known and suffix not in file_types.DOCUMENT_SUFFIXES and os.path.isfile(path)
    if suffix in _IMAGE_SUFFIXES or (needs_probing and _is_image_file(path)):
        listing.inputs.append(FileInput(path))
    elif suffix in file_types.VIDEO_SUFFIXES or (needs_probing and estimate_frame_count(path) is not None):
        listing.inputs.append(FileInput(path, is_video=True))
    elif is_explicit:
        listing.inputs.append(FileInput(path))
    else:
        listing.skipped[path] = "no photo or video"


def _is_image_file(path: str) -> bool:
    try:
        with open_image(path):
            return True
    except OversizedImageError:
        return True
    except UnreadableImageError:
        return False


def _find_output_directory(match: str, pattern: str) -> Path | None:
    """Return the earlier run's output directory that contains `match`, if a wildcard in `pattern` matched it."""
    parts = [*Path(pattern).parts, "*"]
    literal_part_count = next(index for index, part in enumerate(parts) if re.search(r"[*?[]", part))
    for directory in (Path(match), *Path(match).parents):
        if len(directory.parts) > literal_part_count and os.path.exists(directory / OUTPUT_MARKER):
            return directory
    return None


def _convert_to_rgb(array: np.ndarray) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size or pixels.dtype.kind not in "uif":
        raise UserError(
            f"An image array must be (height, width, 3) RGB, RGBA or gray, got {array.dtype} {array.shape}."
        )
    pixels = pixels[..., :3]
    if pixels.dtype == np.uint16:
        pixels = normalize_percentiles(pixels)
    elif pixels.dtype != np.uint8:
        raise UserError(f"The value range of a {array.dtype} image is ambiguous. Pass uint8 (0 to 255) or uint16.")
    # Copy, because a camera library may overwrite the array before its batch runs.
    return np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels.copy()
