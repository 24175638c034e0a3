"""A split's ground truth and detections as COCO files, for external evaluators and for studies to read back."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation.masks import encode_rle, get_mask_ground_truth
from sa_yolo.evaluation.matching import get_ground_truth
from sa_yolo.evaluation.metrics import Evaluation
from sa_yolo.io.coco_writer import CocoBox, CocoId, CocoImage, write_coco_annotations, write_coco_results

COCO_RESULTS_FILE = "coco_results.json"
COCO_GROUND_TRUTH_FILE = "coco_ground_truth.json"
COCO_MASK_GROUND_TRUTH_FILE = "coco_mask_ground_truth.json"


def write_coco_files(directory: Path, evaluation: Evaluation, dataset: DetectionDataset, note: str = "") -> None:
    """Write the files. They reuse the dataset's COCO ids, so the results also match the user's annotation file.

    For a model with masks, every record has an RLE segmentation. An object with only a box must be a crowd for mask AP
    but not for box AP, so if there is one, mask AP gets a ground truth file of its own.
    """
    images = evaluation.images
    image_ids = _ensure_unique_ids([image.image_id for image in images])
    category_ids = _assign_category_ids(evaluation)

    def convert_instances(image: LabelledImage, instances: Instances) -> list[CocoBox]:
        columns = (instances.labels, instances.boxes, instances.ignored, instances.scores, instances.polygons)
        boxes = []
        for label, box, is_ignored, score, rings in zip(*(column.tolist() for column in columns), strict=True):
            mask = {"polygons": rings, "rle": encode_rle(rings, image)} if evaluation.has_masks else {}
            boxes.append(CocoBox(category_ids[label], box, is_crowd=is_ignored, score=score, **mask))
        return boxes

    def write_ground_truth(name: str, targets: Iterable[Instances]) -> None:
        coco_images = (
            CocoImage(image_id, dataset.get_image_name(image), image.width, image.height, boxes)
            for image_id, image, boxes in zip(image_ids, images, map(convert_instances, images, targets), strict=True)
        )
        categories = zip(category_ids, evaluation.class_names, strict=True)
        write_coco_annotations(directory / name, coco_images, categories, info={"description": note} if note else {})

    results = zip(image_ids, map(convert_instances, images, evaluation.detections), strict=True)
    write_coco_results(directory / COCO_RESULTS_FILE, results)
    targets = list(map(get_ground_truth, images))
    if evaluation.has_masks:
        mask_targets = list(map(get_mask_ground_truth, images))
        targets = [replace(masked, ignored=item.ignored) for item, masked in zip(targets, mask_targets, strict=True)]
        if 0 < evaluation.metrics["masks"] < evaluation.metrics["boxes"]:
            write_ground_truth(COCO_MASK_GROUND_TRUTH_FILE, mask_targets)
    write_ground_truth(COCO_GROUND_TRUTH_FILE, targets)


def read_coco_detections(directory: Path) -> dict[str, Instances]:
    """Read the detections that `write_coco_files` wrote, keyed by each image's name in its dataset."""
    annotations = json.loads((directory / COCO_GROUND_TRUTH_FILE).read_bytes())
    labels = {category["id"]: label for label, category in enumerate(annotations["categories"])}
    rows: dict[CocoId, list[list[float]]] = {image["id"]: [] for image in annotations["images"]}
    for result in json.loads((directory / COCO_RESULTS_FILE).read_bytes()):
        x, y, width, height = result["bbox"]
        rows[result["image_id"]].append([x, y, x + width, y + height, result["score"], labels[result["category_id"]]])
    return {image["file_name"]: Instances.from_table(rows[image["id"]]) for image in annotations["images"]}


def _assign_category_ids(evaluation: Evaluation) -> list[CocoId]:
    """Return the dataset's id for each class, and an unused integer for a class that the dataset lacks."""
    source_ids = evaluation.images[0].category_ids or {}
    first_unused_id = 1 + max((value for value in source_ids.values() if isinstance(value, int)), default=0)
    return _ensure_unique_ids(
        [source_ids.get(name, first_unused_id + label) for label, name in enumerate(evaluation.class_names)]
    )


def _ensure_unique_ids(ids: list[Any]) -> list[CocoId]:
    """Renumber from 1 if any id is missing, or is repeated because several files were merged."""
    if None in ids or len(set(ids)) < len(ids):
        return list(range(1, len(ids) + 1))
    return ids
