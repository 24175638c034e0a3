"""Global motion estimation between video frames. A motion is a 2x3 similarity transform."""

import cv2
import numpy as np

IDENTITY_MOTION = np.eye(2, 3)
_MIN_CORNER_COUNT = 6


class MotionEstimator:
    """The corner features of a small grayscale frame, to track into later frames with Lucas-Kanade optical flow."""

    def __init__(self, gray: np.ndarray, corner_count: int) -> None:
        self.gray = gray
        self._corners = cv2.goodFeaturesToTrack(gray, corner_count, qualityLevel=0.01, minDistance=8)

    def estimate_motion(self, next_frame: np.ndarray) -> np.ndarray:
        """Estimate the dominant motion to `next_frame` with RANSAC. Return the identity if estimation fails."""
        corners = self._corners
        if corners is None:
            return IDENTITY_MOTION
        tracked_corners, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
            self.gray, next_frame, corners, corners.copy(), maxLevel=4
        )
        if is_tracked.sum() < _MIN_CORNER_COUNT:
            return IDENTITY_MOTION
        motion, inliers = cv2.estimateAffinePartial2D(corners[is_tracked > 0], tracked_corners[is_tracked > 0])
        if motion is None or inliers.sum() < _MIN_CORNER_COUNT:
            return IDENTITY_MOTION
        return motion if 0.5 < get_motion_scale(motion) < 2 else IDENTITY_MOTION


def get_motion_scale(motion: np.ndarray) -> float:
    """Return the scale factor of `motion`."""
    return float(np.hypot(*motion[0, :2]))


def rescale_motion(motion: np.ndarray, factor: float) -> np.ndarray:
    """Return the equivalent motion for an image that is `factor` times as large."""
    return motion * [1, 1, factor]


def transform_boxes(boxes: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Apply `motion` to the centers and sizes of (..., 4) boxes, so that a small rotation does not enlarge them."""
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2 @ motion[:, :2].T + motion[:, 2]
    half_sizes = get_motion_scale(motion) * (boxes[..., 2:] - boxes[..., :2]) / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], -1).astype(np.float32)
