"""Write an evaluation's outputs: metrics.json, the COCO files and the plots."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS, compute_pairwise_iou
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation import plots
from sa_yolo.evaluation.coco_files import (
    COCO_GROUND_TRUTH_FILE,
    COCO_MASK_GROUND_TRUTH_FILE,
    COCO_RESULTS_FILE,
    write_coco_files,
)
from sa_yolo.evaluation.error_gallery import find_detection_errors, find_mask_errors, plot_detection_errors
from sa_yolo.evaluation.intervals import compute_threshold_metrics
from sa_yolo.evaluation.metrics import Evaluation
from sa_yolo.evaluation.scores import FORMAT_VERSION, LEAKAGE_NOTE, METRICS_FILE, Scores
from sa_yolo.inference.tiling import compute_tile_windows
from sa_yolo.io.files import write_json

_PLOTS = {
    "pr_curves.png": plots.plot_precision_recall,
    "confusion_matrix.png": plots.plot_confusion_matrix,
    "samples.png": plots.plot_samples,
}
_ERROR_GALLERIES = ("misses.png", "false_alarms.png")
_MASK_GALLERY = "worst_masks.png"


class EvaluationContext(NamedTuple):
    """The conditions of an evaluation. The field names are keys of metrics.json."""

    split: str
    fps: float
    device: str
    numeric_precision: str
    image_size: int
    batch_size: int
    leaked_images: int  # evaluated images that are affected by data leakage
    synthetic: bool = False
    tile_size: int | None = None
    left_out_images: int = 0  # images that were excluded because of data leakage
    keep_leaks: bool = False
    max_detections: int = MAX_DETECTIONS


def write_scores(
    directory: Path, evaluation: Evaluation, dataset: DetectionDataset, context: EvaluationContext
) -> Scores:
    """Write all output files of `validate` and `test`. The result's `str` is what those commands print."""
    note = _get_leakage_note(context.keep_leaks)
    write_plots(directory, context.split, evaluation, context.keep_leaks)
    for name, errors in zip(_ERROR_GALLERIES, find_detection_errors(evaluation), strict=True):
        plot_detection_errors(directory / f"{context.split}_{name}", errors, evaluation.class_names, note)
    if evaluation.metrics.get("masks"):
        path = directory / f"{context.split}_{_MASK_GALLERY}"
        plot_detection_errors(path, find_mask_errors(evaluation), evaluation.class_names, note)
    write_coco_files(directory, evaluation, dataset, note)
    scores = Scores(
        folder=directory,
        format_version=FORMAT_VERSION,
        alarms=compute_threshold_metrics(evaluation),
        capped_images=count_capped_images(evaluation, context.max_detections, context.tile_size),
        **evaluation.metrics,
        **context._asdict(),
    )
    write_json(directory / METRICS_FILE, scores.as_dict(), indent=2)
    return scores


def write_plots(directory: Path, split: str, evaluation: Evaluation, keep_leaks: bool = False) -> None:
    """Write the plots that a training run also has."""
    for name, plot in zip(list_plot_files(split), _PLOTS.values(), strict=True):
        plot(directory / name, evaluation, _get_leakage_note(keep_leaks))


def list_evaluation_files(split: str) -> list[str]:
    """Return the names of the files that `write_scores` may write."""
    return [
        METRICS_FILE,
        COCO_RESULTS_FILE,
        COCO_GROUND_TRUTH_FILE,
        COCO_MASK_GROUND_TRUTH_FILE,
        *list_plot_files(split),
        *(f"{split}_{name}" for name in (*_ERROR_GALLERIES, _MASK_GALLERY)),
    ]


def list_plot_files(split: str) -> list[str]:
    """Return the names of the files that `write_plots` writes."""
    return [f"{split}_{name}" for name in _PLOTS]


def count_capped_images(evaluation: Evaluation, max_detections: int, tile_size: int | None) -> int:
    """Count the images in which `max_detections` may have caused a false negative.

    Low-confidence detections often fill the limit, and truncating them loses nothing. An image counts if one of its
    tiles reaches the limit with boxes above the lowest threshold, or has more ground truth boxes than the limit.
    """
    lowest_threshold = evaluation.thresholds.min()
    capped_count = 0
    for image, detections in zip(evaluation.images, evaluation.detections, strict=True):
        if len(detections) < max_detections:
            continue
        windows = compute_tile_windows(image.width, image.height, tile_size or max(image.width, image.height))
        confident_boxes = detections.boxes[detections.scores >= lowest_threshold]
        target_boxes = image.instances.boxes[~image.instances.ignored]
        if (
            _count_max_per_window(confident_boxes, windows) >= max_detections
            or _count_max_per_window(target_boxes, windows) > max_detections
        ):
            capped_count += 1
    return capped_count


def _count_max_per_window(boxes: np.ndarray, windows: np.ndarray) -> int:
    return max(int(np.count_nonzero(compute_pairwise_iou(window[None], boxes))) for window in windows)


def _get_leakage_note(keep_leaks: bool) -> str:
    return LEAKAGE_NOTE.capitalize() if keep_leaks else ""
