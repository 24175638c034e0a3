"""A synthetic mapping flight over flat ground, with stains of known location and size."""

import json
import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from sa_yolo.core.geodesy import apply_offset

ORIGIN = (46.84, -91.99)
HEIGHT = 40.0  # metres
STAIN_SIDE = 1.5
SITE_SPACING = 400.0  # sites lie in a row, eastwards
IMAGES_PER_STRIP = 5
IMAGES_PER_SITE = 20
_FOCAL_MILLIMETRES = 20
_VIEW_WIDTH = HEIGHT * 34.6 / _FOCAL_MILLIMETRES
_STEP = (28.0, 13.0)  # between strips, and between a strip's images
_SITE_CORNER = np.array([-45.0, 85.0])  # its north-west corner, from its first camera
_SITE_SIZE = np.array([175.0, 120.0])


def write_flight(
    directory: Path, image_count: int, width: int = 1600, stains: int = 30, noise: float = 1.0, seed: int = 0
) -> dict[int, tuple[float, float]]:
    """Write images with drone metadata, and a detections.json whose boxes have an `object` id.

    Every second strip records a yaw that is 180 degrees off.

    Args:
        directory: The output directory.
        image_count: The number of images. Each 20 form a separate site.
        width: Of each image, in pixels.
        stains: The number of stains on each site.
        noise: Scales the errors: 1 m in each recorded coordinate, 2 degrees of yaw, and 5% of each box.
        seed: For the ground, the stains and the errors.

    Returns:
        Each object's true latitude and longitude.
    """
    random = np.random.default_rng(seed)
    (directory / "photos").mkdir(parents=True)
    scale = width / _VIEW_WIDTH
    size = (width, width * 9 // 16)
    ground_truth = {}
    entries = []
    for image_index in range(image_count):
        site, site_index = divmod(image_index, IMAGES_PER_SITE)
        site_origin = apply_offset(ORIGIN, np.array([site * SITE_SPACING, 0]))
        if site_index == 0:
            far_corner = _STEP * np.array(
                [math.ceil(min(image_count, IMAGES_PER_SITE) / IMAGES_PER_STRIP) - 1, IMAGES_PER_STRIP - 1]
            )
            points = _sample_stain_locations(stains, far_corner, random)
            ground = _draw_ground(points, scale, random)
            ground_truth |= {
                site * stains + index: apply_offset(site_origin, point) for index, point in enumerate(points)
            }
        strip, step = divmod(site_index, IMAGES_PER_STRIP)
        camera = _STEP * np.array([strip, step])
        yaw = random.normal(0, 4)
        to_image = _compute_ground_to_image(camera, yaw, scale, size)
        recorded_location = apply_offset(site_origin, camera + random.normal(0, noise, 2))
        recorded_yaw = yaw + random.normal(0, 2 * noise) + 180 * (strip % 2)
        path = f"photos/DJI_{image_index:04}.JPG"
        save_drone_image(cv2.warpAffine(ground, to_image, size), directory / path, recorded_location, recorded_yaw)

        boxes = []
        side = STAIN_SIDE * scale
        for index, point in enumerate(points):
            centre = to_image @ [*_to_ground_pixels(point, scale), 1]
            box = np.concatenate([centre - side / 2, centre + side / 2]) + random.normal(0, 0.05 * noise * side, 4)
            if box.min() >= 0 and (box[2:] <= size).all():
                score = round(random.uniform(0.5, 0.95), 2)
                boxes.append({"class": "stain", "xyxy": box.tolist(), "score": score, "object": site * stains + index})
        entries.append({"path": path, "width": size[0], "height": size[1], "boxes": boxes})
    write_detections(directory, entries)
    return ground_truth


def write_detections(directory: Path, entries: list[dict], **header: object) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "detections.json").write_text(
        json.dumps({"format_version": 2, "images": entries, "problems": [], "complete": True} | header)
    )


def save_drone_image(
    pixels: np.ndarray, path: Path, location: tuple[float, float], yaw: float, pitch: float = -90
) -> None:
    exif = Image.Exif()
    exif[Base.Make] = "DJI"
    exif[IFD.Exif] = {Base.FocalLengthIn35mmFilm: _FOCAL_MILLIMETRES, Base.DateTimeOriginal: "2026:05:04 10:20:30"}
    exif[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "N" if location[0] > 0 else "S",
        GPS.GPSLatitude: _to_sexagesimal(location[0]),
        GPS.GPSLongitudeRef: "E" if location[1] > 0 else "W",
        GPS.GPSLongitude: _to_sexagesimal(location[1]),
    }
    values = {"RelativeAltitude": HEIGHT, "GimbalYawDegree": yaw, "GimbalPitchDegree": pitch, "GimbalRollDegree": 0}
    attributes = " ".join(f'drone-dji:{name}="{value:+.2f}"' for name, value in values.items())
    Image.fromarray(pixels).save(path, quality=88, exif=exif, xmp=f"<rdf:Description {attributes}/>".encode())


def generate_texture(width: int, height: int, random: np.random.Generator) -> np.ndarray:
    """Return RGB noise with detail at several scales."""
    total = np.zeros((height // 4, width // 4, 3), np.float32)
    for grain in (2, 5, 12, 30):
        shape = (total.shape[0] // grain + 2, total.shape[1] // grain + 2, 3)
        total += cv2.resize(random.random(shape, np.float32), total.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.resize((total * 100 - 70).clip(0, 255).astype(np.uint8), (width, height))


def _to_sexagesimal(degrees: float) -> tuple[float, float, float]:
    minutes, seconds = divmod(abs(degrees) * 3600, 60)
    return *divmod(minutes, 60), round(seconds, 4)


def _sample_stain_locations(count: int, far_corner: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    points: list[np.ndarray] = []
    while len(points) < count:
        point = random.uniform((-25, -10), far_corner + np.array([25, 10]))
        if all(math.dist(point, other) > 1.5 * STAIN_SIDE for other in points):
            points.append(point)
    return points


def _to_ground_pixels(point: np.ndarray, scale: float) -> np.ndarray:
    """Convert metres east and north to pixels of the ground texture."""
    return (point - _SITE_CORNER) * (scale, -scale)


def _draw_ground(points: list[np.ndarray], scale: float, random: np.random.Generator) -> np.ndarray:
    """Draw identical stains, so that only their surroundings distinguish them."""
    ground = generate_texture(*(_SITE_SIZE * scale).astype(int), random)
    for point in points:
        centre = _to_ground_pixels(point, scale).round().astype(int).tolist()
        cv2.circle(ground, centre, round(STAIN_SIDE * scale / 2), (30, 24, 20), -1, cv2.LINE_AA)
    return ground


def _compute_ground_to_image(camera: np.ndarray, yaw: float, scale: float, size: tuple[int, int]) -> np.ndarray:
    below = _to_ground_pixels(camera, scale)
    matrix = cv2.getRotationMatrix2D(below.tolist(), yaw, 1)
    matrix[:, 2] += np.array(size) / 2 - below
    return matrix
