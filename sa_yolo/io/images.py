"""Decode image files to EXIF-transposed 8-bit RGB, and save images atomically."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from sa_yolo.core.errors import UserError
from sa_yolo.io.file_types import IMAGE_SUFFIXES, JPEG_SUFFIXES, UNSUPPORTED_SUFFIXES, get_suffix
from sa_yolo.io.files import open_atomic
from sa_yolo.io.high_bit_depth import GDAL_NO_DATA_TAG, normalize_bands, parse_no_data_value
from sa_yolo.io.image_loading import (
    DECODING_ERRORS,
    OversizedImageError,
    UnreadableImageError,
    iterate_pages,
    open_image,
)

__all__ = [
    "ANNOTATED_IMAGE_COMMENT",
    "IMAGE_SUFFIXES",
    "UNSUPPORTED_SUFFIXES",
    "ImageHeader",
    "OversizedImageError",
    "UnreadableImageError",
    "convert_to_rgb",
    "decode_image",
    "encode_image",
    "has_multiple_pages",
    "read_header",
    "read_pages",
    "save_image",
]

# The JPEG comment of annotated images. It distinguishes them from originals, wherever they are copied.
ANNOTATED_IMAGE_COMMENT = b"Annotated by sa_yolo"

_Path = str | os.PathLike[str]
_JPEG_END = b"\xff\xd9"
_STRIP_PIXELS = 1 << 20
# The transposition that each EXIF orientation requires.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageHeader(NamedTuple):
    """An image's size after EXIF transposition, and its EXIF orientation (1 to 8)."""

    width: int
    height: int
    orientation: int


def read_header(path: _Path) -> ImageHeader:
    """Read an image's size and orientation. Pixels are decoded only if the file appears truncated.

    Raises:
        UnreadableImageError: If the file is corrupt, is not an image, or is an annotated image from sa_yolo.
        OversizedImageError: If it has more than 300 megapixels.
    """
    with open_image(path) as image:
        if image.info.get("comment") == ANNOTATED_IMAGE_COMMENT:
            raise UnreadableImageError("a picture that sa_yolo drew boxes on; use the photo that it was made from")
        width, height = image.size
        orientation = _read_orientation(image)
        if orientation > 4 and image.format != "TIFF":  # Pillow already transposes a TIFF's size
            width, height = height, width
        if image.format == "JPEG":
            _check_jpeg_complete(image)
        return ImageHeader(width, height, orientation)


def decode_image(path: _Path | bytes, long_side: int | None = None, page: int | None = None) -> np.ndarray:
    """Decode an image file.

    Args:
        path: The image file, or its content.
        long_side: Allows faster, reduced-size JPEG decoding, with a long side of at least this many pixels.
        page: The 1-based page of a multi-page file. By default the primary image.

    Returns:
        EXIF-transposed RGB pixels, uint8 (H, W, 3).

    Example:
        >>> decode_image("image.jpg", long_side=640).shape  # doctest: +SKIP
        (750, 1000, 3)
    """
    with open_image(path) as image:
        if page is not None and next(islice(iterate_pages(image), page - 1, None), None) is None:
            raise UnreadableImageError(f"has no page {page}")
        if long_side is not None:
            width, height = (math.ceil(side * long_side / max(image.size)) for side in image.size)
            image.draft("RGB", (width, height))
        return _decode_pixels(image, path)


def has_multiple_pages(path: _Path) -> bool:
    """Return whether the file contains several images, as a TIFF stack, a HEIC burst or an animation does."""
    if get_suffix(path) in JPEG_SUFFIXES:
        return False
    page_count = 0
    try:
        with open_image(path) as image:
            for _ in islice(iterate_pages(image), 2):
                page_count += 1
    except UserError:
        return page_count > 0  # the second page is corrupt, which `read_pages` will report
    return page_count > 1


def read_pages(path: _Path, start_index: int = 0) -> Iterator[np.ndarray]:
    """Yield each page from the 0-based `start_index` on, as uint8 RGB (H, W, 3)."""
    with open_image(path) as image:
        for page in islice(iterate_pages(image), start_index, None):
            yield _decode_pixels(page, path)


