"""A bare register, and loopback receivers, for the tests of sources and sinks."""

import json
import socket
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path

from sa_yolo.monitor.config import WatchConfig
from sa_yolo.monitor.outbox import create_outbox_tables
from sa_yolo.monitor.sources.cursors import create_cursor_tables
from tests.loopback import MockHandler, serve_http
from tests.support import ROOT


def create_config(*cameras, once=True, **settings):
    """Return a configuration whose output directory has a register with the tables of the sources and the outbox."""
    out = Path("out").absolute()
    out.mkdir(exist_ok=True)
    with closing(sqlite3.connect(out / "register.sqlite", isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        create_outbox_tables(connection)
        create_cursor_tables(connection)
    return WatchConfig(Path("model.onnx"), out, cameras, once, **settings)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.01)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_events(directory="out"):
    return [json.loads(line) for line in Path(directory, "events.jsonl").read_text().splitlines()]


def read_manual_example(language):
    """Return the first code block of docs/watch.md in `language`."""
    return (ROOT / "docs/watch.md").read_text("utf-8").partition(f"```{language}\n")[2].partition("```")[0]


@contextmanager
def serve_webhook(get_status=lambda event: 204):
    """Yield a receiver with `requests`, the headers and body of each request, and the `accepted` events."""

    class WebhookHandler(MockHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.server.requests.append((self.headers, body))
            status = self.server.get_status(json.loads(body))
            if status is None:  # close the connection without a response
                return
            if status < 300:
                self.server.accepted.append(json.loads(body))
            self.send_content(b"", status, {"Location": "/elsewhere"})

    with serve_http(WebhookHandler) as server:
        server.requests, server.accepted, server.get_status = [], [], get_status
        yield server
