"""Surveys that are built in memory from one image, for the cases in which association has failed before."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from benchmarks.findings.synthetic_flight import ORIGIN
from sa_yolo.core.geodesy import apply_offset
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.io.camera import CaptureMetadata

_MISS_PROBABILITY = 0.2
_BOX_JITTER = 0.08  # of a box's side, with 0.5 pixels added


def create_image(
    pixels: np.ndarray, boxes: Sequence[ArrayLike], metres_east: float | None = None, class_name: str = "oil"
) -> SurveyImage:
    """Return an image that holds `pixels` as a JPEG, with a detection for each xyxy box."""
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=90)
    image = SurveyImage(f"{id(jpeg)}.jpg", pixels.shape[1], pixels.shape[0], stored_view=jpeg.getvalue)
    if metres_east is not None:
        image.capture = CaptureMetadata(None, *apply_offset(ORIGIN, np.array([metres_east, 0])))
    image.observations = [Observation(image, class_name, tuple(np.asarray(box, float).tolist()), 0.8) for box in boxes]
    return image


def perturb_image(
    pixels: np.ndarray, box: ArrayLike, shake: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return another exposure, with other lighting and noise, shifted by up to `shake` pixels, and the shifted box."""
    shift = random.uniform(-shake, shake, 2)
    size = pixels.shape[1::-1]
    shifted = cv2.warpAffine(pixels, np.column_stack([np.eye(2), shift]), size, borderMode=cv2.BORDER_REFLECT)
    gains = np.linspace(*random.uniform(0.55, 1.15, 2), size[0], dtype=np.float32)[:, None]
    noise = 4 * random.standard_normal((*pixels.shape[:2], 1), np.float32)
    return (shifted * gains + noise).clip(0, 255).astype(np.uint8), box + np.tile(shift, 2)


def create_fixed_camera_images(
    pixels: np.ndarray, box: ArrayLike, count: int, shake: float = 0, seed: int = 0
) -> list[SurveyImage]:
    """Return `count` exposures of one defect, whose box is jittered and sometimes missed."""
    random = np.random.default_rng(seed)
    images = []
    for _ in range(count):
        exposure, shifted_box = perturb_image(pixels, box, shake, random)
        sides = np.tile(shifted_box[2:] - shifted_box[:2], 2)
        jittered_box = shifted_box + random.normal(0, 0.5 + _BOX_JITTER * sides)
        images.append(create_image(exposure, [] if random.random() < _MISS_PROBABILITY else [jittered_box]))
    return images


def create_zoom_pair(pixels: np.ndarray, box: ArrayLike, zoom: float, width: int, seed: int = 0) -> list[SurveyImage]:
    """Return a wide and a zoomed image of `box` in the large image `pixels`, both `width` pixels wide."""
    random = np.random.default_rng(seed)
    full_size = np.array(pixels.shape[1::-1])
    size = (width, round(width * full_size[1] / full_size[0]))
    corners = np.reshape(box, (2, 2))
    images = []
    for crop_size in (full_size, (full_size / zoom).astype(int)):
        centre = corners.mean(axis=0) + random.uniform(-0.1, 0.1, 2) * crop_size
        left, top = start = (centre - crop_size / 2).clip(0, full_size - crop_size).astype(int)
        crop = Image.fromarray(pixels[top : top + crop_size[1], left : left + crop_size[0]]).resize(size)
        view, view_box = perturb_image(np.asarray(crop), ((corners - start) * size / crop_size).ravel(), 0, random)
        sides = np.tile(view_box[2:] - view_box[:2], 2)
        images.append(create_image(view, [view_box + random.normal(0, _BOX_JITTER / 2 * sides)]))
    return images
