"""Open an image with Pillow, enforce the pixel limit, and convert every decoding error to a UserError."""

import io
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import BinaryIO

from PIL import Image
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile

from sa_yolo.core.errors import UserError
from sa_yolo.io.file_types import RAW_SUFFIXES, UNSUPPORTED_SUFFIXES, get_suffix
from sa_yolo.io.geotiff import open_geotiff

MAX_PIXELS = 300_000_000
# The exceptions that Pillow and its plugins raise on a corrupt file.
DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    ArithmeticError,
    struct.error,
    zlib.error,
)

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FORMATS = ("PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_RAW_MESSAGE = "a RAW file, which is not decoded; export it as JPEG or TIFF"
_BUFFER_BYTES = 4096  # most headers fit
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF page's subfile type
_MAX_PIXELS_PER_BYTE = 100  # above the compression ratio of a blank JPEG
_DECOMPRESSION_BOMB_ERRORS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_limit_lock = threading.RLock()


class UnreadableImageError(UserError):
    """The file is corrupt or not an image. The message gives the cause, and the caller adds the path.

    detections.json stores these messages.
    """


class OversizedImageError(UserError):
    """The image has more than `MAX_PIXELS`."""

    def __init__(self) -> None:
        super().__init__(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels; shrink or cut it")


@contextmanager
def open_image(path: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    """Open an image at its first page, without decoding it. `path` may also be the file's content, as bytes.

    Raises:
        UnreadableImageError: If opening fails, or if decoding fails inside the block.
        OversizedImageError: If the image has more than `MAX_PIXELS`.
    """
    suffix = "" if isinstance(path, bytes) else get_suffix(path)
    if suffix in RAW_SUFFIXES:  # Pillow would open many of them and return the embedded preview
        raise UnreadableImageError(_RAW_MESSAGE)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise UnreadableImageError(f"{suffix} files are not decoded; export it as JPEG, TIFF or MP4")
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb", buffering=_BUFFER_BYTES) as file:
            image = _identify_image(file)
            if image.format == "TIFF":
                _skip_previews(image)
            with _apply_pixel_limit(image):
                yield image
    except UserError:
        raise
    except MemoryError:
        raise UnreadableImageError("too large for this machine's free memory; shrink or cut it") from None
    except _DECOMPRESSION_BOMB_ERRORS:
        raise OversizedImageError from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not a JPEG, PNG, WebP, TIFF, HEIC or other image that can be read") from None
    except DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise UnreadableImageError(f"cannot be read ({cause})") from None


def iterate_pages(image: Image.Image) -> Iterator[Image.Image]:
    """Seek an open image to each page in order, skipping previews, overviews and masks."""
    if not getattr(image, "is_animated", False):
        yield image
        return
    index = 0
    while _seek_page(image, index):
        if not _is_preview(image):
            with _apply_pixel_limit(image):
                yield image
        index += 1


def _identify_image(file: BinaryIO) -> Image.Image:
    signature = file.read(32)
    byte_count = file.seek(0, io.SEEK_END)
    file.seek(0)
    if signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and b"avif" not in signature:
        return _open_heif(file)
    if signature[8:11] == b"CR\x02":  # Canon RAW with another suffix
        raise UnreadableImageError(_RAW_MESSAGE)
    limit = Image.MAX_IMAGE_PIXELS
    if limit is None or byte_count * _MAX_PIXELS_PER_BYTE < limit:
        with suppress(*_DECOMPRESSION_BOMB_ERRORS):
            return _open_with_pillow(file, signature)
    with _override_pixel_limit():
        file.seek(0)
        return _open_with_pillow(file, signature)


def _open_with_pillow(file: BinaryIO, signature: bytes) -> Image.Image:
    if signature.startswith(_JPEG_SIGNATURE):
        # Image.open would also list a camera JPEG's MPO frames, which are previews and depth maps.
        return JpegImageFile(file)
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if not signature.startswith(_TIFF_SIGNATURES):
            raise
        return open_geotiff(file, MAX_PIXELS)
    return open_geotiff(file, MAX_PIXELS) if _is_planar_16_bit(image) else image


def _is_planar_16_bit(image: Image.Image) -> bool:
    """Return whether this is a 16-bit colour TIFF in planar layout, which both Pillow and OpenCV misread."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(Base.PlanarConfiguration) == 2
    return is_planar and image.mode in ("RGB", "RGBA") and 16 in tags.get(Base.BitsPerSample, ())


def _open_heif(file: BinaryIO) -> Image.Image:
    """Use the plugin's class directly, because registering the plugin would change Pillow's global state."""
    try:
        from pi_heif import HeifImageFile
    except ImportError:
        raise UnreadableImageError("reading HEIC needs the package pi-heif; install it with pip") from None
    return HeifImageFile(file)


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Raise Pillow's lower pixel limit to `MAX_PIXELS` within the block. Pillow has no per-call limit."""
    with _limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None if previous_limit is None else max(previous_limit, MAX_PIXELS)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _seek_page(image: Image.Image, index: int) -> bool:
    """Return False if `index` is past the last page."""
    try:
        with _override_pixel_limit():
            image.seek(index)
    except EOFError:
        return False
    return True


def _is_preview(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    return bool(tags.get(Base.NewSubfileType, 0) & _PREVIEW_OR_MASK)


def _skip_previews(tiff: Image.Image) -> None:
    if Base.DNGVersion in tiff.tag_v2:  # type: ignore[attr-defined]
        raise UnreadableImageError(_RAW_MESSAGE)
    while _is_preview(tiff):
        if not _seek_page(tiff, tiff.tell() + 1):
            raise UnreadableImageError(
                "only a preview in it can be read; if it is a RAW file, export it as JPEG or TIFF"
            )


def _apply_pixel_limit(image: Image.Image) -> AbstractContextManager[None]:
    """Raise OversizedImageError above `MAX_PIXELS`, or else return a context in which Pillow can decode `image`."""
    pixel_count = image.width * image.height
    if pixel_count > MAX_PIXELS:
        raise OversizedImageError
    # Pillow 11 checks a TIFF's size only when it decodes it.
    exceeds_pillow_limit = pixel_count > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    return _override_pixel_limit() if exceeds_pillow_limit and image.format == "TIFF" else nullcontext()
