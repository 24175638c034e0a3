"""Mask metrics: COCO's mask AP, and the mask IoU and area error of detected objects.

Polygons go through COCO's own rasterizer, straight to run-length encodings (RLE). So the results equal pycocotools',
and time and memory grow with a mask's perimeter, not with the image's area.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa, get_corners
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygon_bridges import join_rings
from sa_yolo.core.polygons import Rings, compute_polygon_area, compute_polygon_bounds, create_polygon_column
from sa_yolo.evaluation.average_precision import IOU_THRESHOLDS, RECALL_THRESHOLDS
from sa_yolo.evaluation.matching import get_ground_truth, match_detections
from sa_yolo.io.coco_writer import CocoRle


class MaskMatch(NamedTuple):
    """A true positive whose ground truth has a mask."""

    image: LabelledImage
    label: int
    true_polygons: Rings
    polygons: Rings  # no rings for an empty mask
    iou: float
    area_error: float  # signed, as a fraction of the true area


def encode_rle(rings: Rings | None, image: LabelledImage) -> CocoRle:
    """Return the compressed RLE of `rings` in `image`. Without rings, the mask is empty."""
    from faster_coco_eval import mask as coco_mask

    size = [image.height, image.width]
    if rings:  # the rasterizer follows the even-odd rule, under which bridges cancel exactly
        (rle,) = coco_mask.frPyObjects([join_rings(rings).ravel().tolist()], *size)
    else:
        rle = coco_mask.frPyObjects({"size": size, "counts": [image.height * image.width]}, *size)
    return {"size": size, "counts": rle["counts"].decode()}


def get_mask_ground_truth(image: LabelledImage) -> Instances:
    """Return `get_ground_truth(image)` with a polygon in every row. An instance without a mask is an ignored region."""
    targets = get_ground_truth(image)
    polygons = (rings or [get_corners(box)] for box, rings in zip(targets.boxes, targets.polygons, strict=True))
    return replace(targets, polygons=create_polygon_column(polygons), ignored=~targets.has_masks)


def compute_mask_metrics(
    images: Sequence[LabelledImage], detections: Sequence[Instances], reported: Sequence[Instances], class_count: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the mask keys of metrics.json, overall and for each class.

    Args:
        images: The labelled images.
        detections: Each image's detections, for AP.
        reported: Each image's detections that `predict` reports, for the IoU and the area error.
        class_count: The number of classes.
    """
    targets = list(map(get_mask_ground_truth, images))
    counts = np.bincount(np.concatenate([item.labels[~item.ignored] for item in targets]), minlength=class_count)
    average_precisions = np.full((class_count, len(IOU_THRESHOLDS)), np.nan)
    for label in np.flatnonzero(counts).tolist():  # one class at a time, to bound the memory
        average_precisions[label] = _compute_class_ap(images, targets, detections, label)
    rows = [(match.label, match.iou, abs(match.area_error)) for match in iterate_mask_matches(images, reported)]
    match_labels, ious, area_errors = np.reshape(rows, (-1, 3)).T

    def summarize_classes(labels: np.ndarray) -> dict[str, Any]:
        table = average_precisions[labels[counts[labels] > 0]]
        is_selected = np.isin(match_labels, labels)
        return {
            "masks": int(counts[labels].sum()),
            "mask_map50": float(table[:, 0].mean()) if len(table) else None,
            "mask_map50_95": float(table.mean()) if len(table) else None,
            "mask_iou": float(ious[is_selected].mean()) if is_selected.any() else None,
            "area_error": float(np.median(area_errors[is_selected])) if is_selected.any() else None,
        }

    all_labels = np.arange(class_count)
    return summarize_classes(all_labels), list(map(summarize_classes, all_labels[:, None]))


