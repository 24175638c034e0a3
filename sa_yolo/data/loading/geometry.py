"""Geometric transforms of an image's instances.

An instance with a polygon is the intersection of that polygon and its box. So clipping only shrinks the box, and leaves
the polygon unchanged.
"""

from dataclasses import replace

import cv2
import numpy as np

from sa_yolo.core.boxes import clip_boxes, compute_areas, get_corners
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import Rings, create_polygon_column, project_polygons, transform_polygons

# The limits under which a clipped box is dropped.
MIN_VISIBLE_FRACTION = 0.1
MIN_SIDE = 2
MAX_ASPECT_RATIO = 100


def get_training_instances(image: LabelledImage) -> Instances:
    """Return the image's instances, plus a full-image ignored region for each class that its dataset does not label."""
    count = len(image.unlabelled_classes)
    if not count:
        return image.instances
    boxes = np.tile(np.array([0, 0, image.width, image.height], np.float32), (count, 1))
    regions = Instances(boxes, np.array(image.unlabelled_classes, np.int64), ignored=np.ones(count, bool))
    return Instances.concatenate([image.instances, regions])


def transform_instances(
    instances: Instances, scale: float | np.ndarray = 1.0, shift: float | np.ndarray = 0.0
) -> Instances:
    """Scale about the origin, then translate. `scale` and `shift` are scalars, or (x, y) pairs."""
    factors = np.asarray(scale, np.float32)

    boxes = (instances.boxes.reshape(-1, 2) * factors + shift).astype(np.float32).reshape(-1, 4)
    polygons = create_polygon_column(
        rings and transform_polygons(rings, factors, shift) for rings in instances.polygons
    )
    return replace(instances, boxes=boxes, polygons=polygons)


def transpose_instances(instances: Instances) -> Instances:
    """Swap x and y."""
    polygons = create_polygon_column(
        rings and [np.ascontiguousarray(ring[:, ::-1]) for ring in rings] for rings in instances.polygons
    )
    return replace(instances, boxes=instances.boxes[:, [1, 0, 3, 2]], polygons=polygons)


def clip_instances(instances: Instances, width: int, height: int) -> Instances:
    """Clip to a window at the origin, and drop the instances of which too little remains."""
    boxes = clip_boxes(instances.boxes, width, height)
    is_clipped = (boxes != instances.boxes).any(1) & (compute_areas(boxes) > 0)
    for row in np.flatnonzero(is_clipped & instances.has_polygons):
        boxes[row] = compute_clipped_bounds(instances.polygons[row], get_corners(boxes[row]))

    is_large_enough = is_learnable(boxes) & (
        compute_areas(boxes) > MIN_VISIBLE_FRACTION * compute_areas(instances.boxes)
    )
    keep = np.where(instances.ignored, compute_areas(boxes) > 0, is_large_enough)
    return replace(instances, boxes=boxes).select(keep)


def is_learnable(boxes: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the `boxes` (N, 4) that are neither too small nor too elongated."""
    short_sides, long_sides = np.sort(boxes[:, 2:] - boxes[:, :2], 1).T
    return (short_sides > MIN_SIDE) & (long_sides < MAX_ASPECT_RATIO * short_sides)


def project_box(box: np.ndarray, rings: Rings | None, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return an instance's tight box after the homography `matrix` (3, 3), clipped to `size`. Zeros if outside."""
    image_corners = get_corners(np.array([0, 0, *size]))
    projected_corners = project_points(get_corners(box), matrix)
    if rings is None:
        return compute_clipped_bounds([projected_corners], image_corners)
    # OpenCV's intersectConvexConvex is incorrect for nearly coincident edges, which are common here.
    intersection = _find_extreme_points([projected_corners], image_corners)
    if not len(intersection):
        return np.zeros(4, np.float32)
    return compute_clipped_bounds(project_polygons(rings, matrix), cv2.convexHull(intersection)[:, 0])


def project_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return project_polygons([points], matrix)[0]


def compute_clipped_bounds(rings: Rings, window: np.ndarray) -> np.ndarray:
    """Return the bounding box of the part of `rings` inside the convex polygon `window`. Zeros if there is none."""
    points = _find_extreme_points(rings, window)
    if not len(points) or not cv2.contourArea(window):
        return np.zeros(4, np.float32)
    return np.concatenate([points.min(0), points.max(0)])


def _find_extreme_points(rings: Rings, window: np.ndarray) -> np.ndarray:
    """Return the candidate extrema of the intersection: the clipped edges' endpoints, and covered window corners."""
    covered = [
        corner
        for corner in window
        if sum(cv2.pointPolygonTest(ring, corner.tolist(), False) >= 0 for ring in rings) % 2
    ]
    return np.vstack([*(_clip_edges(ring, window) for ring in rings), *covered]).astype(np.float32)


def _clip_edges(polygon: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the endpoints of all of the polygon's edges after Cyrus-Beck line clipping."""
    starts = polygon.astype(np.float64)
    steps = np.roll(starts, -1, 0) - starts
    sides = np.roll(window, -1, 0) - window
    inward = sides[:, ::-1] * (-1, 1) * np.sign(cv2.contourArea(window, oriented=True))

    # (edges, sides): the signed distance of an edge's start from each side, and its change along the edge.
    depths = ((starts[:, None] - window) * inward).sum(2)
    depth_changes = steps @ inward.T
    crossings = np.divide(-depths, depth_changes, out=np.zeros_like(depths), where=depth_changes != 0)
    entry_fractions = np.where(depth_changes > 0, crossings, 0).max(1, initial=0)
    exit_fractions = np.where(depth_changes < 0, crossings, 1).min(1, initial=1)
    is_parallel_outside = ((depth_changes == 0) & (depths < 0)).any(1)
    keep = (entry_fractions <= exit_fractions) & ~is_parallel_outside
    return np.vstack([(starts + fraction[:, None] * steps)[keep] for fraction in (entry_fractions, exit_fractions)])
