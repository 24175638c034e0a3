"""Chain a stopped run's recorded results with the remaining ones, so that the writers see one complete run."""

import hashlib
import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from itertools import groupby

from sa_yolo.core.progress import Progress
from sa_yolo.inference.pipeline import InferencePipeline
from sa_yolo.inference.prediction import InferenceResult, InputProblem, Prediction, StreamGap
from sa_yolo.inference.sources import FileInput, StreamInput
from sa_yolo.io.video import estimate_frame_count, read_video
from sa_yolo.predict.journal import ResumeJournal

_Results = Generator[tuple[InferenceResult, bool], None, None]


def iterate_results(
    pipeline: InferencePipeline, inputs: Sequence[FileInput | StreamInput], journal: ResumeJournal | None
) -> _Results:
    """Yield each result in order, and whether it was replayed. A new result is appended to `journal` first."""
    remaining = list(inputs)
    if journal is not None and journal.recorded_count:
        remaining = yield from _replay_journal(
            pipeline, [item for item in inputs if isinstance(item, FileInput)], journal
        )
    with (
        closing(pipeline.iterate_results(remaining)) as results,
        Progress("Detecting", _estimate_image_count(remaining)) as progress,
    ):
        for result in results:
            if journal is not None and not isinstance(result, StreamGap):
                journal.append_result(result)
            yield result, False
            progress.advance(int(not isinstance(result, StreamGap)))


def compute_inputs_digest(inputs: Sequence[FileInput | StreamInput]) -> str:
    """Return a digest that changes if a file is added, removed, renamed or modified."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(json.dumps(item.path).encode())
        with suppress(OSError):  # a broken symlink
            status = os.stat(item.path)
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _estimate_image_count(inputs: Sequence[FileInput | StreamInput]) -> int | None:
    """Estimate the number of remaining images and frames from the video headers. Return None for a stream."""
    files = [item for item in inputs if isinstance(item, FileInput)]
    if len(files) < len(inputs):
        return None
    counts = ((estimate_frame_count(file.path) or 1) if file.is_video else 1 for file in files)
    return sum(max(count - file.start_index, 0) for file, count in zip(files, counts, strict=True))


def _replay_journal(
    pipeline: InferencePipeline, files: list[FileInput], journal: ResumeJournal
) -> Generator[tuple[InferenceResult, bool], None, list[FileInput | StreamInput]]:
    """Yield the journal's results, and return the remaining inputs."""
    file_indices = {file.path: index for index, file in enumerate(files)}
    last_file = files[0]
    is_done = False
    replayed = journal.iterate_results(pipeline.runtime.metadata.class_names)
    with Progress("Replaying the journal", journal.recorded_count) as progress:
        for path, results in groupby(replayed, lambda result: str(result.path)):
            last_file = files[file_indices[path]]
            is_done = path in journal.finished_videos
            if last_file.is_video and pipeline.keep_pixels and not is_done:
                results = _attach_frames(results, path)
            for result in _add_content_ids(results, pipeline):
                last_file = last_file._replace(start_index=last_file.start_index + 1)
                is_done = is_done or isinstance(result, InputProblem)  # a problem is a file's last result
                yield result, True
                progress.advance()
    following = files[file_indices[last_file.path] + 1 :]
    return [*following] if is_done else [last_file, *following]


def _add_content_ids(
    results: Iterator[Prediction | InputProblem], pipeline: InferencePipeline
) -> Iterator[Prediction | InputProblem]:
    """Add the content id to one file's results, if the journal is from a release that did not record it."""
    identify_file = cache(pipeline.identify_file)
    for result in results:
        if isinstance(result, Prediction) and result.content_id is None:
            yield replace(result, content_id=identify_file(result.path))
        else:
            yield result


def _attach_frames(results: Iterator[Prediction | InputProblem], path: str) -> Iterator[Prediction | InputProblem]:
    """Attach pixels to a video's recorded results, to regenerate its tracks and its annotated copy."""
    with closing(read_video(path)) as frames:
        for result in results:
            if isinstance(result, Prediction):
                yield replace(result, pixels=next(frames).pixels)
            else:
                yield result
