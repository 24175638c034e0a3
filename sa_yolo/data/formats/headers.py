"""A persistent cache of image headers, because opening each image dominates the time to read a dataset."""

import hashlib
import json
import os
import struct
from contextlib import suppress
from pathlib import Path

from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.files import get_cache_directory, open_atomic
from sa_yolo.io.images import ImageHeader, read_header

MIN_IMAGES_TO_CACHE = 20
_JPEG_START_OF_IMAGE = b"\xff\xd8"
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_PREFIX_BYTES = 2048


class HeaderCache:
    """Entries store the file's size and timestamps, so a modified image is a miss. The cache is safe to delete."""

    def __init__(self, directory: DirectoryIndex) -> None:
        self._directory = directory
        self._entries: dict[str, list[int]] = {}
        self._headers_by_prefix: dict[bytes, ImageHeader] = {}
        self._is_dirty = False
        self._is_persistent = len(directory.images) >= MIN_IMAGES_TO_CACHE
        if self._is_persistent:
            with suppress(OSError, ValueError):
                self._entries = json.loads(self._get_cache_path().read_bytes())

    def get_header(self, image: str) -> ImageHeader:
        """Return the header of `image`, a path relative to the dataset's root. Raises the errors of `read_header`."""
        path = self._directory.get_absolute_path(image)
        try:
            file_stat = os.stat(path)
        except OSError:
            return read_header(path)  # raises a descriptive error
        signature = [file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
        entry = self._entries.get(image)
        if entry is not None and entry[:3] == signature:
            return ImageHeader(*entry[3:])
        header = self._read_header(path)
        self._entries[image] = [*signature, *header]
        self._is_dirty = True
        return header

    def save_entries(self) -> None:
        if self._is_persistent and self._is_dirty:
            with suppress(OSError), open_atomic(self._get_cache_path(), durable=False) as file:
                file.write(json.dumps(self._entries).encode())

    def _read_header(self, path: str) -> ImageHeader:
        """JPEGs exported by one program share a byte prefix, so Pillow needs to parse each prefix only once."""
        prefix = _read_jpeg_prefix(path)
        if prefix in self._headers_by_prefix:
            return self._headers_by_prefix[prefix]
        header = read_header(path)
        if struct.pack(">2H", header.height % 2**16, header.width % 2**16) in prefix:  # the prefix has the size
            self._headers_by_prefix[prefix] = header
        return header

    def _get_cache_path(self) -> Path:
        name = hashlib.blake2b(os.fsencode(self._directory.root), digest_size=16).hexdigest()
        return get_cache_directory("headers-v1") / f"{name}.json"


def _read_jpeg_prefix(path: str) -> bytes:
    """Return the bytes before the scan; empty if they are long or contain a thumbnail, or for no complete JPEG."""
    try:
        with open(path, "rb", buffering=0) as file:
            prefix, scan_marker, _ = file.read(_PREFIX_BYTES).partition(_JPEG_START_OF_SCAN)
            file.seek(-len(_JPEG_END_OF_IMAGE), os.SEEK_END)
            is_complete = file.read(len(_JPEG_END_OF_IMAGE)) == _JPEG_END_OF_IMAGE
    except OSError:
        return b""
    return prefix if is_complete and scan_marker and prefix.rfind(_JPEG_START_OF_IMAGE) == 0 else b""
