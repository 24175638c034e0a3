"""COCO average precision (AP). Every reported box AP and mAP comes from torchmetrics."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.evaluation.matching import match_split

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}  # COCO's area ranges, in pixels
_MAX_CHUNK_DETECTIONS = 100_000


def compute_precision_table(
    ground_truths: Sequence[Instances], detections: Sequence[Instances], class_count: int
) -> np.ndarray:
    """Compute COCO's interpolated precision.

    Args:
        ground_truths: Each image's ground truth, including ignored regions.
        detections: Each image's detections.
        class_count: The number of classes.

    Returns:
        (IoU thresholds, recall thresholds, classes, 1 + area ranges), with NaN where there is no ground truth.
        Index 0 of the last axis covers all areas.
    """
    table = np.full((len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS), class_count, 1 + len(AREA_RANGES)), -1.0)
    counts = np.bincount(np.concatenate([instances.labels for instances in detections]), minlength=class_count)
    # The evaluator keeps a dict for each detection, so classes are evaluated in chunks to bound the memory.
    chunk_indices = np.cumsum(counts) // _MAX_CHUNK_DETECTIONS
    for chunk_index in np.unique(chunk_indices):
        is_in_chunk = chunk_indices == chunk_index
        chunk_targets = [targets.select(is_in_chunk[targets.labels]) for targets in ground_truths]
        chunk_detections = [instances.select(is_in_chunk[instances.labels]) for instances in detections]
        if any(map(len, chunk_targets)):
            labels, precisions = _run_torchmetrics(chunk_targets, chunk_detections)
            table[:, :, labels] = precisions
    return np.where(table < 0, np.nan, table)


def _run_torchmetrics(
    ground_truths: Sequence[Instances], detections: Sequence[Instances]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels that occur, and their slice of the precision table."""
    import torch
    from torchmetrics.detection import MeanAveragePrecision

    metric = MeanAveragePrecision(
        # The default thresholds are float32, which moves some recalls across a step relative to COCO.
        iou_thresholds=IOU_THRESHOLDS.tolist(),
        rec_thresholds=RECALL_THRESHOLDS.tolist(),
        max_detection_thresholds=[1, 10, max(MAX_DETECTIONS, *map(len, detections))],  # tiling can exceed the default
        backend="faster_coco_eval",  # pycocotools returns -1 for any limit other than 100
        extended_summary=True,
        sync_on_compute=False,
    )
    metric.warn_on_many_detections = False

    def to_tensors(instances: Instances) -> dict[str, torch.Tensor]:
        return {"boxes": torch.tensor(instances.boxes, dtype=torch.float64), "labels": torch.tensor(instances.labels)}

    metric.update(
        [to_tensors(instances) | {"scores": torch.tensor(instances.scores)} for instances in detections],
        [
            to_tensors(targets) | {"iscrowd": torch.tensor(targets.ignored, dtype=torch.int64)}
            for targets in ground_truths
        ],
    )
    result = metric.compute()
    labels = result["classes"].reshape(-1).numpy()  # a single class is returned as a scalar
    return labels, result["precision"][..., -1].numpy()


def draw_bootstrap_counts(image_count: int, resample_count: int) -> np.ndarray:
    """Return the (resamples, images) draw counts of a bootstrap with a fixed seed."""
    return np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), resample_count)


def compute_bootstrap_map50(
    images: Sequence[LabelledImage], detections: Sequence[Instances], draw_counts: np.ndarray
) -> np.ndarray:
    """Return the mAP50 of each bootstrap resample, for a confidence interval.

    Detections are matched once and weighted by their image's draw count. torchmetrics accepts no weights, and would
    repeat the matching for each resample. A test checks that both give the same value.

    Args:
        images: The labelled images.
        detections: Each image's detections, by descending score.
        draw_counts: (resamples, images), the number of times that each image is drawn.

    Returns:
        (resamples,), with NaN for a resample that has no ground truth box.
    """
    matches = match_split(images, detections)
    ap_sums = np.zeros(len(draw_counts))
    class_counts = np.zeros(len(draw_counts))
    for label in np.unique(matches.true_labels):
        order = np.flatnonzero(matches.labels == label)
        order = order[np.argsort(-matches.scores[order], kind="stable")]
        target_image_indices = matches.true_image_indices[matches.true_labels == label]
        for row, counts in enumerate(draw_counts):
            target_count = counts[target_image_indices].sum()
            if target_count:
                weights = counts[matches.image_indices[order]]
                true_positives = np.cumsum(weights * matches.is_true_positive[order])
                precision = np.append(true_positives / np.maximum(np.cumsum(weights), 1), 0)
                envelope = np.maximum.accumulate(precision[::-1])[::-1]
                ap_sums[row] += envelope[np.searchsorted(true_positives / target_count, RECALL_THRESHOLDS)].mean()
                class_counts[row] += 1
    return ap_sums / np.where(class_counts, class_counts, np.nan)
