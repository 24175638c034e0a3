"""Report the files that a reader did not use, so that no image or label is skipped silently."""

from sa_yolo.data.detection_dataset import LabelFormat
from sa_yolo.data.formats import format_detection
from sa_yolo.data.formats.reader import ReaderContext
from sa_yolo.data.formats.sidecars import NO_IMAGE_MESSAGE
from sa_yolo.io.directory import ANNOTATED_IMAGES_REASON
from sa_yolo.io.file_types import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, find_redundant_raw_files
from sa_yolo.io.images import UnreadableImageError, read_header


def report_unused_files(context: ReaderContext, format: LabelFormat | None) -> None:
    """Add a problem for each unused file. `format` is the format that was read, if any."""
    _report_directories(context)
    _report_unsupported_images(context)
    reported_paths = {problem.path for problem in context.problems}
    for path, detected_format in format_detection.find_unread_label_files(context).items():
        if path in reported_paths:
            continue
        if detected_format is None:
            context.add_problem(path, "not understood: it looks like labels, but is in no supported format")
        elif detected_format in format_detection.SIDECAR_SUFFIXES and not context.finder.match_label_file(path):
            if format in (detected_format, None):
                context.add_problem(path, NO_IMAGE_MESSAGE)
            else:
                context.add_problem(
                    path, f"not used: it looks like {detected_format} labels, and no image has its name"
                )
    if format != "masks" and context.directory.masks and not context.annotations:
        context.add_problem(
            context.directory.masks[0], "not understood: masks need the JSON color map that they were exported with"
        )


def _report_directories(context: ReaderContext) -> None:
    for path, cause in context.directory.unreadable.items():
        context.add_problem(path, f"left out: the directory cannot be read ({cause})")
    for path, reason in context.directory.skip_reasons.items():
        if reason == ANNOTATED_IMAGES_REASON:
            context.add_problem(
                path, f"left out: {ANNOTATED_IMAGES_REASON}; put the labels next to the original images"
            )


def _report_unsupported_images(context: ReaderContext) -> None:
    """RAW files are not decoded. One next to its JPEG is the same capture, and is not reported."""
    unsupported_paths = context.directory.list_files(*UNSUPPORTED_SUFFIXES)
    paired_raw_paths = (
        find_redundant_raw_files(unsupported_paths + context.directory.list_files(*IMAGE_SUFFIXES))
        if unsupported_paths
        else set()
    )
    for path in unsupported_paths:
        if path not in paired_raw_paths:
            try:
                read_header(context.directory.get_absolute_path(path))
            except UnreadableImageError as error:
                context.add_problem(path, f"left out: {error}")
