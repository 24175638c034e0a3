"""Verify that an export's detections match its checkpoint's."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS, compute_areas, compute_pairwise_iou, drop_duplicates
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import convert_to_geometry
from sa_yolo.core.progress import track_progress
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.synthetic import get_cached_scenes
from sa_yolo.evaluation.average_precision import compute_bootstrap_map50, draw_bootstrap_counts
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE, evaluate_detections
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.export.end_to_end.client import EndToEndClient
from sa_yolo.inference.predictor import Predictor
from sa_yolo.inference.runtimes import Runtime, open_runtime
from sa_yolo.io.images import decode_image
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.torch_inference.runtime import TorchRuntime

_COMPARED_PER_IMAGE = 20
_COMPARED_METRICS = ("map50", "map50_95", "mask_map50", "mask_map50_95")
_MATCH_IOU = 0.6
_RESAMPLE_COUNT = 400
_SYNTHETIC_SCENE_COUNT = 8
_MAX_END_TO_END_IMAGE_COUNT = 32  # each is decoded at full resolution

_logger = logging.getLogger(__name__)


class ExportTolerance(NamedTuple):
    """The limits of verification. The field names are keys of the report."""

    map50: float  # the maximum drop in mAP50
    agreement: float  # the minimum fraction of detections that both models have
    score: float  # the maximum score difference between matching detections
    mask_iou: float  # the minimum IoU of the masks of matching detections


TOLERANCES = {"float32": ExportTolerance(0.005, 0.95, 0.05, 0.9), "int8": ExportTolerance(0.015, 0.8, 0.2, 0.8)}


def verify_export(
    checkpoint: Checkpoint, path: Path, dataset: DetectionDataset | None, tolerance: ExportTolerance
) -> dict[str, Any]:
    """Return the verification report of the export at `path`. Its `failures` list the exceeded tolerances."""
    images = dataset.splits["val"] if dataset else read_dataset(get_cached_scenes(_SYNTHETIC_SCENE_COUNT)).images
    # Synthetic scenes show none of the model's classes, so its top detections are compared at any score.
    min_score = MIN_EVALUATION_SCORE if dataset else 0.0
    runtime = open_runtime(path)
    reference = TorchRuntime(checkpoint.load_model(), checkpoint.metadata, "cpu", exact=True)
    original = detect_images(reference, images, min_score, description="Running the checkpoint").detections
    exported = detect_images(runtime, images, min_score, description="Running the export").detections

    agreement, failures = _compare_detections(original, exported, tolerance, checkpoint.metadata.has_masks)
    report = {
        "runtime": runtime.description,
        "checked_on": f"{len(images)} {'val photos' if dataset else 'synthetic scenes'}",
        "tolerance": tolerance._asdict(),
        **agreement,
    }
    if runtime.metadata.export.get("end_to_end"):
        expected, actual = _run_end_to_end(runtime, path, images[:_MAX_END_TO_END_IMAGE_COUNT], min_score)
        report["end_to_end"], causes = _compare_detections(expected, actual, tolerance, checkpoint.metadata.has_masks)
        failures += [f"in the end-to-end graph, {cause}" for cause in causes]
    if dataset:
        _logger.info("Comparing the mAP of the export and the checkpoint.")
        accuracy = compare_accuracy(images, original, exported, checkpoint.metadata.class_names)
        min_loss = accuracy["map50_loss_interval"][0]
        if min_loss > tolerance.map50:
            allowed = 100 * tolerance.map50
            failures.append(f"it loses at least {100 * min_loss:.1f} points of mAP50, and may lose {allowed:g}")
        report |= accuracy
    return report | {"failures": failures}


def _run_end_to_end(
    runtime: Runtime, path: Path, images: Sequence[LabelledImage], min_score: float
) -> tuple[list[Instances], list[Instances]]:
    """Return the detections of `predict`'s steps around the export's network, and those of the whole graph."""
    client = EndToEndClient(path, min_score)
    predictor = Predictor.from_metadata(runtime.engine, runtime.metadata, 1, min_score)
    expected: list[Instances] = []
    actual = []
    for image in track_progress(images, "Running the end-to-end graph"):
        # With an odd width the image is never halved, which the graph and `predict` on an array round differently.
        width = image.width - 1 + image.width % 2
        pixels = decode_image(image.path)[:, :width].copy()
        letterbox = runtime.metadata.create_letterbox(width, image.height)
        expected += map(drop_duplicates, predictor([predictor.prepare_array(letterbox, pixels)]))
        actual.append(client.detect_objects(pixels))
    return expected, actual


def _compare_detections(
    expected: Sequence[Instances], actual: Sequence[Instances], tolerance: ExportTolerance, has_masks: bool
) -> tuple[dict[str, float], list[str]]:
    """Return the report's measures of agreement, and a description of each that exceeds `tolerance`."""
    matched_fraction = compute_agreement(expected, actual, tolerance.score)
    measures = {"agreement": matched_fraction}
    failures = []
    has_lost_all_detections = any(map(len, expected)) and not any(map(len, actual))
    if not matched_fraction >= tolerance.agreement or has_lost_all_detections:
        failures.append(f"only {matched_fraction:.1%} of the detections agree, and {tolerance.agreement:.0%} must")
    if has_masks:
        measures["mask_iou"] = mask_iou = compute_mask_agreement(expected, actual)
        if not mask_iou >= tolerance.mask_iou:
            failures.append(f"the masks have an IoU of only {mask_iou:.2f}, and require {tolerance.mask_iou:g}")
    return measures, failures


