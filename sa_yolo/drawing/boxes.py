"""Draw boxes, polygons and class names on images."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import Rings, transform_polygons
from sa_yolo.drawing.fonts import can_draw_text, get_font_for_text
from sa_yolo.drawing.polygons import draw_polygon
from sa_yolo.io.images import decode_image

_CLASS_COLORS = (
    "#ff3b30",
    "#00b8f0",
    "#ffcc00",
    "#34c759",
    "#d65cff",
    "#ff8c1a",
    "#2de0c0",
    "#ff7eb6",
    "#8c9eff",
    "#b5d916",
)
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])
_MAX_SMALL_BOX_AREA = 60  # in units of the squared text height
_CROP_SCALE = 1.8  # a crop's side divided by its box's
_OUTLINE_OFFSETS = np.array([-3, -3, 2, 2])  # moves a crop's box outline outward, so that it does not cover the defect


def get_class_color(label: int) -> str:
    """Return the hex color of a class, which all annotated images and plots share."""
    return _CLASS_COLORS[label % len(_CLASS_COLORS)]


def draw_boxes(
    pixels: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    names: Sequence[str],
    scores: np.ndarray | None = None,
    polygons: Iterable[Rings | None] = (),
) -> Image.Image:
    """Return a copy of an image with boxes, each captioned with its class unless that would cover a small box.

    Args:
        pixels: uint8 (height, width, 3) RGB.
        boxes: (n, 4) xyxy pixels, by descending priority.
        labels: (n,) indices into `names`.
        names: The class names.
        scores: (n,), appended to the captions if provided.
        polygons: Each box's rings, or None, to draw as a translucent region.

    Example:
        >>> draw_boxes(np.zeros((64, 64, 3), np.uint8), np.float32([[8, 20, 40, 50]]), np.int64([0]), ["oil"]).size
        (64, 64)
    """
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    text_size = max(11, min(max(image.size) // 70, min(image.size) // 8))
    line_width = max(2, text_size // 8)
    for rings, label in zip(polygons, labels.tolist(), strict=False):
        if rings:
            draw_polygon(image, rings, get_class_color(label), line_width // 2)
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        draw.rectangle(
            np.add(box, _OUTWARD_SIGNS * line_width).tolist(), outline=get_class_color(label), width=line_width
        )

    # A caption may overlap a large box, such as an insulator's, but never a small box or another caption.
    is_small = compute_areas(boxes) < _MAX_SMALL_BOX_AREA * text_size**2
    occupied = boxes[is_small] + _OUTWARD_SIGNS * line_width
    for index in range(len(boxes)):  # earlier boxes have priority
        label = int(labels[index])
        text = _get_drawable_name(names[label], label)
        if scores is not None:
            text += f" {scores[index]:.2f}"
        font = get_font_for_text(text, text_size)
        _, _, text_width, text_height = draw.textbbox((0, 0), text, font)
        width = text_width + 4
        height = max(text_height, text_size) + 2
        caption_box = _find_caption_box(
            boxes[index] + _OUTWARD_SIGNS * (line_width + 1), (width, height), image.size, occupied
        )
        if caption_box is not None:
            occupied = np.vstack([occupied, caption_box])
            left, top, right, bottom = caption_box.tolist()
            draw.rectangle((left, top, right - 1, bottom - 1), fill=get_class_color(label))
            draw.text((left + 2, top), text, fill="black", font=font)
    return image


def _find_caption_box(
    box: np.ndarray, size: tuple[float, float], image_size: tuple[int, int], occupied: np.ndarray
) -> np.ndarray | None:
    """Return a caption box adjacent to `box` that overlaps none of `occupied`, or None if there is none."""
    left, top, right, bottom = box.tolist()
    width, height = size
    above_and_below = [(x, y) for y in (top - height, bottom) for x in (left, right - width)]
    corners = np.array([*above_and_below, (right, top), (left - width, top)])
    corners = corners.clip(0, np.maximum(np.subtract(image_size, size), 0))
    candidates = np.hstack([corners, corners + size])
    is_free = ~compute_pairwise_ioa(candidates, occupied).any(axis=1)
    return candidates[is_free.argmax()] if is_free.any() else None


def iterate_box_crops(
    image: np.ndarray | str | Path,
    size: tuple[int, int],
    boxes: np.ndarray,
    labels: Sequence[int],
    side: int,
    polygons: Sequence[Rings | None] = (),
) -> Iterator[Image.Image]:
    """Yield a square crop around each box, with the box drawn on it.

    Args:
        image: The pixels at any scale, or the file, which is decoded at the lowest sufficient resolution.
        size: The original image's (width, height), to which `boxes` refer.
        boxes: (n, 4) xyxy pixels.
        labels: Each box's class index, which selects its color.
        side: The side of each crop, in pixels.
        polygons: Each box's rings, or None, to draw as a translucent region.
    """
    pixels = (
        image if isinstance(image, np.ndarray) else decode_image(image, compute_crop_decode_size(size, boxes, side))
    )
    scale = pixels.shape[1] / size[0]
    image_size = np.array([pixels.shape[1], pixels.shape[0]])
    crop_sides = _compute_crop_sides(boxes, side) * scale
    for box, crop_side, label, rings in zip_longest(boxes * scale, crop_sides, labels, polygons):
        extent = np.minimum(math.ceil(crop_side), image_size)
        center = (box[:2] + box[2:]) / 2
        left, top = (center - extent / 2).clip(0, image_size - extent).astype(int)
        width, height = extent.tolist()
        letterbox = Letterbox(width, height, side)
        crop = Image.fromarray(letterbox.create_input(pixels[top : top + height, left : left + width]))
        if rings:
            crop_rings = transform_polygons(rings, scale, -np.array([left, top]))
            crop_rings = transform_polygons(crop_rings, letterbox.scale_factors[:2], np.array(letterbox.offset))
            draw_polygon(crop, crop_rings, get_class_color(label), 1)
        outline = letterbox.map_to_input(box - np.array([left, top, left, top])) + _OUTLINE_OFFSETS
        ImageDraw.Draw(crop).rectangle(outline.tolist(), outline=get_class_color(label), width=2)
        yield crop


def compute_crop_decode_size(size: tuple[int, int], boxes: np.ndarray, side: int) -> int:
    """Return the smallest decoding long side at which crops of `side` pixels lose no detail."""
    return math.ceil(max(size) * side / _compute_crop_sides(boxes, side).min())


def _compute_crop_sides(boxes: np.ndarray, side: int) -> np.ndarray:
    """Return each crop's side in the original image's pixels. Upscaling is limited to a factor of 2."""
    long_sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    return np.maximum(long_sides * _CROP_SCALE, side / 2)


@cache
def _get_drawable_name(name: str, label: int) -> str:
    if can_draw_text(name):
        return name
    message = f"No installed font has the glyphs of {name!r}, so it is drawn as class {label}. Install a Noto font."
    warnings.warn(message, stacklevel=1)
    return f"class {label}"
