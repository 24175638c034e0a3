"""The results of inference: predictions, problems and stream gaps."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.drawing.boxes import draw_boxes
from sa_yolo.io.images import decode_image


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Instances):
    """The detections in one image, by descending score. Boxes are xyxy pixels of the EXIF-transposed original.

    For a model with masks, `polygons` has each detection's list of (points, 2) rings in the same pixels, filled by the
    even-odd rule, and `area_px` its area. They are None and NaN for a detection that has only a box.

    Args:
        class_names: The model's class names, indexed by `labels`.
        width: The width of the EXIF-transposed original.
        height: Its height.
        path: The file, or a stream's host. None for an array or a PIL image.
        page: The 1-based page number, in a multi-page file.
        frame: The 0-based frame index, in a video or stream.
        seconds: The frame's time since the first frame.
        fps: The mean frame rate in the video's header.
        is_capped: Whether `max_detections` truncated the lowest-scoring boxes.
        pixels: With `keep_pixels`, the (height, width, 3) RGB image. An image file may be read again instead.
        appearance: The image descriptor for out-of-distribution (OOD) detection.
        near_misses: In `sa-yolo predict`, the highest-scoring boxes below their thresholds.
        content_id: In `sa-yolo predict`, the digest of the file's content, which is independent of its name.
        input_pixels: In `sa-yolo predict`, an image file's RGB pixels at the scale at which the network saw them.

    Example:
        >>> for prediction in detector.predict("images/"):  # doctest: +SKIP
        ...     print(prediction.path, prediction.names, prediction.scores)
    """

    class_names: list[str] = field(repr=False)
    width: int
    height: int
    path: str | None = None
    page: int | None = None
    frame: int | None = None
    seconds: float | None = None
    fps: float | None = None
    is_capped: bool = False
    pixels: np.ndarray | None = field(default=None, repr=False)
    appearance: np.ndarray | None = field(default=None, repr=False)
    near_misses: Instances = field(default_factory=Instances.create_empty, repr=False)
    content_id: str | None = field(default=None, repr=False)
    input_pixels: np.ndarray | None = field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.class_names[label] for label in self.labels]

    def image(self, long_side: int | None = None) -> np.ndarray:
        """Return the uint8 RGB image. With `long_side`, a JPEG may be decoded smaller, but not below that size."""
        if self.pixels is not None:
            return self.pixels
        if self.path is None or self.frame is not None:
            raise UserError("To draw on arrays or video frames, call predict with keep_pixels=True.")
        return decode_image(self.path, long_side, self.page)

    def draw(self) -> Image:
        """Return the full-size image, annotated with the boxes and polygons."""
        return draw_boxes(self.image(), self.boxes, self.labels, self.class_names, self.scores, self.polygons)


class InputProblem(NamedTuple):
    """The reason that an input, or part of it, was not processed or has no output."""

    path: str
    message: str


class StreamGap(NamedTuple):
    """An interval without frames, in seconds of the stream. `end` is None while the gap lasts."""

    path: str
    start: float
    end: float | None

    @property
    def message(self) -> str:
        if self.end is None:
            return f"the picture was lost at {self.start:.1f} s"
        return f"there was no picture from {self.start:.1f} s to {self.end:.1f} s"


InferenceResult = Prediction | InputProblem | StreamGap
