"""The files that a `predict` job owns in its output directory."""

from pathlib import Path

from sa_yolo.inference import records
from sa_yolo.inspection.tracking import FRAMES_DIRECTORY
from sa_yolo.predict import annotated_images, label_files
from sa_yolo.reports import builder
from sa_yolo.reports.crops import CROPS_DIRECTORY, VIEWS_DIRECTORY
from sa_yolo.storage import review_store

OUTPUT_NAMES = (
    records.JSON_FILE,
    records.CSV_FILE,
    annotated_images.DIRECTORY_NAME,
    label_files.DIRECTORY_NAME,
    FRAMES_DIRECTORY,
    *builder.FILE_NAMES,
    review_store.STORE_FILE_NAME,
)


def remove_stale_files(directory: Path) -> None:
    """Delete the partial files of a killed process, and the stopped run's report."""
    for name in (
        annotated_images.DIRECTORY_NAME,
        label_files.DIRECTORY_NAME,
        CROPS_DIRECTORY,
        VIEWS_DIRECTORY,
        FRAMES_DIRECTORY,
    ):
        for path in (directory / name).rglob(".*.partial"):
            path.unlink()
    for name in OUTPUT_NAMES:
        for path in directory.glob(f".{name}.*.partial"):
            path.unlink()
    builder.remove_interim_report(directory)
