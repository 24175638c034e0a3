"""Read detections.json files, with their images' metadata, into one `Survey`."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import deserialize_polygons
from sa_yolo.inference import records
from sa_yolo.inspection.input_files import InputLocator, KnownImages
from sa_yolo.inspection.notes import format_examples, summarize_runs
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import FileStamp, Observation, RunFile, Survey, SurveyImage, compute_digest
from sa_yolo.inspection.video_frames import load_video_frames
from sa_yolo.io.camera import read_camera_metadata
from sa_yolo.io.images import read_header
from sa_yolo.storage.review_store import read_decisions, read_image_directories

_Entry = dict[str, Any]


def find_detection_files(results: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Resolve files and directories to detections.json paths. A directory may contain shard directories."""
    paths: list[Path] = []
    for path in (Path(name).expanduser() for name in results):
        if path.is_file():
            paths.append(path)
        elif (path / records.JSON_FILE).is_file():
            paths.append(path / records.JSON_FILE)
        else:
            shard_files = sorted(path.glob(f"*/{records.JSON_FILE}"))
            if not shard_files:
                state = f"contains no {records.JSON_FILE}" if path.is_dir() else "does not exist"
                raise UserError(f"{path} {state}. Pass an output directory of `sa-yolo predict`.")
            paths += shard_files
    return list(dict.fromkeys(path.resolve() for path in paths))


def read_run_file(path: Path) -> RunFile:
    with path.open("rb") as file:
        return RunFile(path, hashlib.file_digest(file, "sha256").hexdigest()[:24])


def is_run_at_path(run: RunFile) -> bool:
    """Return whether `run.path` still has that run. It may have been moved, and another may have taken its path."""
    return run.path.is_file() and read_run_file(run.path) == run


class SurveyReader:
    """Reads the detections of runs. Review decisions are added later, by the register.

    Args:
        frames_directory: Where to save frames of videos that an older release did not track.
        known_images: The register's records of these runs' images, which supply what a missing file cannot.
        image_directories: As for `InputLocator`.
        later_files: As for `InputLocator`.

    Attributes:
        records: The known images that each image of the survey continues.
    """

    def __init__(
        self,
        frames_directory: Path,
        known_images: KnownImages,
        image_directories: Sequence[Path] = (),
        later_files: Collection[Path] = (),
    ) -> None:
        self.records: dict[SurveyImage, list[SurveyImage]] = {}
        self._frames_directory = frames_directory
        self._known_images = known_images
        self._image_directories = image_directories
        self._later_files = later_files

    def read_survey(self, files: list[Path], parsed_runs: dict[Path, _Entry]) -> Survey:
        """Merge runs into one survey. For an input that is in several runs, the last run takes precedence.

        Args:
            files: The detections.json files.
            parsed_runs: The content of any of them. Each is removed, so that its memory is released afterwards.
        """
        runs = [parsed_runs.pop(path, {}) or records.read_detections(path) for path in files]
        survey = Survey([read_run_file(path) for path in files], name=Path(os.path.commonpath(files)).name)
        if len(files) == 1:
            survey.name = files[0].parent.name
        remembered = [directory for path in files for directory in read_image_directories(path.parent)]
        locator = InputLocator([*self._image_directories, *remembered], self._later_files)
        inputs: dict[object, list[SurveyImage]] = {}
        identities: dict[object, object] = {}
        duplicate_count = 0
        for run_file, run in zip(survey.runs, runs, strict=True):
            try:
                survey.class_names += [str(name) for name in run["classes"]]
                survey.ignored_classes += run["settings"].get("ignore", ())
                survey.equipment += run["equipment"]
                for recorded_file, images in self._read_run(run_file, run, locator):
                    # The same input has the same id, or the same content at another spelling of its path.
                    aliases = [images[0].id, *([(recorded_file, images[0].content_id)] if recorded_file else [])]
                    identity = next((identities[alias] for alias in aliases if alias in identities), aliases[0])
                    identities |= dict.fromkeys(aliases, identity)
                    duplicate_count += identity in inputs
                    inputs[identity] = images
                summarize_runs(Survey(), [run])  # attributes a parsing error to this file
            except (LookupError, TypeError, ValueError, AttributeError):
                raise UserError(f"{run_file.path} is malformed, or is not an output of `sa-yolo predict`.") from None

        ordered = list(inputs.values())
        _disambiguate_sources(ordered, survey.runs)
        if len(files) > 1:
            ordered.sort(key=lambda images: images[0].source)  # independent of the shard order
        survey.images = [image for images in ordered for image in images]
        survey.time = _estimate_survey_time(survey)
        summarize_runs(survey, runs)
        if duplicate_count:
            survey.warnings.append(f"{duplicate_count:,} input(s) occur in several results. The last one is used.")
        _warn_of_missing_inputs(survey, ordered)
        return survey

    def _read_run(
        self, run_file: RunFile, run: _Entry, locator: InputLocator
    ) -> Iterator[tuple[Path | None, list[SurveyImage]]]:
        """Yield the file at each input's recorded path, if there is one, and the input's images."""
        directory = run_file.path.parent
        reviews = read_decisions(directory) if run_file.path.name == records.JSON_FILE else {}
        by_source = defaultdict(list)
        for entry in run["images"]:
            image = _parse_image_entry(entry)
            image.run_digest, image.model = run_file.digest, run["model"]
            self._restore_known_fields(image)
            if image.key in reviews:
                image.content_id = image.content_id or reviews[image.key].content_id
            by_source[image.source].append(image)
        with StageProgress("Reading metadata", len(by_source)) as progress:
            for source, images in by_source.items():
                recorded_file = records.resolve_input_path(run_file.path, run["paths_from"], source)
                recorded_path = recorded_file or directory / (run["paths_from"] or "") / source
                file, content_id = locator.locate_input(images[0], [recorded_path], run_file.path) or (None, None)
                stamp = FileStamp.from_path(file) if file else images[0].stamp
                for image in images:
                    image.content_id, image.stamp = content_id or image.content_id, stamp
                    _assign_ids(image)
                if images[0].frame is not None:
                    load_video_frames(images, file, directory, self._frames_directory)
                elif file is not None:
                    _load_image_metadata(images, file)
                progress.advance()
                yield recorded_file, images

    def _restore_known_fields(self, image: SurveyImage) -> None:
        self.records[image] = self._known_images.find_records(image)
        if self.records[image]:
            record = self.records[image][0]
            image.id, image.capture, image.stored_view = record.id, record.capture, record.stored_view
            image.pose = record.pose and record.pose._replace(yaw=record.pose.yaw + record.heading_error)
            image.content_id = image.content_id or record.content_id
            image.stamp, image.marked_view = record.stamp, record.marked_view


