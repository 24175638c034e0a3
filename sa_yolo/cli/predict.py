"""`sa-yolo predict`."""

import shlex
import signal
import sys
import threading
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sa_yolo.cli.arguments import (
    CommandParser,
    Thresholds,
    add_conf_option,
    add_tiling_options,
    parse_positive_int,
    parse_thresholds,
)
from sa_yolo.cli.report import add_since_option, print_worklist
from sa_yolo.cli.startup import print_first_line, require_model, require_sources
from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.errors import UserError
from sa_yolo.io.streams import RECONNECT_SECONDS
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.system.process import keep_freed_memory

if TYPE_CHECKING:
    from sa_yolo.predict.job import PredictionJob
    from sa_yolo.predict.settings import PredictionSettings


def run_command(command: str, arguments: list[str]) -> None:
    options = _build_parser(command).parse_intermixed_args(arguments)
    thresholds = parse_thresholds(options.conf)
    shard = None if options.shard is None else _parse_shard(options.shard)
    require_model(options.model)
    require_sources(options.sources)
    print_first_line("Starting predict: loading the model.")

    from sa_yolo.inference import records
    from sa_yolo.predict.job import PredictionJob

    keep_freed_memory()
    job = PredictionJob(Path(options.model), options.sources, _build_settings(options, thresholds, shard))
    print(job.detector.runtime.device_line, file=sys.stderr)

    try:
        with _interrupt_on_sigterm():
            job.execute()
    finally:
        _print_summary(job)

    problems = job.summary.problems
    if problems and job.output_directory:
        count = len({problem.path for problem in problems})
        operation = "read or written" if job.has_missing_outputs else "read"
        raise UserError(
            f"{count} input(s) could not be {operation}. {job.output_directory / records.JSON_FILE} lists them."
        )


def _build_parser(command: str) -> CommandParser:
    parser = CommandParser(command)
    add = parser.add_argument
    add("model", help="a checkpoint or an export")
    add("sources", nargs="+", help="images, videos, directories, globs, stream URLs or camera indices")
    add("--out", type=Path, help="the output directory, or a stopped run's to resume; by default a new one in runs/")
    add_conf_option(parser)
    add_tiling_options(parser)
    add(
        "--near",
        action="append",
        default=[],
        metavar="CLASS",
        help="run only the tiles near this class's full-image detections; faster, but recall may drop",
    )
    add("--skip-frames", action="store_true", help="skip redundant video frames; faster, but recall may drop")
    add(
        "--max-detections",
        type=parse_positive_int,
        default=MAX_DETECTIONS,
        metavar="N",
        help="the maximum number of detections per image or tile; by default %(default)s",
    )
    add("--ignore", action="append", default=[], metavar="CLASS", help="a class to exclude from the findings")
    add_since_option(parser)
    add("--shard", metavar="I/N", help="process only shard I of N, such as 2/8; `sa-yolo report` merges the shards")
    add("--no-findings", action="store_true", help="write no findings, crops or report")
    add("--labels", choices=("yolo", "voc"), help="also write label files; yolo holds polygons if the model has masks")
    add("--no-pictures", action="store_true", help="write no annotated images or videos")
    add(
        "--reconnect",
        type=float,
        default=RECONNECT_SECONDS,
        metavar="SECONDS",
        help="the timeout for reconnecting to a stream, or inf for none; by default %(default)g",
    )
    add("--batch-size", type=parse_positive_int, help="by default selected for the model and the device")
    parser.add_device_option()
    add(
        "--cuda-graphs",
        action=BooleanOptionalAction,
        help="keep a checkpoint's inference on the GPU, in CUDA graphs; by default, if a cached self-test passes",
    )
    return parser


def _build_settings(options: Namespace, thresholds: Thresholds, shard: tuple[int, int] | None) -> "PredictionSettings":
    from sa_yolo.predict.settings import PredictionSettings

    conf, class_conf = thresholds
    return PredictionSettings(
        out=options.out,
        since=[path.expanduser() for path in options.since],
        conf=conf,
        class_conf=class_conf,
        tile=options.tile,
        tile_size=options.tile_size,
        max_detections=options.max_detections,
        near=options.near,
        skip_frames=options.skip_frames,
        ignore=options.ignore,
        findings=not options.no_findings,
        labels=options.labels,
        pictures=not options.no_pictures,
        reconnect=options.reconnect,
        batch_size=options.batch_size,
        device=options.device,
        cuda_graphs="auto" if options.cuda_graphs is None else options.cuda_graphs,
        shard=shard,
    )


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--shard requires INDEX/COUNT, such as 2/8, got {text!r}.")
    return int(index), int(count)


def _print_summary(job: "PredictionJob") -> None:
    from sa_yolo.inspection.notes import format_thresholds

    if job.output_directory is None:
        return
    for warning in job.get_warnings():
        print(warning)
    counts = ", ".join(f"{count} {name}" for name, count in job.summary.box_counts.most_common()) or "nothing"
    summary = (
        f"Found {counts} in {job.summary.image_count} image(s), at confidence {format_thresholds(job.thresholds)}."
    )
    print(escape_control_characters(f"{summary} The results are in {job.output_directory}"))
    if job.worklist:
        print_worklist(job.output_directory, job.worklist)
        print(escape_control_characters(f"Review them with: sa-yolo review {shlex.quote(str(job.output_directory))}"))
    if job.can_resume:
        print(f"To resume, run the same command with --out {job.output_directory}")


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Handle SIGTERM as Ctrl-C, so that the report is written and the output video is finalized."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