def convert_to_rgb(image: Image.Image) -> np.ndarray:
    """Convert a Pillow image to EXIF-transposed uint8 RGB (H, W, 3). Alpha is dropped, to keep the captured colours."""
    image.load()  # also applies a TIFF's orientation
    no_data = _read_no_data_value(image)
    is_unsigned = hasattr(image, "tag_v2") and image.tag_v2.get(Base.SampleFormat, (1,)) == (1,)
    is_white_zero = hasattr(image, "tag_v2") and image.tag_v2.get(Base.PhotometricInterpretation) == 0
    orientation = _read_orientation(image)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])

    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)[..., None]
        if image.mode == "I" and is_unsigned:  # Pillow has only signed 32-bit integers
            samples = samples.view(np.uint32)
        gray = normalize_bands(samples, None, no_data)
        return np.repeat(255 - gray if is_white_zero else gray, 3, axis=2)  # Pillow inverts only up to 8 bits
    if image.mode == "P":
        image = image.convert("RGBA")
    if image.width * image.height <= _STRIP_PIXELS:
        return _to_rgb_array(image)

    # Pillow makes two copies when converting to an array, so a large image is converted in strips.
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        pixels[top:bottom] = _to_rgb_array(image.crop((0, top, image.width, bottom)))
    return pixels


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Write a PNG if `path` ends in .png, or else a JPEG, atomically. `options` are passed to Pillow."""
    # When saving to a file, Pillow does not detect a short write on a full disk.
    content = encode_image(image, "PNG" if path.suffix == ".png" else "JPEG", **options)
    with open_atomic(path, durable=False) as file:
        file.write(content)


def encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, image_format, **options)
    return encoded.getvalue()


def _to_rgb_array(image: Image.Image) -> np.ndarray:
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_pixels(image: Image.Image, path: _Path | bytes) -> np.ndarray:
    return _decode_16_bit_colour(image, path) if _is_16_bit_colour(image) else convert_to_rgb(image)


def _read_orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    # The PNG plugin's getexif decodes all pixels to reach trailing EXIF, so it runs only if there is some.
    is_undecoded_png = image.format == "PNG" and bool(getattr(image, "tile", None))
    skips_pixels = is_undecoded_png and not _has_trailing_exif(image)
    with suppress(*DECODING_ERRORS):  # corrupt EXIF does not affect the pixels
        exif = Image.Image.getexif(image) if skips_pixels else image.getexif()
        if exif.get(Base.Orientation) in _EXIF_TRANSPOSES:
            return int(exif[Base.Orientation])
    return 1


def _has_trailing_exif(png: Image.Image) -> bool:
    """Scan a PNG's chunk headers for EXIF after the pixel data. A truncated file raises struct.error."""
    file = png.fp  # type: ignore[attr-defined]
    file.seek(8)
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type in (b"eXIf", b"IEND"):
            return chunk_type == b"eXIf" and "exif" not in png.info
        file.seek(length + 4, io.SEEK_CUR)


def _check_jpeg_complete(jpeg: Image.Image) -> None:
    file = jpeg.fp  # type: ignore[attr-defined]
    file.seek(-len(_JPEG_END), io.SEEK_END)
    if file.read() != _JPEG_END:  # either truncated, or followed by vendor data
        jpeg.draft("L", (1, 1))
        jpeg.load()


def _read_no_data_value(image: Image.Image) -> float | None:
    """Return the no-data value of a GeoTIFF or a greyscale PNG."""
    raw_value = getattr(image, "tag_v2", {}).get(GDAL_NO_DATA_TAG, image.info.get("transparency"))
    return parse_no_data_value(raw_value)


def _is_16_bit_colour(image: Image.Image) -> bool:
    """Return whether this is a 16-bit colour image, of which Pillow would keep only the high byte."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(Base.BitsPerSample, ())  # type: ignore[attr-defined]
    return image.format == "PNG" and ";16" in str(image.tile[0].args)  # type: ignore[attr-defined]


def _declares_alpha(image: Image.Image) -> bool:
    """A TIFF's extra band of the unspecified type, 0, holds data such as near-infrared."""
    return image.format != "TIFF" or image.tag_v2.get(Base.ExtraSamples) != (0,)  # type: ignore[attr-defined]


def _decode_16_bit_colour(image: Image.Image, path: _Path | bytes) -> np.ndarray:
    import cv2

    index = image.tell()
    content = np.frombuffer(path, np.uint8) if isinstance(path, bytes) else np.memmap(path, np.uint8, "r")
    is_decoded, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(index, index + 1))
    if not is_decoded:
        raise UnreadableImageError("cannot be read (damaged 16-bit image)")
    samples = pages[0]
    rgb_samples = samples[..., 2::-1]  # from OpenCV's BGR or BGRA
    alpha = samples[..., 3] if samples.shape[2] == 4 and _declares_alpha(image) else None
    pixels = normalize_bands(rgb_samples, alpha, _read_no_data_value(image))

    orientation = _read_orientation(image)
    if orientation in _EXIF_TRANSPOSES and image.format != "TIFF":  # OpenCV already transposes a TIFF
        return np.asarray(Image.fromarray(pixels).transpose(_EXIF_TRANSPOSES[orientation]))
    return pixels
