"""An append-only file that is valid after every write, even if the disk fills up."""

import csv
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sa_yolo.io.files import open_atomic
from sa_yolo.io.tables import escape_formula

BYTE_ORDER_MARK = b"\xef\xbb\xbf"  # makes Excel read a CSV as UTF-8


class IncrementalFile:
    """A file with an append-only body, followed by a trailer that each append replaces.

    Args:
        path: The file.
        start: The initial body or, to resume an existing file, the size of its body in bytes.
        trailer: The initial trailer.

    Example:
        >>> file = IncrementalFile(Path("list.json"), b"[1", trailer=b"]")  # doctest: +SKIP
        >>> file.append(b", 2", trailer=b"]")  # doctest: +SKIP
    """

    def __init__(self, path: Path, start: bytes | int, trailer: bytes = b"") -> None:
        if isinstance(start, bytes):
            with open_atomic(path, durable=False) as file:
                file.write(start + trailer)
            start = len(start)
        self._path = path
        self._file = path.open("r+b", buffering=0)
        self._file.truncate(start + len(trailer))
        self._state = (start, trailer)  # body size and trailer, in one tuple so that Ctrl-C cannot separate them

    def append(self, content: bytes, trailer: bytes = b"") -> None:
        """Append `content` to the body and replace the trailer. On OSError the previous content is restored."""
        body_size, old_trailer = self._state
        try:
            # Pad with spaces over a longer old trailer, so that a single write leaves a valid file.
            self._write_at(body_size, (content + trailer).ljust(len(old_trailer)))
        except OSError as error:
            with suppress(OSError):  # the old trailer needs no additional disk space
                self._file.truncate(body_size + len(old_trailer))
                self._write_at(body_size, old_trailer)
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        self._state = (body_size + len(content), trailer)

    def close(self) -> None:
        body_size, trailer = self._state
        with self._file:
            self._file.truncate(body_size + len(trailer))

    def _write_at(self, offset: int, content: bytes) -> None:
        self._file.seek(offset)
        while content:  # a nearly full disk causes short writes
            content = content[self._file.write(content) :]


def encode_csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode rows as UTF-8 CSV, escaping strings that a spreadsheet would evaluate as formulas."""
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue().encode(errors="backslashreplace")
