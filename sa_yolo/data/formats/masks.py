"""Decode binary masks, and convert each to a bounding box and polygons that fill exactly its pixels.

faster-coco-eval decodes all run-length encodings (RLE). Other tools' encodings are first converted to COCO's counts.
It is imported lazily, so that a dataset without masks is read without its import time.
"""

import base64
import io
import re
import zlib
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from sa_yolo.core.polygons import Rings, convert_to_geometry, convert_to_rings, trace_polygons, transform_polygons
from sa_yolo.data.formats.errors import FileLocation, LabelFileError
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.io.image_loading import DECODING_ERRORS, MAX_PIXELS

_MAX_STRIP_PIXELS = 2**21  # tracing takes about 40 bytes per pixel
_PNG_SIGNATURE = b"\x89PNG"
_MAX_PNG_BYTES = 64 * 2**20  # after zlib decompression
_BRUSH_CHANNEL_COUNT = 4  # Label Studio encodes RGBA
_COMPRESSED_COUNTS = re.compile(r"[0-o]*")  # the 64 characters of COCO's compressed RLE


def convert_mask_to_shape(
    name: str, mask: np.ndarray, location: FileLocation, origin: Sequence[float] = (0, 0)
) -> RawShape:
    """Convert all nonzero pixels of a mask to one shape.

    Args:
        name: The class name.
        mask: A binary array of shape (height, width).
        location: The mask's location in its label file.
        origin: The image coordinates (x, y) of the mask's top-left pixel.
    """
    pixels = np.ascontiguousarray(mask, np.uint8)
    left, top, width, height = cv2.boundingRect(pixels) if pixels.size else (0, 0, 0, 0)
    x, y = origin[0] + left, origin[1] + top
    box = (x, y, x + width, y + height)
    if not width:
        return RawShape(name, box, location)
    rings = _trace_in_strips(pixels[top : top + height, left : left + width])
    return RawShape(name, box, location, transform_polygons(rings, shift=np.array([x, y])))