def _parse_image_entry(entry: _Entry) -> SurveyImage:
    image = SurveyImage(os.fspath(entry["path"]), int(entry["width"]), int(entry["height"]), page=entry.get("page"))
    image.recorded_path, image.content_id = image.source, entry.get("content_id")
    if min(image.width, image.height) < 1:
        raise ValueError
    if entry.get("frame") is not None:
        image.frame = int(entry["frame"])
        image.seconds = float(entry.get("seconds", 0))
    observations: dict[str, Observation] = {}
    for box in entry["boxes"]:
        x1, y1, x2, y2 = map(float, box["xyxy"])
        score = float(box.get("score", 1))
        if not (math.isfinite(x1 + y1 + x2 + y2 + score) and x1 <= x2 and y1 <= y2):
            raise ValueError
        observation = Observation(image, str(box["class"]), (x1, y1, x2, y2), score, track_id=box.get("track"))
        observation.polygons = deserialize_polygons(box.get("polygons") or ()) or None
        observations.setdefault(observation.key, observation)  # review also treats equal boxes as one
    image.observations = list(observations.values())
    return image


def _assign_ids(image: SurveyImage) -> None:
    image.id = image.id or compute_digest(image.content_id or image.run_digest, image.key)
    for observation in image.observations:
        observation.id = compute_digest(image.id, observation.key)


def _load_image_metadata(pages: list[SurveyImage], file: Path) -> None:
    try:
        header = read_header(file)
    except UserError:
        return
    capture, pose = read_camera_metadata(file)
    for image in pages:
        image.file = file
        image.capture = capture
        image.pose = pose if header.orientation == 1 else None  # the pose refers to the untransposed image


def _estimate_survey_time(survey: Survey) -> str:
    """Return the last capture time, or else the last modification time of the inputs, or else of the results."""
    modified_seconds = [image.stamp.modified_ns / 1e9 for image in survey.images if image.stamp]
    modified_time = datetime.fromtimestamp(max(modified_seconds or [path.stat().st_mtime for path in survey.files]))
    capture_times = filter(None, (image.capture.time for image in survey.images))
    return max(capture_times, default=modified_time.isoformat(timespec="seconds"))


def _warn_of_missing_inputs(survey: Survey, inputs: list[list[SurveyImage]]) -> None:
    missing = [images for images in inputs if _is_missing_pixels(images)]
    if missing:
        has_views = all(images[0].stored_view or not images[0].observations for images in missing)
        effect = "The report uses its own downscaled copies" if has_views else "Some boxes have no crop or merging"
        survey.warnings.append(
            f"{len(missing):,} input(s) are missing, changed or unreadable: "
            f"{format_examples([images[0].source for images in missing])}. {effect}. "
            "If they were moved, pass their directory with --images."
        )


def _is_missing_pixels(images: list[SurveyImage]) -> bool:
    is_needed = images[0].frame is None or any(image.observations for image in images)
    return is_needed and not any(image.file for image in images)


def _disambiguate_sources(inputs: list[list[SurveyImage]], runs: list[RunFile]) -> None:
    """Replace each source name that is ambiguous between runs, such as `images/a.jpg`, with its full path."""
    source_counts = Counter(images[0].source for images in inputs)
    directories = {run.digest: run.path.parent for run in runs}
    for images in inputs:
        first = images[0]
        if source_counts[first.source] > 1:
            source = str(first.file) if first.file and first.frame is None else None
            source = source or f"{first.source} (in {directories[first.run_digest or '']})"
            for image in images:
                image.source = source
