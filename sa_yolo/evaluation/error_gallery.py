"""Crops of the worst false negatives, false positives and masks among the detections that `predict` reports."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sa_yolo.core.boxes import compute_areas, compute_pairwise_iou
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import Rings, compute_polygon_bounds
from sa_yolo.drawing.boxes import iterate_box_crops
from sa_yolo.evaluation.masks import iterate_mask_matches
from sa_yolo.evaluation.matching import (
    FALSE_POSITIVE,
    MATCH_IOU,
    find_false_negatives,
    get_ground_truth,
    match_detections,
)
from sa_yolo.evaluation.metrics import Evaluation
from sa_yolo.evaluation.plots import save_grid_with_note

_MAX_CROP_COUNT = 12
_COLUMN_COUNT = 4
_CROP_SIZE = 320


class DetectionError(NamedTuple):
    """A false negative, a false positive, or one side of a mask comparison."""

    severity: tuple[float, ...]  # the highest is shown first
    image: LabelledImage
    box: np.ndarray
    label: int
    caption: str
    polygons: Rings | None


def find_detection_errors(evaluation: Evaluation) -> tuple[list[DetectionError], list[DetectionError]]:
    """Return the false negatives, by ascending best score and descending area, and the false positives, by score."""
    false_negatives: list[DetectionError] = []
    false_positives: list[DetectionError] = []
    for image, detections, reported in zip(evaluation.images, evaluation.detections, evaluation.reported, strict=True):
        targets = get_ground_truth(image)
        target_indices = match_detections(targets, reported)
        false_negatives += _iterate_false_negatives(
            image, targets.select(find_false_negatives(targets, target_indices)), detections
        )
        false_positives += _iterate_false_positives(
            image, reported.select(np.flatnonzero(target_indices == FALSE_POSITIVE)[:_MAX_CROP_COUNT])
        )
    return _sort_by_severity(false_negatives), _sort_by_severity(false_positives)


def find_mask_errors(evaluation: Evaluation) -> list[DetectionError]:
    """Return the true positives with the lowest mask IoU, each as its ground truth followed by its detection."""
    matches = iterate_mask_matches(evaluation.images, evaluation.reported)
    errors = []
    for match in heapq.nsmallest(_MAX_CROP_COUNT // 2, matches, key=lambda match: match.iou):
        box = compute_polygon_bounds(match.true_polygons + match.polygons)
        target = DetectionError((-match.iou,), match.image, box, match.label, "labelled", match.true_polygons)
        caption = f"IoU {match.iou:.2f}, area {match.area_error:+.0%}"
        errors += [target, target._replace(caption=caption, polygons=match.polygons)]
    return errors


def _iterate_false_negatives(
    image: LabelledImage, missed_targets: Instances, detections: Instances
) -> Iterator[DetectionError]:
    areas = compute_areas(missed_targets.boxes).tolist()
    for box, label, area, rings in zip(
        missed_targets.boxes, missed_targets.labels.tolist(), areas, missed_targets.polygons, strict=True
    ):
        is_match = (compute_pairwise_iou(box[None], detections.boxes)[0] >= MATCH_IOU) & (detections.labels == label)
        score = float(detections.scores[is_match].max(initial=0))
        caption = f"best score {score:.2g}" if score else "no match"
        yield DetectionError((-score, area), image, box, label, caption, rings)


def _iterate_false_positives(image: LabelledImage, false_positives: Instances) -> Iterator[DetectionError]:
    targets = image.instances
    scores = false_positives.scores.tolist()
    for box, label, score, rings in zip(
        false_positives.boxes, false_positives.labels.tolist(), scores, false_positives.polygons, strict=True
    ):
        iou = compute_pairwise_iou(box[None], targets.boxes[(targets.labels == label) & ~targets.ignored]).max(
            initial=0
        )
        caption = f"score {score:.2f}"
        if iou >= 0.01:
            caption += f", IoU {iou:.2f}"
        yield DetectionError((score,), image, box, label, caption, rings)


def _sort_by_severity(errors: list[DetectionError]) -> list[DetectionError]:
    """Sort by severity and interleave the classes, so that a class with large boxes does not fill the grid."""
    by_class: dict[int, list[DetectionError]] = {}
    for error in sorted(errors, key=lambda error: error.severity, reverse=True):
        by_class.setdefault(error.label, []).append(error)
    return [error for row in zip_longest(*by_class.values()) for error in row if error]


def plot_detection_errors(path: Path, errors: Sequence[DetectionError], class_names: list[str], note: str = "") -> None:
    """Save a grid with crops of the first `errors`."""
    cells = []
    for _, image, box, label, caption, rings in errors[:_MAX_CROP_COUNT]:
        (crop,) = iterate_box_crops(image.path, (image.width, image.height), box[None], [label], _CROP_SIZE, [rings])
        cells.append((f"{class_names[label]}, {caption}\n{image.path.name}", crop))
    if not cells:
        cells.append(("None at these thresholds", Image.new("RGB", (_CROP_SIZE, 1), "white")))
    save_grid_with_note(path, cells, _COLUMN_COUNT, note)