def compute_mask_agreement(first: Sequence[Instances], second: Sequence[Instances]) -> float:
    """Return the IoU of the masks of each top detection in `first` and its best box match in `second`.

    Intersections and unions are pooled, as score-weighted fractions of their boxes, so that a sliver counts little.
    """
    intersection = union = 0.0
    for detections, others in zip(first, second, strict=True):
        top_detections = _select_top(detections)
        ious = compute_pairwise_iou(top_detections.boxes, others.boxes) * (
            top_detections.labels[:, None] == others.labels
        )
        for index in np.flatnonzero(ious.max(1, initial=0) >= _MATCH_IOU):
            region = convert_to_geometry(top_detections.polygons[index] or [])
            other_region = convert_to_geometry(others.polygons[ious[index].argmax()] or [])
            weight = float(top_detections.scores[index] / compute_areas(top_detections.boxes[index]))
            intersection += weight * region.intersection(other_region).area
            union += weight * region.union(other_region).area
    return intersection / union if union else 1.0


def _select_top(detections: Instances) -> Instances:
    return detections.select(np.arange(min(len(detections), _COMPARED_PER_IMAGE)))


def compute_agreement(first: Sequence[Instances], second: Sequence[Instances], score_tolerance: float) -> float:
    """Return the score-weighted fraction of top detections that the other side also has, for the worse side."""
    return min(
        _compute_matched_fraction(first, second, score_tolerance),
        _compute_matched_fraction(second, first, score_tolerance),
    )


def _compute_matched_fraction(
    queries: Sequence[Instances], references: Sequence[Instances], score_tolerance: float
) -> float:
    matched_score = 0.0
    total_score = 0.0
    for detections, reference in zip(queries, references, strict=True):
        top_detections = _select_top(detections)
        is_match = compute_pairwise_iou(top_detections.boxes, reference.boxes) >= _MATCH_IOU
        is_match &= top_detections.labels[:, None] == reference.labels
        is_match &= np.abs(top_detections.scores[:, None] - reference.scores) <= score_tolerance
        # If the other list is full, which near-ties with its last score were truncated is arbitrary.
        cutoff_score = reference.scores[-1] if len(reference) >= MAX_DETECTIONS else np.inf
        is_tied = np.abs(top_detections.scores - cutoff_score) <= 0.1 * top_detections.scores
        matched_score += float(top_detections.scores[is_match.any(1) | is_tied].sum())
        total_score += float(top_detections.scores.sum())
    return matched_score / total_score if total_score else 1.0


def compare_accuracy(
    images: Sequence[LabelledImage],
    original: Sequence[Instances],
    exported: Sequence[Instances],
    class_names: list[str],
) -> dict[str, Any]:
    """Return both models' mAP, and the 90% bootstrap confidence interval of the drop in mAP50."""
    sides = {"checkpoint": original, "export": exported}
    metrics = {side: evaluate_detections(images, detections, class_names).metrics for side, detections in sides.items()}

    def pair_metrics(rows: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in _COMPARED_METRICS if all(key in row for row in rows.values())]
        return {key: {side: row[key] for side, row in rows.items()} for key in keys}

    draw_counts = draw_bootstrap_counts(len(images), _RESAMPLE_COUNT)
    losses = compute_bootstrap_map50(images, original, draw_counts) - compute_bootstrap_map50(
        images, exported, draw_counts
    )
    return pair_metrics(metrics) | {
        "map50_loss_interval": np.nanpercentile(losses, (5, 95)).tolist(),
        "per_class": {
            name: pair_metrics({side: metrics[side]["per_class"][name] for side in sides}) for name in class_names
        },
    }
