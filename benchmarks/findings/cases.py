"""Detections with known identities, built from real images. Each box has an `object` id, which `report` never reads."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.findings.synthetic_flight import write_detections
from sa_yolo.core.geodesy import compute_distance
from sa_yolo.core.instances import LabelledImage
from sa_yolo.io.camera import read_capture_metadata
from sa_yolo.io.images import decode_image

EQUIPMENT = "insulator"
_JITTER = 0.06  # of a box's side: the error of each of its edges
_MARK_SIDE = 24


def read_flight_entries(flight: Path) -> list[dict]:
    """Return the flight's image entries, with absolute paths."""
    entries = json.loads((flight / "detections.json").read_text())["images"]
    return [entry | {"path": str(flight.resolve() / entry["path"])} for entry in entries]


def write_new_points(directory: Path, flight: Path, count: int, seed: int) -> None:
    """Write boxes at further points of the flight, including trees, with a model's localization noise.

    The points are tracks of full-size SIFT matches that satisfy the epipolar constraint, so they are model-labelled.
    """
    entries = read_flight_entries(flight)
    random = np.random.default_rng(seed)
    tracks = _find_tracks([entry["path"] for entry in entries])
    boxes = defaultdict(list)
    taken = defaultdict(list)
    for object_id in random.permutation(len(tracks)).tolist():
        track = tracks[object_id]
        # Two nearby tracks may be one point, so their ground truth would be ambiguous.
        if any(np.hypot(*(point - other)) < _MARK_SIDE for index, point in track.items() for other in taken[index]):
            continue
        for index, point in track.items():
            taken[index].append(point)
            box = np.concatenate([point - _MARK_SIDE / 2, point + _MARK_SIDE / 2])
            boxes[index].append(_build_box_entry("mark", box, object_id, random))
        count -= 1
        if not count:
            break
    write_detections(directory, [entry | {"boxes": boxes[index]} for index, entry in enumerate(entries)])


def write_views(
    directory: Path, images: Sequence[LabelledImage], names: list[str], tilts: Sequence[float], seed: int
) -> None:
    """Write each image, and a perspective warp for each tilt in degrees, with shuffled names and no metadata."""
    random = np.random.default_rng(seed)
    (directory / "views").mkdir(parents=True)
    file_indices = iter(random.permutation(len(images) * len(tilts)))
    object_ids = itertools.count()
    entries = []
    for image in images:
        size = (image.width, image.height)
        labelled = [
            (names[label], box, next(object_ids))
            for label, box in zip(image.instances.labels, image.instances.boxes, strict=True)
        ]
        views = [(image.path.resolve(), np.eye(3))]
        for tilt in tilts:
            warp = _sample_homography(size, tilt, random)
            pixels = cv2.warpPerspective(decode_image(image.path), warp, size) * random.uniform(0.75, 1.2)
            pixels = (pixels + random.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)
            views.append((directory.resolve() / f"views/{next(file_indices):04}.jpg", warp))
            Image.fromarray(pixels).save(views[-1][0], quality=85)
        for path, warp in views:
            boxes = [
                _build_box_entry(name, _warp_box(box, warp, size), object_id, random)
                for name, box, object_id in labelled
                if _warp_box(box, warp, size) is not None
            ]
            entries.append({"path": str(path), "width": size[0], "height": size[1], "boxes": boxes})
    write_detections(directory, sorted(entries, key=lambda entry: entry["path"]), equipment=[EQUIPMENT])


def build_label_entries(images: Sequence[LabelledImage], names: list[str]) -> list[dict]:
    """Return detections.json entries that have the images' labels as their boxes."""
    return [
        {
            "path": str(image.path.resolve()),
            "width": image.width,
            "height": image.height,
            "boxes": [box | {"score": 0.9} for box in image.instances.to_json_entries(names)],
        }
        for image in images
    ]


def _build_box_entry(name: str, box: np.ndarray, object_id: int, random: np.random.Generator) -> dict:
    jittered = box + random.normal(0, _JITTER, 4) * np.tile(box[2:] - box[:2], 2)
    return {"class": name, "xyxy": jittered.tolist(), "score": round(random.uniform(0.5, 0.95), 2), "object": object_id}


def _sample_homography(size: tuple[int, int], tilt: float, random: np.random.Generator) -> np.ndarray:
    """Return the homography of a plane that is tilted about a random axis, rotated by up to 20 degrees, and shifted."""
    direction = random.uniform(0, 2 * np.pi)
    tilt_rotation, _ = cv2.Rodrigues(np.radians(tilt) * np.array([np.cos(direction), np.sin(direction), 0]))
    rotation, _ = cv2.Rodrigues(np.radians([0, 0, random.uniform(-20, 20)]))
    position = [*random.uniform(-0.08, 0.08, 2), random.uniform(0.8, 1.2)]
    camera = np.array([[size[0], 0, size[0] / 2], [0, size[0], size[1] / 2], [0, 0, 1]])
    return camera @ np.column_stack([(rotation @ tilt_rotation)[:, :2], position]) @ np.linalg.inv(camera)


def _warp_box(box: np.ndarray, warp: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """Return the bounding box of the warped inscribed ellipse, or None if a third of it is outside the image."""
    angles = np.linspace(0, 2 * np.pi, 32)
    ellipse = (box[:2] + box[2:]) / 2 + np.column_stack([np.cos(angles), np.sin(angles)]) * (box[2:] - box[:2]) / 2
    points = cv2.perspectiveTransform(ellipse[None], warp)[0]
    unclipped = np.array([points.min(axis=0), points.max(axis=0)])
    clipped = unclipped.clip(0, size)
    return clipped.ravel() if np.diff(clipped, axis=0).prod() > np.diff(unclipped, axis=0).prod() * 2 / 3 else None


def _find_tracks(paths: list[str]) -> list[dict[int, np.ndarray]]:
    """Return the feature tracks that span at least three images, each as pixel coordinates by image index."""
    features = [cv2.SIFT.create(4000).detectAndCompute(cv2.imread(path, cv2.IMREAD_GRAYSCALE), None) for path in paths]
    locations = [read_capture_metadata(path)[1:3] for path in paths]
    track_by_point: dict[tuple[int, tuple], set] = {}
    for first, second in itertools.combinations(range(len(paths)), 2):
        if compute_distance(locations[first], locations[second]) > 35:
            continue
        nearest = cv2.FlannBasedMatcher().knnMatch(features[first][1], features[second][1], 2)
        matches = [best for best, other in nearest if best.distance < 0.7 * other.distance]
        if len(matches) < 30:
            continue
        first_points = [features[first][0][match.queryIdx].pt for match in matches]
        second_points = [features[second][0][match.trainIdx].pt for match in matches]
        _, inlier_mask = cv2.findFundamentalMat(np.array(first_points), np.array(second_points), cv2.USAC_MAGSAC, 1.5)
        for index in np.flatnonzero(inlier_mask):
            ends = [(first, first_points[index]), (second, second_points[index])]
            track = set(ends).union(*(track_by_point.get(end, ()) for end in ends))
            track_by_point |= dict.fromkeys(track, track)
    tracks = sorted({tuple(sorted(track)) for track in track_by_point.values()})
    return [
        {index: np.array(point) for index, point in track} for track in tracks if len(dict(track)) == len(track) >= 3
    ]
