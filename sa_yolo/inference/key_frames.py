"""Key frame selection for videos. Frames without new content skip inference, and reuse the last key frame's boxes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from sa_yolo.core.boxes import clip_boxes, compute_areas
from sa_yolo.core.instances import Instances
from sa_yolo.core.motion import MotionEstimator, get_motion_scale, rescale_motion, transform_boxes
from sa_yolo.core.polygons import Rings, clip_polygons, create_polygon_column, project_polygons
from sa_yolo.inference.prediction import InferenceResult, Prediction

_COMPARISON_SIZE = 320  # frames are compared at this size
_CORNER_COUNT = 30
_MAX_NEW_FRACTION = 0.1  # of the frame's area, that may have entered the view
_MAX_SCALE_CHANGE = 0.05
_MAX_RESIDUAL = 16  # the maximum mean residual in any patch after motion compensation, in gray levels
_PATCH_SIZE = (4, 4)
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


class SkippedFrame(NamedTuple):
    """A frame on which inference is skipped."""

    motion: np.ndarray  # from the key frame, in full-resolution pixels
    fields: dict[str, Any]  # the Prediction fields that differ from the key frame's


class KeyFrameSelector:
    """Classifies the consecutive frames of one video as key frames or skipped frames."""

    def __init__(self) -> None:
        self._estimator: MotionEstimator | None = None
        self._shape: tuple[int, ...] = ()

    def classify_frame(self, pixels: np.ndarray, is_due: bool) -> np.ndarray | None:
        """Return the motion from the last key frame, or None if `pixels` becomes the key frame, as it must if due."""
        gray = _downscale_to_gray(pixels)
        if self._estimator is not None and not is_due and pixels.shape == self._shape:
            motion = self._estimator.estimate_motion(gray)
            if not _has_new_content(self._estimator.gray, gray, motion):
                return rescale_motion(motion, max(pixels.shape[:2]) / max(gray.shape))
        self._estimator = MotionEstimator(gray, _CORNER_COUNT)
        self._shape = pixels.shape
        return None


def propagate_boxes(results: Iterable[InferenceResult | SkippedFrame]) -> Iterator[InferenceResult]:
    """Replace each `SkippedFrame` with a `Prediction` that holds the key frame's motion-compensated detections."""
    key_frame = None
    for result in results:
        if isinstance(result, SkippedFrame):
            assert isinstance(key_frame, Prediction), "a video starts with a key frame"
            yield _propagate_prediction(key_frame, result)
        else:
            key_frame = result
            yield result


def _propagate_prediction(key_frame: Prediction, frame: SkippedFrame) -> Prediction:
    boxes = clip_boxes(transform_boxes(key_frame.boxes, frame.motion), key_frame.width, key_frame.height)
    polygons = create_polygon_column(
        rings and _move_polygon(rings, frame.motion, key_frame.width, key_frame.height) for rings in key_frame.polygons
    )
    moved = replace(
        key_frame, boxes=boxes, polygons=polygons, appearance=None, near_misses=Instances.create_empty(), **frame.fields
    )
    return moved.select(compute_areas(boxes) > 0)


def _move_polygon(rings: Rings, motion: np.ndarray, width: int, height: int) -> Rings | None:
    """Apply `motion`, and return the part inside the frame, or None if there is none."""
    return clip_polygons(project_polygons(rings, np.vstack([motion, [0, 0, 1]])), (0, 0, width, height)) or None


def _downscale_to_gray(pixels: np.ndarray) -> np.ndarray:
    """Downscale to grayscale. Sampling at twice the size and blurring is much faster than area averaging."""
    factor = _COMPARISON_SIZE / max(pixels.shape[:2])
    height, width = (max(1, round(side * factor)) for side in pixels.shape[:2])
    sampled = cv2.resize(pixels, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST)
    return cv2.pyrDown(cv2.cvtColor(sampled, cv2.COLOR_RGB2GRAY))


def _has_new_content(key_frame: np.ndarray, current: np.ndarray, motion: np.ndarray) -> bool:
    """Return whether the camera moved too far, or the scene changed in a way that `motion` does not explain."""
    height, width = key_frame.shape
    if abs(get_motion_scale(motion) - 1) > _MAX_SCALE_CHANGE:
        return True
    covered = clip_boxes(transform_boxes(np.array([[0, 0, width, height]]), motion), width, height)
    if compute_areas(covered)[0] < (1 - _MAX_NEW_FRACTION) * width * height:
        return True
    # Pixels that the warped key frame does not cover keep the values of `current`.
    expected = cv2.warpAffine(key_frame, motion, (width, height), current.copy(), borderMode=cv2.BORDER_TRANSPARENT)
    residual = cv2.max(_compute_residual(current, expected), _compute_residual(expected, current))
    return bool(cv2.blur(residual, _PATCH_SIZE).max() > _MAX_RESIDUAL)


def _compute_residual(gray: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the range of its 3x3 neighborhood in `other`, to tolerate misaligned edges."""
    brighter = cv2.subtract(gray, cv2.dilate(other, _NEIGHBORHOOD))
    darker = cv2.subtract(cv2.erode(other, _NEIGHBORHOOD), gray)
    return cv2.max(brighter, darker)
