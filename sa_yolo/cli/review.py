"""`sa-yolo review`."""

import argparse
import asyncio
import signal
import sys
import threading
import webbrowser
from contextlib import closing, suppress
from pathlib import Path

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.inspection.area import marks
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.reports.builder import refresh_report
from sa_yolo.review import dataset_export
from sa_yolo.review.loading import is_review_of, load_review_dataset
from sa_yolo.review.server import serve_review
from sa_yolo.review.session import ReviewSession
from sa_yolo.segmentation.segmenter import SamLoader
from sa_yolo.system.process import get_login_name

_MAX_PRINTED_NOTES = 5


def run_command(command: str, arguments: list[str]) -> None:
    options = _parse_options(command, arguments)
    path = options.directory.expanduser()
    segmenter_loader = SamLoader(options.sam)
    # With --export, --out is the export's directory, unless it names the store of this review.
    is_out_store = options.out is not None and (not options.export or is_review_of(options.out, path))
    image_directories = [directory.expanduser() for directory in options.images]
    dataset = load_review_dataset(path, options.out if is_out_store else None, options.model, image_directories)
    for note in dataset.warnings[:_MAX_PRINTED_NOTES]:
        _print_status(note)
    if len(dataset.warnings) > _MAX_PRINTED_NOTES:
        _print_status(f"There are {len(dataset.warnings) - _MAX_PRINTED_NOTES:,} more such notes.")
    with closing(ReviewSession(dataset, options.reviewer or get_login_name())) as session:
        for name in options.classes:
            session.add_class(name)
        if options.export:
            session.identify_reviewed_images()
            job = dataset_export.DatasetExportJob(session, options.export)
            print(escape_control_characters(str(job.write_export(None if is_out_store else options.out))))
            return
        with suppress(KeyboardInterrupt):
            asyncio.run(_serve_session(session, segmenter_loader, options.port, not options.no_browser))
        _finish_session(session)


def _parse_options(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = CommandParser(command, "Example: sa-yolo review found/")
    add = parser.add_argument
    add("directory", type=Path, help="an output directory of `predict` or `report`, images to label, or a dataset")
    add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1; by default any free port")
    add("--no-browser", action="store_true", help="only print the link")
    add("--reviewer", metavar="NAME", help="the name that is stored with each decision; by default your login")
    add("--classes", nargs="+", default=[], metavar="NAME", help="classes to add; the page can add them too")
    add(
        "--images",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a directory that images were moved to; repeatable, and remembered",
    )
    add("--model", type=Path, help="for a dataset: rank likely label errors by disagreement with this model")
    add(
        "--export", choices=dataset_export.FORMATS, help="write checked images (yolo, coco) or unchecked ones, and stop"
    )
    add("--out", type=Path, help="the directory for an export, or for new labels; by default runs/review-NAME")
    parser.add_sam_option()
    return parser.parse_args(arguments)


async def _serve_session(session: ReviewSession, segmenter_loader: SamLoader, port: int, open_browser: bool) -> None:
    stop_event = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_event.set)
    async with serve_review(session, port, segmenter_loader) as links:
        print(links.reusable, flush=True)
        _print_status(
            f"Open that link to review. Each decision is saved immediately in {session.dataset.directory}. "
            "Ctrl+C stops."
        )
        if open_browser:  # some browsers do not return until they are closed
            threading.Thread(target=webbrowser.open, args=(links.single_use,), daemon=True).start()
        await stop_event.wait()


def _finish_session(session: ReviewSession) -> None:
    dataset = session.dataset
    session.reload_decisions()
    if dataset.report_directory and (session.reviews.by_key or (dataset.directory / marks.FILE_NAME).exists()):
        _print_status("Updating the report.")
        refresh_report(dataset.report_directory)
    checked_count = session.count_checked_images()
    print(f"{checked_count:,} of {len(dataset.images):,} images are wholly checked.")
    if dataset.kind == "labels":
        print(f"To train on the dataset with its corrections: sa-yolo fit {dataset.directory}")
    elif checked_count and dataset.kind == "results":
        command = f"sa-yolo fit YOUR_DATASET {dataset.directory} --config finetune --model.init YOUR_CHECKPOINT"
        print(f"To train on them too: {command}")
    elif checked_count:
        print(f"To train on them: sa-yolo fit {dataset.directory}")


def _print_status(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)
