"""Delete the evidence of defects that were closed long ago. Their rows stay, so their ids and history remain."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from sa_yolo.inspection.register.pictures import get_view_name
from sa_yolo.inspection.register.state import DefectState
from sa_yolo.monitor.database import write_transaction
from sa_yolo.monitor.decisions import read_defect_states
from sa_yolo.monitor.evidence import IMAGES_DIRECTORY
from sa_yolo.monitor.register import WatchRegister
from sa_yolo.storage.review_store import read_decisions

# The names that `EvidenceRecorder` gives a file, and that `open_atomic` gives it while it is written.
_EVIDENCE_NAME = re.compile(r"\.?\d{8}T\d{6}Z-[0-9a-f]{8}\.jpg(\.[0-9a-f]{8}\.partial)?")


def apply_retention(register: WatchRegister, retention_days: float, now: datetime) -> None:
    """Keep an image while any of its defects is open or was closed within `retention_days`, or if it was checked."""
    directory, database = register.directory, register.database
    stored, states = read_defect_states(directory)
    retained_ids = {
        image_id
        for state in states.values()
        if not state.finding.review.is_closed
        or (now - datetime.fromisoformat(state.finding.review.time)) / timedelta(days=1) <= retention_days
        for image_id in _iterate_image_ids(state)
    }
    checked_keys = {key for key, review in read_decisions(directory).items() if review.is_checked}  # training data
    retained_paths = set()
    with write_transaction(database):
        for image in stored.current.images:
            if image.id in retained_ids or image.key in checked_keys:
                retained_paths.add(directory / image.recorded_path)
            elif image.file:
                database.execute("DELETE FROM evidence WHERE image = ?", (image.id,))
                database.execute("DELETE FROM pictures WHERE name = ?", (get_view_name(image),))
    for path in directory.glob(f"{IMAGES_DIRECTORY}/*/*"):
        if _EVIDENCE_NAME.fullmatch(path.name) and path not in retained_paths:
            path.unlink()


def _iterate_image_ids(state: DefectState) -> Iterator[str]:
    yield from (image_id for _, image_id in state.defect.image_keys)
    yield from (event.data["image"] for event in state.defect.events if event.kind == "change")
