"""The `predict` job, from input names to an output directory. A stopped job can be resumed."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inference.background_writer import WriteErrorCollector
from sa_yolo.inference.detector import load
from sa_yolo.inference.ood import OodDetector
from sa_yolo.inference.output_names import assign_output_names
from sa_yolo.inference.pipeline import InferencePipeline
from sa_yolo.inference.prediction import InferenceResult, InputProblem, Prediction
from sa_yolo.inference.runtimes import compute_model_hash
from sa_yolo.inference.sources import FileInput, StreamInput, list_inputs
from sa_yolo.inspection import notes
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io import files
from sa_yolo.io.tables import escape_control_characters
from sa_yolo.predict import journal
from sa_yolo.predict.inputs import find_input_directories, is_same_path, select_shard
from sa_yolo.predict.live_findings import LiveFindingsWriter
from sa_yolo.predict.output_directory import OUTPUT_NAMES, remove_stale_files
from sa_yolo.predict.outputs import OutputWriter
from sa_yolo.predict.resume import compute_inputs_digest, iterate_results
from sa_yolo.predict.settings import PredictionSettings
from sa_yolo.reports import builder
from sa_yolo.reports.inputs import ReportInputs, find_earlier_surveys

_NEAR_MISS_THRESHOLD_SCALE = 0.25  # times a class's threshold

_logger = logging.getLogger(__name__)


class PredictionJob:
    """The constructor validates the arguments and loads the model. `execute` runs the job.

    Args:
        model: A checkpoint or an export.
        sources: Files, directories and globs. The last may be a stream URL or a camera index.
        settings: The detection and output options.

    Example:
        >>> job = PredictionJob(Path("best.ckpt"), ["flight/"], PredictionSettings(out=Path("found")))  # doctest: +SKIP
        >>> job.execute()  # doctest: +SKIP
        >>> job.summary.box_counts  # doctest: +SKIP
        Counter({'broken': 4})
    """

    def __init__(self, model: Path, sources: Sequence[str], settings: PredictionSettings) -> None:
        self.model = model.expanduser()
        self.settings = settings
        listing = list_inputs(sources)
        self.inputs = listing.inputs
        self.skipped = {
            path: reason for path, reason in listing.skipped.items() if not is_same_path(path, settings.out)
        }
        if any(isinstance(item, StreamInput) for item in self.inputs[:-1]):
            raise UserError(
                "A camera or stream is unbounded, so it must be the last source. Run one command per stream."
            )
        if not settings.reconnect >= 0:
            raise UserError(f"--reconnect requires 0 or more seconds, got {settings.reconnect}.")
        self._is_resumable = not isinstance(self.inputs[-1], StreamInput)
        self._output_names = assign_output_names(self.inputs)  # before sharding, so that names are unique across shards
        self._input_directories = find_input_directories(sources, self.inputs, settings.out)
        files.check_output_directory(settings.out, self._get_protected_names(), self._input_directories)
        if settings.since and not settings.findings:
            raise UserError("--since requires the report, which --no-findings omits. Omit one of them.")
        self._earlier_surveys = find_earlier_surveys(settings.since, settings.out)
        if settings.shard:
            self.inputs = select_shard(self.inputs, *settings.shard)

        self.detector = load(self.model, settings.device, settings.cuda_graphs)
        class_names = self.detector.class_names
        for name in settings.ignore:
            if name not in class_names:
                raise UserError(f"--ignore {name} is not one of the model's classes: {', '.join(class_names)}.")
        conf = {} if settings.conf is None else dict.fromkeys(class_names, settings.conf)
        conf |= settings.class_conf
        predictor = self.detector.create_predictor(
            conf, settings.batch_size, settings.tile, settings.tile_size, settings.max_detections, settings.near
        )
        self.thresholds = self.detector.thresholds | conf
        self.tile_size = predictor.tile_size
        self._setting_warnings = self.detector.list_warnings(conf, self.tile_size)

        profile = self.detector.runtime.metadata.familiarity
        needs_pixels = settings.findings or settings.pictures or settings.labels is not None
        predictor = replace(predictor, threshold_scale=_NEAR_MISS_THRESHOLD_SCALE)
        self._pipeline = InferencePipeline(
            self.detector.runtime,
            predictor,
            keep_pixels=needs_pixels,
            computes_descriptors=True,
            reconnect_timeout=settings.reconnect,
            skip_frames=settings.skip_frames,
            computes_content_ids=True,
            keeps_inputs=settings.findings,
        )
        self._ood_detector = OodDetector(profile, np.asarray(predictor.thresholds))
        self._model_hash = compute_model_hash(self.model)

        self.summary = records.PredictionRunSummary()
        self.output_directory: Path | None = None  # set when the job starts writing
        self.worklist: Worklist | None = None  # set once the report is written
        self._write_errors = WriteErrorCollector()
        self._reported_error_count = 0
        self._has_logged_ood = False
        self._journal: journal.ResumeJournal | None = None

    def execute(self) -> None:
        """Process every input, and log progress. After any exit, the output files are valid and record their state."""
        for text in notes.format_skipped_inputs(self.skipped):
            _log_warning(f"Skipped {text}.")
        for warning in self._setting_warnings:
            _log_warning(warning)
        with files.lock_output_directory(
            self.settings.out, "predict", input_directories=self._input_directories
        ) as directory:
            files.check_no_overwrite(directory, self._get_protected_names())
            try:
                with self._write_report_on_exit(directory), self._open_writers(directory) as (record_writer, outputs):
                    self._process_inputs(record_writer, outputs)
            except OSError as error:
                cause = error.strerror or error
                raise UserError(f"Cannot write to {directory} ({cause}). Free disk space, or change --out.") from None
            if self._journal and not self._write_errors.problems:
                self._journal.delete()

    @property
    def has_missing_outputs(self) -> bool:
        """Whether an annotated image, a label file or a crop could not be written."""
        return bool(self._write_errors.problems)

    @property
    def can_resume(self) -> bool:
        """Whether the same command, with this output directory, would resume the job."""
        return self.output_directory is not None and (self.output_directory / journal.FILE_NAME).exists()

    def get_warnings(self) -> list[str]:
        """Return the limitations of the results that the job detected, most important first."""
        warnings = [self._ood_detector.get_result().message]
        if self.summary.capped_image_count:
            warnings.append(
                notes.format_detection_limit_warning(self.summary.capped_image_count, self.settings.max_detections)
            )
        if self.summary.gaps:
            warnings.append(notes.format_stream_gap_warning(len(self.summary.gaps)))
        return [warning for warning in warnings if warning]

    def _get_protected_names(self) -> tuple[str, ...]:
        """Return the names that must not already exist in `--out`."""
        output_directory = self.settings.out
        is_stopped_run = (
            output_directory is not None and self._is_resumable and (output_directory / journal.FILE_NAME).exists()
        )
        return () if is_stopped_run else OUTPUT_NAMES

    @contextmanager
    def _write_report_on_exit(self, directory: Path) -> Iterator[None]:
        """Write the report after the block, also after Ctrl-C, which is how every run on a stream ends."""

        def write_report() -> None:
            if self.settings.findings and self.output_directory:
                inputs = ReportInputs([directory.resolve() / records.JSON_FILE], since=self._earlier_surveys)
                self.worklist = builder.write_report(directory, inputs)

        try:
            yield
        except KeyboardInterrupt:
            write_report()
            raise
        write_report()

    @contextmanager
    def _open_writers(self, directory: Path) -> Iterator[tuple[records.DetectionRecordWriter, OutputWriter]]:
        """Open the output files. They are closed in reverse order, each even if another fails."""
        settings = self.settings
        has_masks = self.detector.runtime.metadata.has_masks
        with ExitStack() as stack:
            if self._is_resumable:
                self._journal = journal.ResumeJournal(directory, self._build_identity(), self._pipeline.batch_size)
                stack.callback(self._journal.close)
                remove_stale_files(directory)
            record_writer = records.DetectionRecordWriter(
                directory, self._build_header(directory), self.summary, has_masks
            )
            stack.callback(record_writer.close)
            self.output_directory = directory
            stack.push(self._set_complete)
            findings = None
            if settings.findings:
                equipment = [*self.detector.runtime.metadata.equipment, *settings.ignore]
                findings = LiveFindingsWriter(
                    directory, self.detector.class_names, equipment, self._model_hash, self._write_errors
                )
            stack.callback(self._collect_problems)
            outputs = OutputWriter(
                directory,
                self._output_names,
                self._write_errors,
                findings,
                settings.labels,
                settings.pictures,
                has_masks,
            )
            yield record_writer, stack.enter_context(closing(outputs))

    def _process_inputs(self, record_writer: records.DetectionRecordWriter, outputs: OutputWriter) -> None:
        videos = {item.path for item in self.inputs if isinstance(item, StreamInput) or item.is_video}
        finished_videos = self._journal.finished_videos if self._journal else {}
        for path, video in list(finished_videos.items()):
            if not outputs.has_video_outputs(path, video):
                del finished_videos[path]
        if self._journal and self._journal.recorded_count:
            _logger.info("Resuming the stopped run after %s image(s).", f"{self._journal.recorded_count:,}")
        with closing(iterate_results(self._pipeline, self.inputs, self._journal)) as results:
            for path, input_results in groupby(results, key=lambda pair: str(pair[0].path)):
                recorded_track_ids = iter(finished_videos.get(path, {}).get("numbers", ()))
                for result, is_replayed in input_results:
                    if isinstance(result, Prediction) and path not in finished_videos:
                        self._record_result(result, record_writer, outputs.add_findings(result))
                        outputs.write_prediction(result, is_replayed)
                    else:
                        self._record_result(result, record_writer, next(recorded_track_ids, []))
                    self._report_write_errors()
                if path in finished_videos:
                    outputs.add_finished_video(finished_videos[path])
                elif path in videos:
                    self._finish_video(path, outputs)

    def _record_result(
        self, result: InferenceResult, record_writer: records.DetectionRecordWriter, track_ids: list[int]
    ) -> None:
        summary = self.summary
        if isinstance(result, Prediction):
            self._update_ood_state(result)
            record_writer.write_prediction(result, self._ood_detector.compute_score(result.appearance), track_ids)
            summary.image_count += 1
            summary.box_counts.update(result.names)
            summary.capped_image_count += int(result.is_capped)
            return
        if isinstance(result, InputProblem):
            summary.problems.append(result)
        elif result.end is None:
            summary.gaps.append(result)
        else:
            summary.gaps[-1] = result
        _log_warning(f"{result.path}: {result.message}")
        record_writer.write_summary()

    def _update_ood_state(self, prediction: Prediction) -> None:
        if prediction.appearance is None:
            return
        self._ood_detector.add_image(prediction.appearance, prediction)
        ood_result = self._ood_detector.get_result()
        self.summary.is_ood = ood_result.is_ood
        self.summary.ood_message = ood_result.message
        if ood_result.is_ood and self._ood_detector.has_enough_images and not self._has_logged_ood:
            self._has_logged_ood = True
            _log_warning(ood_result.message)

    def _finish_video(self, path: str, outputs: OutputWriter) -> None:
        video = outputs.finish_video()
        is_complete = all(problem.path != path for problem in self._write_errors.problems)
        if self._journal and is_complete:
            self._journal.finish_video(path, video)

    def _report_write_errors(self) -> None:
        for problem in self._write_errors.problems[self._reported_error_count :]:
            self._reported_error_count += 1
            self.summary.problems.append(problem)
            _log_warning(f"{problem.path}: {problem.message}")

    def _collect_problems(self) -> None:
        self._report_write_errors()
        # Background threads report errors in a nondeterministic order.
        input_indices = {item.path: index for index, item in enumerate(self.inputs)}
        self.summary.problems.sort(key=lambda problem: (input_indices[problem.path], problem.message))

    def _set_complete(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.summary.complete = error_type is None and not self.summary.problems

    def _build_header(self, directory: Path) -> dict[str, Any]:
        """Return the header fields of detections.json."""
        has_relative_paths = any(isinstance(item, FileInput) and not os.path.isabs(item.path) for item in self.inputs)
        return {
            "model": self._model_hash,
            "model_name": self.model.name,
            "classes": self.detector.class_names,
            "equipment": self.detector.runtime.metadata.equipment,
            "paths_from": files.get_relative_path(directory, Path()) if has_relative_paths else None,
            "settings": {
                "thresholds": self.thresholds,
                "image_size": self.detector.image_size,
                "tile_size": self.tile_size,
                "max_detections": self.settings.max_detections,
                "near": list(self.settings.near),
                "skip_frames": self.settings.skip_frames,
                "ignore": list(self.settings.ignore),
                "shard": self.settings.shard,
            },
            "cautions": self._setting_warnings,
            "skipped": [{"path": path, "message": reason} for path, reason in self.skipped.items()],
        }

    def _build_identity(self) -> dict[str, Any]:
        """Return the journal's identity. Its keys are stored, so changing one prevents resuming an older run."""
        settings = self.settings
        return {
            "another model": self._model_hash,
            "other or changed inputs": compute_inputs_digest(self.inputs),
            "another --conf": self.thresholds,
            "other tiles": self.tile_size,
            "another --max-detections": settings.max_detections,
            # None for the defaults, which equals a missing key in an older journal
            "another --near": sorted(settings.near) or None,
            "another choice of --skip-frames": settings.skip_frames or None,
            "another --ignore": sorted(settings.ignore),
            "other outputs (--labels, --no-pictures, --no-findings)": [
                settings.labels,
                settings.pictures,
                settings.findings,
            ],
        }


def _log_warning(message: str) -> None:
    _logger.warning("%s", escape_control_characters(message))  # file names may contain control characters
