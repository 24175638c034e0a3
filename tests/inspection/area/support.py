"""Polygons of known area, and synthetic surveys of them."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from benchmarks.findings.synthetic_flight import generate_texture, write_detections
from sa_yolo.core.polygons import (
    clip_polygons,
    compute_polygon_area,
    compute_polygon_bounds,
    fill_polygons,
    project_polygons,
    serialize_polygons,
)

SIZE = (640, 480)


def create_rectangle(left, top, right, bottom):
    return np.float32([[left, top], [right, top], [right, bottom], [left, bottom]])


def create_stain(factor=1.0, centre=(320, 240), radius=60):
    """Return a five-lobed ring, whose area is proportional to `factor`."""
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    radii = radius * np.sqrt(factor) * (1 + 0.3 * np.cos(5 * angles))
    return (radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]) + centre).astype(np.float32)


def write_mask_survey(index, images):
    """Write found-INDEX. Each of `images` is a list of rings in the scene's coordinates, and a homography from it."""
    entries = []
    for image_index, (rings, homography) in enumerate(images):
        scene = _generate_scene().copy()
        scene[fill_polygons(rings, *SIZE)] = (45, 30, 15)
        pixels = cv2.warpPerspective(scene, homography, SIZE, borderMode=cv2.BORDER_REPLICATE)
        pixels[:8, :8] = (9 * index, 9 * image_index, 0)  # so that no image is a copy of another
        path = f"flight-{index}/{image_index}.jpg"
        Path(path).parent.mkdir(exist_ok=True)
        exif = Image.Exif()
        exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = f"2026:{index:02}:01 {image_index:02}:00:00"
        Image.fromarray(pixels).save(path, exif=exif)
        masks = [clip_polygons(project_polygons([ring], homography), (0, 0, *SIZE)) for ring in rings]
        entries.append({"path": path, "width": SIZE[0], "height": SIZE[1], "boxes": list(map(serialize_mask, masks))})
    write_detections(Path(f"found-{index}"), entries, paths_from="..")


def serialize_mask(rings):
    box = {"class": "oil", "xyxy": compute_polygon_bounds(rings).astype(float).round(2).tolist(), "score": 0.8}
    return box | {"polygons": serialize_polygons(rings), "area_px": compute_polygon_area(rings)}


def create_view(zoom=1.0, angle=0.0, shift=(0, 0)):
    """Return a homography that zooms and rotates about the scene's centre."""
    matrix = np.vstack([cv2.getRotationMatrix2D((SIZE[0] / 2, SIZE[1] / 2), angle, zoom), (0, 0, 1)])
    matrix[:2, 2] += shift
    return matrix


def write_scale_file(image="flight-1/0.jpg", path="scale.yaml", width_m=4):
    """Mark a rectangle of 400 by 300 pixels, so that a pixel is a square centimetre."""
    points = create_rectangle(100, 100, 500, 400).tolist()
    Path(path).write_text(f"scales:\n- {{image: {image}, points: {points}, size_m: [{width_m}, 3]}}")
    return path


@cache
def _generate_scene():
    return generate_texture(*SIZE, np.random.default_rng(0))
