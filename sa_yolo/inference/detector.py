"""The public inference API: `load` and `Detector`."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import check_tile_size
from sa_yolo.core.metadata import Confidence
from sa_yolo.inference.pipeline import InferencePipeline
from sa_yolo.inference.prediction import InferenceResult, InputProblem, Prediction, StreamGap
from sa_yolo.inference.predictor import Predictor
from sa_yolo.inference.runtimes import CudaGraphs, Runtime, open_runtime
from sa_yolo.io.streams import RECONNECT_SECONDS


def load(path: str | os.PathLike[str], device: str = "auto", cuda_graphs: CudaGraphs = "auto") -> "Detector":
    """Load a model for inference.

    Args:
        path: A checkpoint, an ONNX file or an OpenVINO directory.
        device: For a checkpoint: auto, cpu, or a GPU such as cuda:0.
        cuda_graphs: Whether a checkpoint's inference stays on the GPU, in CUDA graphs. "auto" enables that for a YOLO
            where a cached self-test finds it correct and faster.

    Returns:
        A `Detector`, whose `predict` runs the model.

    Example:
        >>> detector = sa_yolo.load("runs/fit-1/best.ckpt")  # doctest: +SKIP
    """
    return Detector(open_runtime(Path(path).expanduser(), device, cuda_graphs))


class Detector:
    """A loaded model. Create one with `load`.

    Attributes:
        class_names: The class names, indexed by `Prediction.labels`.
        image_size: The long side to which each image or tile is scaled.
        thresholds: The confidence threshold of each class, by name.
        confidence: The best single threshold for all classes.
    """

    def __init__(self, runtime: Runtime) -> None:
        metadata = runtime.metadata
        self.runtime = runtime
        self.class_names = metadata.class_names
        self.image_size = metadata.image_size
        self.confidence = metadata.confidence
        self.thresholds = {
            name: class_threshold.threshold
            for name, class_threshold in zip(metadata.class_names, metadata.class_thresholds, strict=True)
        }

    def predict(
        self,
        source: Any,
        conf: Confidence = None,
        batch_size: int | None = None,
        keep_pixels: bool = False,
        on_error: Callable[[str, str], object] | None = None,
        tile: bool | None = None,
        tile_size: int | None = None,
        max_detections: int = MAX_DETECTIONS,
        reconnect: float = RECONNECT_SECONDS,
        near: str | Sequence[str] = (),
        skip_frames: bool = False,
    ) -> Iterator[Prediction]:
        """Detect objects in `source`.

        Args:
            source: A file, directory, glob, stream URL, camera index, RGB array or PIL image, or an iterable of them.
            conf: The confidence threshold, or a mapping from class names to thresholds. By default the model's own.
            batch_size: The number of images in one forward pass. The default depends on the runtime.
            keep_pixels: Whether predictions retain arrays and video frames, for `Prediction.draw`.
            on_error: Called with the path and cause of each unreadable input and stream gap. Without it, they cause
                warnings, or a UserError if no input was readable.
            tile: Whether to run overlapping tiles as well as the whole image. By default, as the model was trained.
            tile_size: In the image's pixels. By default the model's tile size, or else its image size.
            max_detections: The maximum number of boxes for one image or tile. Reaching it causes a warning.
            reconnect: The timeout in seconds for reconnecting to a lost stream.
            near: One or more equipment classes. If the whole image shows one, only tiles with detections are run.
            skip_frames: Whether to run only a video file's key frames, and propagate their boxes to the other frames.

        Returns:
            A lazy iterator with one `Prediction` for each image, page or video frame, in input order.

        Example:
            >>> for prediction in detector.predict("images/", conf={"broken": 0.3}):  # doctest: +SKIP
            ...     print(prediction.path, prediction.names, prediction.boxes)
        """
        predictor = self.create_predictor(conf, batch_size, tile, tile_size, max_detections, near)
        for warning in self.list_warnings(conf, predictor.tile_size):
            warnings.warn(warning, stacklevel=2)
        pipeline = InferencePipeline(
            self.runtime,
            predictor,
            keep_pixels,
            reconnect_timeout=reconnect,
            waits_for_arrays=batch_size is not None,
            skip_frames=skip_frames,
        )
        return _filter_predictions(pipeline.iterate_results(source), on_error, max_detections)

    def create_predictor(
        self,
        conf: Confidence,
        batch_size: int | None,
        tile: bool | None,
        tile_size: int | None,
        max_detections: int,
        near: str | Sequence[str] = (),
    ) -> Predictor:
        """Validate these arguments of `predict`, and build a predictor. None selects the model's default."""
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be 1 or more, got {batch_size}.")
        if max_detections < 1:
            raise UserError(f"max_detections must be 1 or more, got {max_detections}.")
        check_tile_size(tile_size)
        thresholds = self.thresholds | self.runtime.metadata.parse_threshold_overrides(conf)
        tile_size = self.runtime.metadata.resolve_tile_size(tile, tile_size)
        engine = self.runtime.engine
        return Predictor.from_metadata(
            engine,
            self.runtime.metadata,
            batch_size or (tile_size and engine.tile_batch_size) or self.runtime.batch_size,
            np.array([thresholds[name] for name in self.class_names]),
            max_detections=max_detections,
            tile=tile,
            tile_size=tile_size,
            near_labels=self._resolve_near_labels([near] if isinstance(near, str) else near, tile_size),
        )

    def list_warnings(self, conf: Confidence, tile_size: int | None) -> list[str]:
        """Return warnings about poor val results, and about thresholds that were fitted at another tile size."""
        metadata = self.runtime.metadata
        are_all_overridden = len(metadata.parse_threshold_overrides(conf)) == len(self.class_names)
        tiling_warning = None if are_all_overridden else metadata.get_tiling_warning(tile_size)
        return [warning for warning in (metadata.get_accuracy_warning(), tiling_warning) if warning]

    def _resolve_near_labels(self, names: Sequence[str], tile_size: int | None) -> tuple[int, ...]:
        for name in names:
            if name not in self.class_names:
                raise UserError(f"near names {name!r}, but the model's classes are {', '.join(self.class_names)}.")
        if names and not tile_size:
            raise UserError(f"near={list(names)} requires tiled inference. Set tile=True (--tile), or omit near.")
        return tuple(map(self.class_names.index, names))


def _filter_predictions(
    results: Generator[InferenceResult, None, None], on_error: Callable[[str, str], object] | None, max_detections: int
) -> Iterator[Prediction]:
    """Yield the predictions in `results`, and report problems and stream gaps through `on_error` or warnings."""
    has_prediction = False
    has_warned_of_cap = False
    last_problem: InputProblem | None = None
    with closing(results):
        for result in results:
            if isinstance(result, Prediction):
                has_prediction = True
                if result.is_capped and not has_warned_of_cap:
                    has_warned_of_cap = True
                    message = (
                        f"An image reached the cap of {max_detections} boxes. Raise max_detections to keep them all."
                    )
                    warnings.warn(message, stacklevel=2)
                yield result
            elif isinstance(result, StreamGap) and result.end is None:
                continue  # its end, or the loss of the stream, is reported
            elif on_error:
                on_error(result.path, result.message)
            else:
                last_problem = InputProblem(result.path, result.message)
                warnings.warn(f"{result.path}: {result.message}", stacklevel=2)
    if last_problem and not has_prediction:
        raise UserError(f"{last_problem.path}: {last_problem.message}")
