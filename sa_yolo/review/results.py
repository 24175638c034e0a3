"""Load an output directory of `predict` for review."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inspection.input_files import find_unchanged_file
from sa_yolo.inspection.register import cameras, migration, storage
from sa_yolo.inspection.survey_reader import is_run_at_path
from sa_yolo.reports.builder import refresh_report
from sa_yolo.review.dataset import BoxProposal, ReviewDataset, ReviewImage
from sa_yolo.review.defects import DefectIndex
from sa_yolo.storage.review_records import BoxOrigin, ImageKey
from sa_yolo.storage.review_store import read_decisions


def load_prediction_results(directory: Path, report_directory: Path | None = None) -> ReviewDataset:
    """Load detections.json. Only one observation of each defect gets a triage priority; equipment gets none.

    Args:
        directory: An output directory of `predict` or `watch`.
        report_directory: The report of these results. By default it is in `directory`.
    """
    report_directory = report_directory or directory
    path = directory / records.JSON_FILE
    revision = cameras.read_evidence_revision(directory) if cameras.is_watch_directory(directory) else None
    if revision is not None:
        content = cameras.read_evidence(directory)
        refresh_report(report_directory)  # it tells which boxes show the same defect
    else:
        content = records.read_detections(path)
    settings = content["settings"]
    non_defect_classes = {*content["equipment"], *settings.get("ignore", ())}
    try:
        sources = {entry["path"] for entry in content["images"]}
        file_by_source = {source: records.resolve_input_path(path, content["paths_from"], source) for source in sources}
        images = [_parse_image(entry, file_by_source[entry["path"]], non_defect_classes) for entry in content["images"]]
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{path} is not a file that `sa-yolo predict` wrote, or is corrupt.") from None
    if not images and revision is None:  # the cameras of `watch` are shown even without evidence
        raise UserError(f"{path} lists no image, so there is nothing to review.")
    working_directory = directory.resolve() / (content["paths_from"] or "")
    for image in images:
        image.recorded_path = Path(os.path.normpath(working_directory / image.key.source.replace("\\", "/")))
    _exclude_repeated_views(images, report_directory, directory, is_report_current=revision is not None)
    detected_classes = sorted({box.class_name for image in images for box in image.proposals})
    class_names = list(dict.fromkeys([*content["classes"], *settings.get("thresholds", ()), *detected_classes]))
    dataset = ReviewDataset("results", directory, images, class_names, settings.get("thresholds", {}))
    dataset.report_directory, dataset.evidence_revision = report_directory, revision
    return dataset


def load_updated_evidence(dataset: ReviewDataset) -> ReviewDataset | None:
    """Load `dataset` again if `watch` has added evidence to it, and otherwise return None."""
    revision = dataset.evidence_revision
    if revision is None or revision == cameras.read_evidence_revision(dataset.directory):
        return None
    return load_prediction_results(dataset.directory, dataset.report_directory)


def find_report_results(report_directory: Path) -> Path:
    """Return the output directory of `predict` that a report in another directory was built from."""
    if watch_directory := cameras.find_watch_directory(report_directory):
        return watch_directory
    if storage.has_register(report_directory):
        runs = storage.read_register(report_directory).current.runs
        if len(runs) == 1 and runs[0].path.name == records.JSON_FILE and is_run_at_path(runs[0]):
            return runs[0].path.parent
    raise UserError(
        f"{report_directory} is a report of several runs, of an earlier release, or of results that have been moved. "
        "Give an output directory of `predict`."
    )


def identify_older_results(images: list[ReviewImage], report_directory: Path) -> None:
    """Identify results without content ids through their report, which compares each file with its stored view.

    The report is regenerated if it is of an earlier release, or has never found the file of an image.
    """
    unidentified = [image for image in images if image.content_id is None and image.key.has_own_file]
    if not (unidentified and (storage.has_register(report_directory) or migration.has_report(report_directory))):
        return
    recorded_images = (
        storage.read_register(report_directory).current.images if storage.has_register(report_directory) else []
    )
    if not recorded_images or any(image.stamp is None and image.frame is None for image in recorded_images):
        recorded_images = refresh_report(report_directory).survey.images
    recorded_by_key = {image.key: image for image in recorded_images}
    for image in unidentified:
        recorded = recorded_by_key.get(image.key)
        if recorded and (file := find_unchanged_file(recorded)):
            image.file = file
        elif recorded and recorded.content_id:
            image.content_id = recorded.content_id
        elif recorded:  # whatever is at its path is another image
            image.file = image.recorded_path = None


def _parse_image(entry: dict[str, Any], file: Path | None, non_defect_classes: Collection[str]) -> ReviewImage:
    def parse_proposal(box: dict[str, Any], origin: BoxOrigin) -> BoxProposal:
        x1, y1, x2, y2 = map(float, box["xyxy"])
        priority = None if box["class"] in non_defect_classes else box["score"]
        return BoxProposal(
            box["class"], (x1, y1, x2, y2), origin, box["score"], priority, polygons=box.get("polygons") or None
        )

    findings = [parse_proposal(box, "finding") for box in entry["boxes"]]
    near_misses = [parse_proposal(box, "near miss") for box in entry.get("near_misses", ())]
    return ReviewImage(
        ImageKey(entry["path"], entry.get("frame"), entry.get("page")),
        file,
        entry["width"],
        entry["height"],
        findings + near_misses,
        entry.get("seconds"),
        entry.get("appearance"),
        entry.get("distance") or 0.0,
        entry.get("content_id"),
    )


def _exclude_repeated_views(
    images: list[ReviewImage], report_directory: Path, directory: Path, is_report_current: bool
) -> None:
    defects = DefectIndex(report_directory, images)
    defects.reload_report()
    repeated_views = defects.list_repeated_views(read_decisions(directory), is_report_current)
    for image in images:
        for index, box in enumerate(image.proposals if repeated_views else ()):
            if (image.key, box.key) in repeated_views:
                image.proposals[index] = box._replace(priority=None)
