"""Feed inputs to the predictor in batches. Files are decoded on other threads while the network runs."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import trace_masks
from sa_yolo.inference.background_writer import MAX_BUFFERED_PIXELS
from sa_yolo.inference.key_frames import KeyFrameSelector, SkippedFrame, propagate_boxes
from sa_yolo.inference.ood import compute_ood_descriptor
from sa_yolo.inference.prediction import InferenceResult, InputProblem, Prediction, StreamGap
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.inference.runtimes import Runtime
from sa_yolo.inference.sources import FileInput, StreamInput, is_file_source, iterate_inputs
from sa_yolo.inference.tiling import compute_decode_size
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.io.images import has_multiple_pages, read_header, read_pages
from sa_yolo.io.streams import RECONNECT_SECONDS, ConnectionGap, read_stream
from sa_yolo.io.video import VideoFrame, read_video
from sa_yolo.system.process import count_usable_cores

_MAX_DECODERS = 8
# With tiles on a GPU: the images that are being decoded or detected, their pixels, and those in detection.
_MAX_CONCURRENT_IMAGES = 12
_MAX_CONCURRENT_PIXELS = 250_000_000
_MAX_DETECTING_IMAGES = 3
_MAX_NEAR_MISSES = 10  # per image
_SAMPLES_PER_SECOND = 2  # these video frames are never skipped, and get an OOD descriptor


class _LoadedImage(NamedTuple):
    prepared_image: PreparedImage
    fields: dict[str, Any]  # the Prediction fields that are known before inference


_Item = _LoadedImage | SkippedFrame | InputProblem | StreamGap
_Job = Callable[[], _Item]
_END_OF_BATCH = None  # a sentinel among the jobs, which flushes the current partial batch


@dataclass(frozen=True)
class _ImageJob:
    """A job that holds an image in memory."""

    load: _Job
    count_pixels: Callable[[], int]

    def __call__(self) -> _Item:
        return self.load()


@dataclass(frozen=True)
class InferencePipeline:
    """Runs a model over inputs: reading, batching, inference and conversion to predictions.

    Args:
        runtime: The model.
        predictor: The thresholds, tiling and batch size.
        keep_pixels: Whether predictions retain the pixels that cannot be read again from an image file.
        computes_descriptors: Whether predictions include `appearance`, the descriptor for OOD detection.
        reconnect_timeout: The timeout in seconds for reconnecting to a lost stream.
        waits_for_arrays: Whether arrays from a generator, which may be a live camera, wait to fill a batch.
        skip_frames: Whether to run inference only on a video file's key frames.
        computes_content_ids: Whether the predictions of a file include its `content_id`.
        keeps_inputs: Whether the predictions of an image file include `input_pixels`.
    """

    runtime: Runtime
    predictor: Predictor
    keep_pixels: bool = False
    computes_descriptors: bool = False
    reconnect_timeout: float = RECONNECT_SECONDS
    waits_for_arrays: bool = False
    skip_frames: bool = False
    computes_content_ids: bool = False
    keeps_inputs: bool = False

    @property
    def batch_size(self) -> int:
        """The number of images processed together. With tiling, one image's tiles fill the network's batches."""
        return 1 if self.predictor.tile_size else self.predictor.batch_size

    def iterate_results(self, source: Any) -> Generator[InferenceResult, None, None]:
        """Yield a prediction, problem or stream gap for each image in `source`, in input order."""
        if isinstance(source, np.ndarray) and source.ndim != 4:  # thread pools would add to one image's latency
            results = self._detect_serially(source)
        elif self.predictor.tile_size and self.predictor.engine.is_asynchronous and is_file_source(source):
            results = self._detect_concurrently(source)
        else:
            results = self._detect_in_batches(source)
        with closing(results):
            yield from propagate_boxes(results)

    def identify_file(self, path: str) -> str | None:
        """Return the content id of a file, or None if it is not requested or cannot be computed."""
        if self.computes_content_ids:
            with suppress(UserError):  # reading the file reports the error
                return compute_content_id(path)
        return None

    def _detect_serially(self, source: Any) -> Generator[InferenceResult | SkippedFrame, None, None]:
        for job in filter(None, self._create_jobs(source)):
            yield from self._detect_batch([job()])

    def _detect_concurrently(self, source: Any) -> Generator[InferenceResult | SkippedFrame, None, None]:
        """Give each image a thread, because a GPU runs an image's tiles several times faster than a core decodes it."""
        thread_count = min(count_usable_cores(), _MAX_CONCURRENT_IMAGES)
        detecting = threading.Semaphore(_MAX_DETECTING_IMAGES)

        def run_job(job: _Job) -> list[InferenceResult | SkippedFrame]:
            item = job()
            with detecting:
                return self._detect_batch([item])

        pending: deque[tuple[Future[list[InferenceResult | SkippedFrame]], int]] = deque()
        with closing(self._create_jobs(source)) as jobs, ThreadPoolExecutor(thread_count) as pool:
            for job in filter(None, jobs):
                pixel_count = job.count_pixels() if isinstance(job, _ImageJob) else 0
                while pending and (
                    len(pending) > thread_count
                    or pixel_count + sum(count for _, count in pending) > _MAX_CONCURRENT_PIXELS
                ):
                    yield from pending.popleft()[0].result()
                pending.append((pool.submit(run_job, job), pixel_count))
            while pending:
                yield from pending.popleft()[0].result()

    def _detect_in_batches(self, source: Any) -> Generator[InferenceResult | SkippedFrame, None, None]:
        """Keep two batches in flight if the runtime benefits from it, so that no core idles."""
        overlaps = self.runtime.overlaps_batches and is_file_source(source)
        with closing(self._load_batches(source)) as batches, ThreadPoolExecutor(2) as pool:
            previous_future: Future[list[InferenceResult | SkippedFrame]] | None = None
            for batch in batches:
                future = pool.submit(self._detect_batch, batch) if overlaps and len(batch) > 1 else None
                if previous_future is not None:
                    yield from previous_future.result()
                if future is None:
                    yield from self._detect_batch(batch)
                previous_future = future
            if previous_future is not None:
                yield from previous_future.result()

    def _load_batches(self, source: Any) -> Generator[list[_Item], None, None]:
        """Yield loaded batches. Files are prefetched one batch ahead, and other sources are read only on demand."""
        prefetches = is_file_source(source)
        jobs = self._create_jobs(source)
        decoders = ThreadPoolExecutor(min(self.batch_size, count_usable_cores(), _MAX_DECODERS))

        def read_batch() -> list[_Item]:
            batch_jobs = _take_jobs(jobs, self.batch_size)
            if len(batch_jobs) == 1:
                return [batch_jobs[0]()]
            return list(decoders.map(lambda job: job(), batch_jobs))

        with closing(jobs), decoders, ThreadPoolExecutor(1) as reader:
            batch = read_batch()
            while batch:
                buffered_pixel_count = sum(
                    item.prepared_image.pixels.size // 3 for item in batch if isinstance(item, _LoadedImage)
                )
                next_batch = None
                if prefetches and len(batch) == self.batch_size and buffered_pixel_count < MAX_BUFFERED_PIXELS:
                    next_batch = reader.submit(read_batch)
                yield batch
                batch = read_batch() if next_batch is None else next_batch.result()

    def _create_jobs(self, source: Any) -> Generator[_Job | None, None, None]:
        is_live = not (self.waits_for_arrays or isinstance(source, Sized))
        for item in iterate_inputs(source):
            if isinstance(item, np.ndarray):
                yield self._create_array_job(item)
                if is_live:
                    yield _END_OF_BATCH
                continue
            try:
                yield from (
                    self._create_stream_jobs(item) if isinstance(item, StreamInput) else self._create_file_jobs(item)
                )
            except UserError as error:
                yield partial(InputProblem, item.path, str(error))

    def _create_file_jobs(self, file: FileInput) -> Iterator[_Job]:
        if file.is_video:
            yield from self._create_video_jobs(file)
        elif has_multiple_pages(file.path):
            content_id = self.identify_file(file.path)
            for page, pixels in enumerate(read_pages(file.path, file.start_index), file.start_index + 1):
                yield self._create_array_job(pixels, path=file.path, page=page, content_id=content_id)
        elif not file.start_index:
            yield _ImageJob(partial(self._load_image_file, file.path), partial(_count_file_pixels, file.path))

    def _create_video_jobs(self, file: FileInput) -> Iterator[_Job]:
        key_frames = KeyFrameSelector()
        content_id = self.identify_file(file.path)
        for frame in read_video(file.path, file.start_index):
            fields = _get_frame_fields(file.path, frame) | {"content_id": content_id}
            is_sampled = frame.frame_index % max(1, round(frame.fps / _SAMPLES_PER_SECOND)) == 0
            motion = key_frames.classify_frame(frame.pixels, is_due=is_sampled) if self.skip_frames else None
            if motion is None:
                yield self._create_array_job(frame.pixels, is_sampled, **fields)
            else:
                yield partial(SkippedFrame, motion, fields | {"pixels": frame.pixels if self.keep_pixels else None})

    def _create_stream_jobs(self, stream: StreamInput) -> Iterator[_Job | None]:
        for event in read_stream(stream.address, self.reconnect_timeout):
            if isinstance(event, ConnectionGap):
                yield partial(StreamGap, stream.path, event.start, event.end)
            else:
                yield self._create_array_job(event.pixels, **_get_frame_fields(stream.path, event))
            yield _END_OF_BATCH

    def _load_image_file(self, path: str) -> _Item:
        try:
            header = read_header(path)
            prepared_image = self.predictor.prepare_file(
                self.runtime.metadata.create_letterbox(header.width, header.height), path
            )
        except UserError as error:
            return InputProblem(path, str(error))
        is_full_size = bool(self.predictor.tile_size) and prepared_image.pixels.shape[1] == header.width
        pixels = prepared_image.pixels if self.keep_pixels and is_full_size else None
        fields = {"path": path, "content_id": self.identify_file(path), "pixels": pixels}
        if self.keeps_inputs:
            letterbox, input_pixels = prepared_image
            fields["input_pixels"] = (
                input_pixels if self.predictor.tile_size else letterbox.remove_padding(input_pixels)
            )
        return _LoadedImage(prepared_image, fields | {"appearance": self._compute_descriptor(prepared_image)})

    def _create_array_job(self, pixels: np.ndarray, is_sampled: bool = True, **fields: Any) -> _Job:
        height, width = pixels.shape[:2]
        letterbox = self.runtime.metadata.create_letterbox(width, height)
        if self.predictor.tile_size:
            compute_decode_size(letterbox, self.predictor.tile_size)  # rejects an image with too many tiles

        def load_array() -> _Item:
            prepared_image = self.predictor.prepare_array(letterbox, pixels)
            retained_pixels = pixels if self.keep_pixels else None
            descriptor = self._compute_descriptor(prepared_image) if is_sampled else None
            return _LoadedImage(prepared_image, fields | {"pixels": retained_pixels, "appearance": descriptor})

        return _ImageJob(load_array, lambda: width * height)

    def _compute_descriptor(self, prepared_image: PreparedImage) -> np.ndarray | None:
        if not self.computes_descriptors:
            return None
        if self.predictor.tile_size:
            return compute_ood_descriptor(prepared_image.letterbox.resize(prepared_image.pixels))
        return compute_ood_descriptor(prepared_image.letterbox.remove_padding(prepared_image.pixels))

    def _detect_batch(self, batch: list[_Item]) -> list[InferenceResult | SkippedFrame]:
        prepared_images = [item.prepared_image for item in batch if isinstance(item, _LoadedImage)]
        predictor = replace(self.predictor, traces_masks=False)  # duplicates and near misses are not traced
        detections = iter(_detect_with_truncation_flags(predictor, prepared_images))
        return [
            self._create_prediction(item, *next(detections)) if isinstance(item, _LoadedImage) else item
            for item in batch
        ]

    def _create_prediction(self, item: _LoadedImage, detections: Instances, is_capped: bool) -> Prediction:
        detections = drop_duplicates(detections)
        is_confident = _reaches_threshold(self.predictor, detections)
        near_misses = Instances.create_empty()
        if not is_confident.all():
            near_misses = detections.select(np.flatnonzero(~is_confident)[:_MAX_NEAR_MISSES])
            near_misses.polygons[:] = None
            detections = detections.select(is_confident)
        return Prediction(
            detections.boxes,
            detections.labels,
            detections.scores,
            polygons=trace_masks(detections).polygons,
            class_names=self.runtime.metadata.class_names,
            width=item.prepared_image.letterbox.width,
            height=item.prepared_image.letterbox.height,
            is_capped=is_capped,
            near_misses=near_misses,
            **item.fields,
        )


