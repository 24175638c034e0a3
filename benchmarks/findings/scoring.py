"""Evaluate a worklist against the `object` ids in its detections.json."""

import itertools
import json
from collections import Counter

from sa_yolo.inspection.survey import Observation
from sa_yolo.inspection.worklist import Worklist


def read_object_ids(worklist: Worklist) -> dict[Observation, int]:
    """Return the ground truth object id of each observation."""
    entries = [entry for path in worklist.survey.files for entry in json.loads(path.read_text())["images"]]
    boxes = {entry["path"]: entry["boxes"] for entry in entries}
    return {
        observation: box["object"]
        for image in worklist.survey.images
        for observation, box in zip(image.observations, boxes[image.source], strict=True)
    }


def list_merged_pairs(worklist: Worklist) -> list[tuple[Observation, Observation]]:
    return [pair for finding in worklist.findings for pair in itertools.combinations(finding.observations, 2)]


def compute_pair_metrics(worklist: Worklist, object_ids: dict[Observation, int]) -> dict[str, float | None]:
    """Return pairwise precision and recall of defect observations. A pair counts if either is in `object_ids`."""
    merged = [
        (first, second) for first, second in list_merged_pairs(worklist) if first in object_ids or second in object_ids
    ]
    correct_count = sum(object_ids.get(first) == object_ids.get(second) for first, second in merged)
    counts = Counter(object_id for observation, object_id in object_ids.items() if not observation.is_equipment)
    true_pair_count = sum(count * (count - 1) // 2 for count in counts.values())
    return {
        "sightings": counts.total(),
        "true_pairs": true_pair_count,
        "merged_pairs": len(merged),
        "precision": correct_count / len(merged) if merged else None,
        "recall": correct_count / true_pair_count if true_pair_count else None,
    }
