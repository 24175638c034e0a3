"""Parse the records that the real W&B client wrote offline."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

_BLOCK, _HEADER = 32768, 7


def build_offline_environment(home):
    return {"HOME": str(home), "NETRC": str(home / "none"), "WANDB_API_KEY": "", "WANDB_BASE_URL": "http://127.0.0.1:9"}


def _parse_records(data):
    """LevelDB's log format: records split into fragments that never cross a block boundary."""
    from wandb.proto.wandb_internal_pb2 import Record

    offset, fragments = _HEADER, b""
    while offset + _HEADER <= len(data):
        if (left := -offset % _BLOCK) and left < _HEADER:
            offset += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        fragments, offset = fragments + data[offset + _HEADER : offset + _HEADER + length], offset + _HEADER + length
        if kind in (1, 4):  # a complete record, or the last fragment
            yield Record.FromString(fragments)
            fragments = b""


def read_sessions(directory):
    """Return one entry for each time that a run was opened in this directory, in order."""
    sessions = []
    for path in sorted(Path(directory).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = list(_parse_records(path.read_bytes()))

        def select_records(kind, records=records):
            return [getattr(record, kind) for record in records if record.WhichOneof("record_type") == kind]

        def parse_values(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        history = [parse_values(record.item) for record in select_records("history")]
        sessions.append(
            SimpleNamespace(
                run=select_records("run")[0],
                config=parse_values(item for record in select_records("config") for item in record.update),
                history=history,
                keys={key.partition(".")[0] for row in history for key in row},
                artifacts=select_records("artifact"),
                exit_code=select_records("exit")[0].exit_code,
                files=path.parent / "files",
            )
        )
    return sessions


def list_dashboard_keys(view):
    import yaml

    from sa_yolo.cli.dashboard import DEFAULT_LAYOUT_PATH

    sections = yaml.safe_load(DEFAULT_LAYOUT_PATH.read_text())[view]["sections"].values()
    entries = [entry for section in sections for panels in section.values() for entry in panels]
    return {key for entry in entries for key in (entry if isinstance(entry, list) else [entry])}