def _trace_in_strips(pixels: np.ndarray) -> Rings:
    """Trace a large mask in horizontal strips, to bound the memory, and join their polygons."""
    height, width = pixels.shape
    strip_height = max(1, _MAX_STRIP_PIXELS // width)
    rings = []
    for top in range(0, height, strip_height):
        rings += transform_polygons(trace_polygons(pixels[top : top + strip_height] > 0), shift=np.array([0, top]))
    return rings if height <= strip_height else convert_to_rings(convert_to_geometry(rings))


def decode_cvat_rle(
    name: str, counts: Sequence[int], size: Sequence[int], location: FileLocation, origin: Sequence[float]
) -> RawShape:
    """Decode CVAT's RLE: row-major `counts` that start with background, for a `size` of (width, height)."""
    width, height = size
    _check_size(width, height, location)
    first_row, rows = _decode_foreground_lines(counts, height, width, location)
    return convert_mask_to_shape(name, rows, location, (origin[0], origin[1] + first_row))


def decode_coco_rle(name: str, segmentation: dict, location: FileLocation) -> RawShape:
    """Decode COCO's RLE: column-major `counts` that start with background, as a list or a compressed string."""
    height, width = map(int, segmentation["size"])
    _check_size(width, height, location)
    counts = segmentation["counts"]
    if isinstance(counts, str):
        counts = _decompress_counts(counts, width, height, location)
    first_column, columns = _decode_foreground_lines(counts, width, height, location)
    return convert_mask_to_shape(name, columns.T, location, (first_column, 0))


def decode_brush_rle(name: str, encoded: Sequence[int], size: Sequence[int], location: FileLocation) -> RawShape:
    """Decode Label Studio's brush: an RGBA image of `size` (width, height), in thi.ng's rle-pack encoding."""
    width, height = size
    reader = _BitReader(bytes(encoded))
    value_count = reader.read_integer(32)
    if value_count != width * height * _BRUSH_CHANNEL_COUNT:
        raise LabelFileError(
            f"its mask does not match the image size {width}x{height}: it has {value_count} RGBA values", location
        )
    value_bits = reader.read_integer(5) + 1
    length_bits = [reader.read_integer(4) + 1 for _ in range(4)]

    counts = [0]  # in pixels, alternating between background and foreground
    position = 0
    while position < value_count:
        is_repeated = reader.read_integer(1)
        length = reader.read_integer(length_bits[reader.read_integer(2)]) + 1
        literal_count, repeat_count = (1, length) if is_repeated else (length, 1)
        for _ in range(literal_count):
            is_foreground = reader.read_integer(value_bits) > 0
            end = min(position + repeat_count, value_count)
            alpha_count = end // _BRUSH_CHANNEL_COUNT - position // _BRUSH_CHANNEL_COUNT  # alpha is the last channel
            position = end
            is_last_run_foreground = len(counts) % 2 == 0
            if is_foreground == is_last_run_foreground:
                counts[-1] += alpha_count
            elif alpha_count:
                counts.append(alpha_count)
    return decode_cvat_rle(name, counts, size, location, (0, 0))


def decode_base64_png(text: str, location: FileLocation) -> np.ndarray:
    """Decode a base64 PNG to a boolean mask (height, width). It may have a `data:` header, or be zlib-compressed."""
    try:
        content = base64.b64decode(text.rpartition(",")[2])
        if not content.startswith(_PNG_SIGNATURE):
            content = zlib.decompressobj().decompress(content, _MAX_PNG_BYTES)
        png = PngImageFile(io.BytesIO(content))
        _check_size(png.width, png.height, location)
        return np.asarray(_extract_mask_channel(png)) > 0
    except (*DECODING_ERRORS, zlib.error):
        raise LabelFileError("its mask is damaged: it is not a valid base64 PNG", location) from None


def _extract_mask_channel(png: Image.Image) -> Image.Image:
    return png.convert("RGBA").getchannel("A") if png.has_transparency_data else png.convert("L")


def _check_size(width: int, height: int, location: FileLocation) -> None:
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise LabelFileError(f"its mask is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels", location)


def _decompress_counts(text: str, width: int, height: int, location: FileLocation) -> list[int]:
    """Parse COCO's compressed `counts` without allocating the mask."""
    # `faster_coco_eval.mask` does not re-export this function.
    from faster_coco_eval.mask_api_new_cpp import toUncompressedRLE

    error = LabelFileError(
        f"its mask is damaged: `counts` is not valid RLE for {width}x{height} ({text[:30]!r})", location
    )
    if not _COMPRESSED_COUNTS.fullmatch(text):  # the library would decode other characters silently
        raise error
    try:
        return toUncompressedRLE([{"size": [height, width], "counts": text}])[0]["counts"]
    except (ValueError, RuntimeError):
        raise error from None


def _decode_foreground_lines(
    counts: Sequence[int], line_count: int, line_length: int, location: FileLocation
) -> tuple[int, np.ndarray]:
    """Decode only the lines (rows or columns) that the foreground spans, since a large image is mostly background.

    `counts` are validated before they reach native code. They may omit the final background run.

    Returns:
        The index of the first decoded line, and the pixels, of shape (decoded lines, `line_length`).
    """
    from faster_coco_eval import mask as coco_mask

    lengths = np.array(counts, np.int64)
    area = line_count * line_length
    if lengths.ndim != 1 or not ((lengths >= 0) & (lengths <= area)).all() or lengths.sum() > area:
        raise LabelFileError(
            f"its mask is damaged: run lengths must be non-negative and sum to at most {area}", location
        )
    lengths = lengths[: len(lengths) // 2 * 2]  # drop the final background run
    if not lengths[1::2].any():
        return 0, np.zeros((0, line_length), np.uint8)

    first_line, lengths[0] = divmod(int(lengths[0]), line_length)
    pixel_count = int(lengths.sum())
    padding = -pixel_count % line_length
    size = [line_length, (pixel_count + padding) // line_length]  # the library decodes lines as columns
    rle = coco_mask.frPyObjects({"size": size, "counts": [*lengths.tolist(), padding]}, *size)
    return first_line, coco_mask.decode(rle).T


class _BitReader:
    """Reads unsigned integers of any bit width, most significant bit first."""

    def __init__(self, content: bytes) -> None:
        self._bits = format(int.from_bytes(content, "big"), f"0{8 * len(content)}b")
        self._position = 0

    def read_integer(self, bit_count: int) -> int:
        start = self._position
        self._position += bit_count
        if self._position > len(self._bits):
            raise ValueError("the brush mask is truncated")
        return int(self._bits[start : self._position], 2)
