"""The transactional outbox: an event is stored with its cause, and deleted once every sink has acknowledged it."""

import base64
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sa_yolo.monitor.database import write_transaction
from sa_yolo.monitor.events import AlarmEvent

FILE_SINK_NAME = "file"
_TABLES = (
    "outbox (sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, body TEXT NOT NULL, crop BLOB)",
    "outbox_sinks (sink TEXT PRIMARY KEY)",
    """outbox_deliveries (sink TEXT NOT NULL, sequence INTEGER NOT NULL, rejection_count INTEGER NOT NULL DEFAULT 0,
        is_deferred INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (sequence, sink))""",
)


class OutboxMessage(NamedTuple):
    """An event that one sink has not acknowledged yet."""

    sequence: int
    id: str
    body: str  # the event as JSON
    crop: bytes | None  # JPEG
    rejection_count: int  # how often this sink's receiver has rejected it

    def encode_with_crop(self) -> bytes:
        """Return the JSON body, with the crop in Base64 if there is one."""
        crop = {"crop": base64.b64encode(self.crop).decode()} if self.crop else {}
        return json.dumps(json.loads(self.body) | crop).encode()


def create_outbox_tables(connection: sqlite3.Connection) -> None:
    for table in _TABLES:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    connection.execute("INSERT OR IGNORE INTO outbox_sinks VALUES (?)", (FILE_SINK_NAME,))


def enqueue_event(connection: sqlite3.Connection, event: AlarmEvent, crop: bytes | None = None) -> None:
    """Queue `event` and its JPEG `crop` for every subscribed sink, inside the caller's transaction."""
    cursor = connection.execute(
        "INSERT OR IGNORE INTO outbox (id, body, crop) VALUES (?, ?, ?)", (event.id, event.to_json(), crop)
    )
    if cursor.rowcount:
        connection.execute(
            "INSERT INTO outbox_deliveries (sink, sequence) SELECT sink, ? FROM outbox_sinks", (cursor.lastrowid,)
        )


def subscribe_sinks(connection: sqlite3.Connection, sink_names: Iterable[str]) -> None:
    """Select the sinks of future events. Events that are queued for any other sink stay queued."""
    with write_transaction(connection):
        connection.execute("DELETE FROM outbox_sinks")
        connection.executemany("INSERT INTO outbox_sinks VALUES (?)", [(name,) for name in sink_names])


def iterate_messages(
    connection: sqlite3.Connection, sink_name: str, is_deferred: bool = False
) -> Iterator[OutboxMessage]:
    """Yield the sink's messages, oldest first, including those queued meanwhile. No transaction stays open."""
    sequence = 0
    while row := connection.execute(
        """SELECT sequence, id, body, crop, rejection_count FROM outbox_deliveries JOIN outbox USING (sequence)
        WHERE sink = ? AND is_deferred = ? AND sequence > ? ORDER BY sequence LIMIT 1""",
        (sink_name, is_deferred, sequence),
    ).fetchone():
        sequence = row[0]
        yield OutboxMessage(*row)


def read_last_sequence(connection: sqlite3.Connection) -> int:
    return connection.execute("SELECT coalesce(max(sequence), 0) FROM outbox").fetchone()[0]


def record_delivery(connection: sqlite3.Connection, sink_name: str, sequence: int) -> None:
    with write_transaction(connection):
        connection.execute("DELETE FROM outbox_deliveries WHERE sink = ? AND sequence = ?", (sink_name, sequence))
        connection.execute(
            """DELETE FROM outbox WHERE sequence = :sequence
            AND NOT EXISTS (SELECT 1 FROM outbox_deliveries WHERE sequence = :sequence)""",
            {"sequence": sequence},
        )


def record_rejection(connection: sqlite3.Connection, sink_name: str, sequence: int) -> None:
    connection.execute(
        "UPDATE outbox_deliveries SET rejection_count = rejection_count + 1 WHERE sink = ? AND sequence = ?",
        (sink_name, sequence),
    )


def defer_message(connection: sqlite3.Connection, sink_name: str, sequence: int) -> None:
    """Move a message to the sink's dead-letter queue, so that later messages no longer wait for it."""
    connection.execute(
        "UPDATE outbox_deliveries SET is_deferred = 1 WHERE sink = ? AND sequence = ?", (sink_name, sequence)
    )


def count_pending_messages(connection: sqlite3.Connection) -> dict[str, int]:
    """Return the number of unacknowledged messages of each sink that has any."""
    return dict(connection.execute("SELECT sink, count(*) FROM outbox_deliveries GROUP BY sink"))
