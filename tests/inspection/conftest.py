import json

import pytest

from benchmarks.findings.synthetic_flight import (
    write_flight,
)


@pytest.fixture(scope="session")
def flight(tmp_path_factory):
    """Two flight strips: the directory, the objects' ground-truth locations, and the entries with absolute paths."""
    directory = tmp_path_factory.mktemp("flight")
    ground_truth = write_flight(directory, image_count=8, width=400, stains=14, noise=0.5)
    entries = json.loads((directory / "detections.json").read_text())["images"]
    return directory, ground_truth, [entry | {"path": str(directory / entry["path"])} for entry in entries]