def _compute_class_ap(
    images: Sequence[LabelledImage], targets: Sequence[Instances], detections: Sequence[Instances], label: int
) -> np.ndarray:
    """Return one class's AP at each of IOU_THRESHOLDS. torchmetrics would need a full-image array per mask."""
    from faster_coco_eval import COCO, COCOeval_faster

    target_records: list[dict[str, Any]] = []
    detection_records: list[dict[str, Any]] = []
    max_detections = 1
    for image_id, (image, image_targets, instances) in enumerate(zip(images, targets, detections, strict=True)):
        class_targets = image_targets.select(image_targets.labels == label)
        target_rles = [encode_rle(rings, image) for rings in class_targets.polygons]
        for rle, is_ignored in zip(target_rles, class_targets.ignored.tolist(), strict=True):
            target_records.append({"image_id": image_id, "segmentation": rle, "iscrowd": int(is_ignored)})
        class_detections = instances.select(instances.labels == label)
        max_detections = max(max_detections, len(class_detections))
        # Rasterization dominates the time, and a mask that cannot match is a false positive, as an empty one is.
        can_match = _find_matchable(class_detections, class_targets, target_rles)
        empty_rle = encode_rle(None, image)
        for row, score in enumerate(class_detections.scores.tolist()):
            rle = encode_rle(class_detections.polygons[row], image) if can_match[row] else empty_rle
            detection_records.append({"image_id": image_id, "segmentation": rle, "score": score})

    def build_index(records: list[dict[str, Any]]) -> COCO:
        sizes = [{"id": index, "width": image.width, "height": image.height} for index, image in enumerate(images)]
        annotations = [record | {"id": index, "category_id": 1, "area": 1} for index, record in enumerate(records, 1)]
        return COCO({"images": sizes, "annotations": annotations, "categories": [{"id": 1}]})

    evaluator = COCOeval_faster(build_index(target_records), build_index(detection_records), "segm")
    evaluator.params.maxDets = [max_detections]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.params.iouThrs, evaluator.params.recThrs = IOU_THRESHOLDS, RECALL_THRESHOLDS
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][:, :, 0, 0, 0].mean(1)


def _find_matchable(detections: Instances, targets: Instances, target_rles: list[CocoRle]) -> np.ndarray:
    """Return whether each detection's bounds touch an ignored region, or can cover enough of a ground truth mask."""
    from faster_coco_eval import mask as coco_mask

    if not len(targets):
        return np.zeros(len(detections), bool)

    def compute_pixel_bounds(instances: Instances) -> np.ndarray:
        bounds = [compute_polygon_bounds(rings) if rings else np.zeros(4) for rings in instances.polygons]
        return np.reshape(bounds, (-1, 4)) + np.array([-1, -1, 1, 1])  # with a margin for rasterization

    bounds = compute_pixel_bounds(detections)
    overlaps = compute_pairwise_ioa(bounds, compute_pixel_bounds(targets)) * compute_areas(bounds)[:, None]
    min_overlaps = np.where(targets.ignored, 0, IOU_THRESHOLDS[0] * np.asarray(coco_mask.area(target_rles)))
    return (overlaps > min_overlaps).any(1)


def iterate_mask_matches(images: Sequence[LabelledImage], reported: Sequence[Instances]) -> Iterator[MaskMatch]:
    """Compare the masks of the true positives. They are matched by box, since a match by mask would omit the worst."""
    from faster_coco_eval import mask as coco_mask

    for image, detections in zip(images, reported, strict=True):
        targets = get_ground_truth(image)
        has_masks = targets.has_masks
        for polygons, index in zip(detections.polygons, match_detections(targets, detections), strict=True):
            if index < 0 or not has_masks[index]:
                continue
            rings, true_rings = polygons or [], targets.polygons[index]
            iou = float(coco_mask.iou([encode_rle(rings, image)], [encode_rle(true_rings, image)], [0])[0, 0])
            true_area = compute_polygon_area(true_rings)
            area_error = (compute_polygon_area(rings) - true_area) / max(true_area, 1)
            yield MaskMatch(image, int(targets.labels[index]), true_rings, rings, iou, area_error)