def _reaches_threshold(predictor: Predictor, detections: Instances) -> np.ndarray:
    """Return a mask of the detections that reach their class's threshold. The others are near misses."""
    thresholds = np.asarray(predictor.thresholds)
    return detections.scores >= (thresholds[detections.labels] if thresholds.ndim else thresholds)


def _count_file_pixels(path: str) -> int:
    try:
        header = read_header(path)
    except UserError:  # the job reports it
        return 0
    return header.width * header.height


def _get_frame_fields(path: str, frame: VideoFrame) -> dict[str, Any]:
    return {"path": path, "frame": frame.frame_index, "seconds": frame.seconds, "fps": frame.fps}


def _take_jobs(jobs: Iterator[_Job | None], max_count: int) -> list[_Job]:
    batch_jobs: list[_Job] = []
    for job in jobs:
        if job is not None:
            batch_jobs.append(job)
        if len(batch_jobs) == max_count or (batch_jobs and job is _END_OF_BATCH):
            break
    return batch_jobs


@dataclass(frozen=True)
class _TruncationRecorder(Predictor):
    """Records the lowest retained score of each image or tile that reached `max_detections`."""

    cutoff_scores: list[float] = field(default_factory=list)

    def _record_detections(self, detections: list[Instances]) -> list[Instances]:
        self.cutoff_scores.extend(
            float(instances.scores[-1]) for instances in detections if len(instances) >= self.max_detections
        )
        return detections


def _detect_with_truncation_flags(
    predictor: Predictor, prepared_images: list[PreparedImage]
) -> list[tuple[Instances, bool]]:
    """Return each image's detections, and whether `max_detections` may have truncated any above a threshold."""
    min_threshold = np.min(predictor.thresholds)
    if not predictor.tile_size:
        max_count = predictor.max_detections
        return [
            (detections, bool(len(detections) >= max_count and detections.scores[-1] >= min_threshold))
            for detections in predictor(prepared_images)
        ]
    results = []
    for prepared_image in prepared_images:
        recorder = _TruncationRecorder(**vars(predictor))
        (detections,) = recorder([prepared_image])
        # Tiles also keep boxes below the thresholds. Truncating only those loses no detection.
        results.append((detections, bool(max(recorder.cutoff_scores, default=-1) >= min_threshold)))
    return results
