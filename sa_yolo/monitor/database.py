"""Connections to the register for the source and sink threads."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sa_yolo.inspection.register.storage import FILE_NAME

_BUSY_TIMEOUT_SECONDS = 60
_CACHE_KIB = 256  # each camera has a connection


def connect_register(directory: Path) -> sqlite3.Connection:
    """Open the existing register in `directory`, in autocommit mode."""
    uri = f"{(directory / FILE_NAME).absolute().as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)
    for schema in ("main", "temp"):
        connection.execute(f"PRAGMA {schema}.cache_size = -{_CACHE_KIB}")
    return connection


@contextmanager
def write_transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Hold the write lock within the block. Commit if it succeeds, and roll back otherwise."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield
