"""Load a labelled dataset for review, and rank likely label errors by disagreement with a model."""

import logging
from pathlib import Path

import numpy as np

from sa_yolo.core.boxes import compute_pairwise_ioa, compute_pairwise_iou
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.polygons import serialize_polygons
from sa_yolo.data.detection_dataset import DetectionDataset, summarize_problems
from sa_yolo.data.formats import segmented
from sa_yolo.inference import records
from sa_yolo.inference.runtimes import compute_model_hash
from sa_yolo.inference.sources import FileInput
from sa_yolo.predict import journal
from sa_yolo.predict.job import PredictionJob
from sa_yolo.predict.resume import compute_inputs_digest
from sa_yolo.predict.settings import PredictionSettings
from sa_yolo.review.dataset import BoxProposal, ReviewDataset, ReviewImage
from sa_yolo.review.results import load_prediction_results
from sa_yolo.storage.review_records import ImageKey

MATCH_IOU = 0.5
MIN_OVERLAP_IOU = 0.1
# False negatives are far more common than spurious labels, so undetected labels rank last.
_UNDETECTED_LABEL_PRIORITY = 0.1
_LOCALIZATION_ERROR_WEIGHT = 0.5  # multiplies the score: a loose box harms less than a missing or wrong label

_logger = logging.getLogger(__name__)


def load_labelled_dataset(dataset: DetectionDataset, directory: Path, model: Path | None) -> ReviewDataset:
    """Convert `dataset` for review. Without a `model`, no label gets a priority."""
    detections = _predict_with_cache(dataset, directory, model) if model else {}
    polygon_records = segmented.read_records(dataset.origin) if segmented.is_segment_directory(dataset.origin) else {}
    review_images = []
    for image in dataset.images:
        name = dataset.get_image_name(image)
        labels = _get_label_proposals(image, dataset.class_names, polygon_records.get(name))
        if image.path in detections:
            known_detections = [box for box in detections[image.path] if box.class_name in dataset.class_names]
            labels = find_label_errors(labels, _drop_ignored_detections(known_detections, image))
        review_images.append(ReviewImage(ImageKey(name), image.path, image.width, image.height, labels))
    return ReviewDataset(
        "labels", directory, review_images, dataset.class_names, warnings=summarize_problems(dataset.problems)
    )


def find_label_errors(labels: list[BoxProposal], detections: list[BoxProposal]) -> list[BoxProposal]:
    """Compare one image's labels with a model's detections.

    Args:
        labels: The ground-truth boxes.
        detections: The model's findings and near misses.

    Returns:
        Every label, with a priority and a reason where the model disagrees, and then the findings that have no label.
    """
    ious = compute_pairwise_iou(_stack_boxes(labels), _stack_boxes(detections))
    is_same_class = np.array([[label.class_name == box.class_name for box in detections] for label in labels], bool)
    is_same_class = is_same_class.reshape(ious.shape)
    is_match = is_same_class & (ious >= MATCH_IOU)
    is_unmatched = ~is_match.any(0) & np.array([box.origin == "finding" for box in detections], bool)
    is_conflict = np.where(is_same_class, ious >= MIN_OVERLAP_IOU, ious >= MATCH_IOU)

    proposals = []
    for row, label in enumerate(labels):
        conflicting_detections = [detections[column] for column in np.flatnonzero(is_conflict[row] & is_unmatched)]
        if is_match[row].any():
            proposals.append(label)
        elif conflicting_detections:
            proposals.append(_flag_conflict(label, max(conflicting_detections, key=lambda box: box.score or 0)))
        else:
            proposals.append(
                label._replace(priority=_UNDETECTED_LABEL_PRIORITY, reason="The model does not find this label.")
            )
    for column in np.flatnonzero(is_unmatched & ~is_conflict.any(0)):
        box = detections[column]
        proposals.append(box._replace(priority=box.score, reason="The model finds this, and it has no label."))
    return proposals


def _flag_conflict(label: BoxProposal, detection: BoxProposal) -> BoxProposal:
    score = detection.score or 0
    if detection.class_name == label.class_name:
        return label._replace(
            priority=_LOCALIZATION_ERROR_WEIGHT * score, reason="The model draws this box differently."
        )
    return label._replace(priority=score, reason=f"The model takes this for {detection.class_name} ({score:.2f}).")


def _stack_boxes(proposals: list[BoxProposal]) -> np.ndarray:
    return np.array([box.xyxy for box in proposals], float).reshape(-1, 4)


def _get_label_proposals(
    image: LabelledImage, class_names: list[str], record: segmented.PolygonRecord | None
) -> list[BoxProposal]:
    """`record` has the polygons that `sa-yolo segment` added to the image."""
    instances = image.instances.select(~image.instances.ignored)
    pairs = zip(instances.labels, instances.boxes.tolist(), strict=True)
    proposals = [BoxProposal(class_names[label], tuple(xyxy), "label") for label, xyxy in pairs]
    for index in np.flatnonzero(instances.has_masks):
        proposals[index] = proposals[index]._replace(
            polygons=serialize_polygons(instances.polygons[index]),
            polygons_made_by="model" if record and record.find_polygons(proposals[index].xyxy) else "person",
        )
    return proposals


def _drop_ignored_detections(detections: list[BoxProposal], image: LabelledImage) -> list[BoxProposal]:
    ioas = compute_pairwise_ioa(_stack_boxes(detections), image.instances.boxes[image.instances.ignored])
    return [box for box, box_ioas in zip(detections, ioas, strict=True) if not (box_ioas > MATCH_IOU).any()]


def _predict_with_cache(
    dataset: DetectionDataset, directory: Path, model: Path
) -> dict[Path | None, list[BoxProposal]]:
    """Return each image's detections. They are cached in `directory`, keyed by the model's and the inputs' hashes."""
    if not model.exists():
        raise UserError(f"--model {model} does not exist. Give a checkpoint or an export.")
    paths = [str(image.path) for image in dataset.images]
    output_directory = (
        directory
        / f"model-{compute_model_hash(model)[:8]}-{compute_inputs_digest([FileInput(path) for path in paths])[:8]}"
    )
    if not (output_directory / records.JSON_FILE).exists() or (output_directory / journal.FILE_NAME).exists():
        _logger.info("Running %s on %s images.", model, f"{len(paths):,}")
        PredictionJob(model, paths, PredictionSettings(out=output_directory, findings=False, pictures=False)).execute()
    results = load_prediction_results(output_directory)
    if not set(results.class_names) & set(dataset.class_names):
        raise UserError(
            f"--model {model} has the classes {results.class_names}, and {dataset.display_name} has none of them. "
            "Give a model that was trained on these classes."
        )
    detections_by_file = {
        result_image.file.resolve(): result_image.proposals for result_image in results.images if result_image.file
    }
    return {
        image.path: detections_by_file[image.path.resolve()]
        for image in dataset.images
        if image.path.resolve() in detections_by_file
    }
