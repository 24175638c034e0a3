"""Identify an image or a video by its content, and find it after it was renamed, moved or geotagged."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.file_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix
from sa_yolo.io.images import read_pages

_ID_LENGTH = 32  # hexadecimal digits
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_JPEG_START = b"\xff\xd8\xff"
_JPEG_SCAN_MARKER = 0xDA
_JPEG_FIRST_METADATA_MARKER = 0xE0
_JPEG_END = b"\xff\xd9"
_VIDEO_SAMPLE_BYTES = 2**20


def compute_content_id(path: str | os.PathLike[str]) -> str:
    """Return a digest that is independent of the file's name and of an image's metadata. Files store this value.

    It covers a JPEG's compressed data, the decoded pages of any other image, and the size, start and end of a video.
    Re-encoding or resizing changes it.

    Raises:
        UserError: If the file is unreadable.
    """
    digest = hashlib.sha256()
    try:
        for block in _iterate_content(path):
            digest.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}).") from None
    return digest.hexdigest()[:_ID_LENGTH]


class ContentLocator:
    """Finds files by content id. Each file is read at most once, and a directory only when a lookup needs it.

    Args:
        search_directories: Directories to search recursively for a file that is not at its recorded path.
    """

    def __init__(self, search_directories: Iterable[Path] = ()) -> None:
        self._pending_directories = list(search_directories)
        self._searched_parents: set[Path] = set()
        self._unread_files: dict[Path, None] = {}
        self._files_by_name: dict[str, list[Path]] = {}
        self._content_ids: dict[Path, str | None] = {}
        self._files_by_content_id: dict[str, Path] = {}

    def get_content_id(self, file: Path) -> str | None:
        """Return the content id of `file`, or None if it is unreadable."""
        if file not in self._content_ids:
            self._unread_files.pop(file, None)
            try:
                self._content_ids[file] = content_id = compute_content_id(file)
                self._files_by_content_id.setdefault(content_id, file)
            except UserError:
                self._content_ids[file] = None
        return self._content_ids[file]

    def find_file(self, content_id: str, recorded_paths: Iterable[Path]) -> Path | None:
        """Return a file with `content_id`: one of `recorded_paths`, a sibling of one, or one in a search directory."""
        recorded_paths = list(recorded_paths)
        for path in recorded_paths:
            if path.is_file() and self.get_content_id(path) == content_id:
                return path
        for path in recorded_paths:
            if path.parent not in self._searched_parents and path.parent.is_dir():
                self._searched_parents.add(path.parent)
                self._add_files(sorted(path.parent.iterdir()))
        for path in recorded_paths:
            for file in self.list_files_named(path.name):
                if self.get_content_id(file) == content_id:
                    return file
        while content_id not in self._files_by_content_id and self._unread_files:
            self.get_content_id(self._unread_files.popitem()[0])
        return self._files_by_content_id.get(content_id)

    def list_files_named(self, name: str) -> list[Path]:
        """Return the candidates with this file name, for a record that has no content id."""
        while self._pending_directories:
            directory = self._pending_directories.pop(0).resolve()
            self._add_files(directory / file for file in DirectoryIndex(directory).list_files(*_SUFFIXES))
        return self._files_by_name.get(name, [])

    def _add_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            namesakes = self._files_by_name.setdefault(path.name, [])
            if get_suffix(path) in _SUFFIXES and path not in namesakes and path.is_file():
                namesakes.append(path)
                if path not in self._content_ids:
                    self._unread_files[path] = None


def _iterate_content(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb") as file:
        if file.read(len(_JPEG_START)) == _JPEG_START:
            yield from _iterate_jpeg_segments(_JPEG_START + file.read())
        elif get_suffix(path) in VIDEO_SUFFIXES:
            byte_count = file.seek(0, os.SEEK_END)
            yield struct.pack(">Q", byte_count)
            for offset in (0, max(byte_count - _VIDEO_SAMPLE_BYTES, 0)):
                file.seek(offset)
                yield file.read(_VIDEO_SAMPLE_BYTES)
        else:
            for pixels in read_pages(path):
                yield struct.pack(">3I", *pixels.shape)
                yield pixels.tobytes()


def _iterate_jpeg_segments(content: bytes) -> Iterator[bytes]:
    """Yield the primary image's tables and scans, without metadata segments or an appended preview."""
    offset = 2
    while offset + 4 <= len(content) and content[offset + 1] != _JPEG_SCAN_MARKER:
        is_segment = content[offset] == 0xFF and content[offset + 1] != 0xFF  # otherwise a padding byte
        end = offset + (2 + int.from_bytes(content[offset + 2 : offset + 4]) if is_segment else 1)
        if is_segment and content[offset + 1] < _JPEG_FIRST_METADATA_MARKER:
            yield content[offset:end]
        offset = end
    yield content[offset:].partition(_JPEG_END)[0]
