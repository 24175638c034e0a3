"""Carry the decisions of `review` and `defects` from the register to the tracks."""

from datetime import datetime, timedelta
from pathlib import Path

from sa_yolo.inspection.register import storage
from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.register.state import DefectState, derive_states
from sa_yolo.inspection.register.update import import_new_decisions
from sa_yolo.monitor.database import write_transaction
from sa_yolo.monitor.register import WatchRegister
from sa_yolo.monitor.state import CameraStore, list_views
from sa_yolo.monitor.tracking.tracks import Track
from sa_yolo.monitor.view_tracking import TRACKS_KEY, read_tracks
from sa_yolo.storage.review_store import STORE_FILE_NAME

# Images from this long before a repair was recorded may still be waiting, as for an hourly `--once`. The limit keeps a
# camera whose clock is wrong from being ignored for good.
_MAX_BACKLOG = timedelta(hours=2)


class DecisionImporter:
    """Reads the register again only after a person has decided something."""

    def __init__(self, register: WatchRegister) -> None:
        self._register = register
        self._revision: object = None

    def import_decisions(self) -> None:
        database = self._register.database
        revision = self._read_revision()
        if revision == self._revision:
            return
        register, states = read_defect_states(self._register.directory)
        with write_transaction(database):
            for camera, view_index in list_views(database, TRACKS_KEY):
                store = CameraStore(database, camera)
                view_tracks = read_tracks(store, view_index)
                if sum(_update_track(track, register, states) for track in view_tracks.tracks):
                    store.write_json(TRACKS_KEY, view_tracks, view_index)
        self._revision = revision

    def _read_revision(self) -> object:
        (event_count,) = self._register.database.execute("SELECT count(*) FROM events WHERE who != ''").fetchone()
        paths = (self._register.directory / f"{STORE_FILE_NAME}{suffix}" for suffix in ("", "-wal"))
        return event_count, list(map(_read_file_revision, paths))


def read_defect_states(directory: Path) -> tuple[Register, dict[str, DefectState]]:
    """Return the register with the review store's latest decisions, and each defect's state. Nothing is written."""
    register = storage.read_register(directory)
    import_new_decisions(register)
    return register, derive_states(register)


def _read_file_revision(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


def _update_track(track: Track, register: Register, states: dict[str, DefectState]) -> bool:
    """Apply the state of the track's defect, and return whether the track changed."""
    state = states.get(register.resolve_defect_id(track.defect_id or ""))
    if state is None:
        return False
    review = state.finding.review
    status = review.status if review.status in ("rejected", "repaired") else None
    if (track.defect_id, track.status) == (state.defect.id, status):
        return False
    if status == "repaired" != track.status:
        track.reset_presence(False)
        track.ignored_period = _compute_ignored_period(state)
    elif status == "rejected":
        track.is_present = True  # so that it stays quiet if it returns unchanged
    track.defect_id, track.status = state.defect.id, status
    return True


def _compute_ignored_period(state: DefectState) -> list[float]:
    repair = next(event.data for event in reversed(state.defect.events) if event.data.get("status") == "repaired")
    if repair["repair_date"]:
        return [0, datetime.fromisoformat(repair["repair_date"]).timestamp()]
    time = datetime.fromisoformat(repair["time"])
    return [(time - _MAX_BACKLOG).timestamp(), time.timestamp()]
