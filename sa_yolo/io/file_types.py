"""File type classification by suffix."""

import os
from collections.abc import Collection


def _parse_suffixes(extensions: str) -> frozenset[str]:
    return frozenset(f".{extension}" for extension in extensions.split())


JPEG_SUFFIXES = _parse_suffixes("jpg jpeg jpe jfif mpo")
HEIF_SUFFIXES = _parse_suffixes("heic heif hif")
IMAGE_SUFFIXES = JPEG_SUFFIXES | HEIF_SUFFIXES | _parse_suffixes("png webp tif tiff bmp avif gif jp2 pgm ppm pnm")
VIDEO_SUFFIXES = _parse_suffixes(
    "mp4 m4v mov qt 3gp 3g2 f4v avi divx mkv webm wmv asf flv ogv mxf dv dav "
    "mpg mpeg mpe m2v vob mod tod ts mts m2ts m2t h264 264 h265 265 hevc mjpeg mjpg y4m ivf"
)

RAW_SUFFIXES = _parse_suffixes(
    "dng cr2 cr3 crw nef nrw arw sr2 srf raf orf rw2 rwl pef srw x3f 3fr iiq gpr erf kdc dcr mef mos mrw raw"
)
_PROCESSED_SUFFIXES = JPEG_SUFFIXES | HEIF_SUFFIXES | _parse_suffixes("tif tiff")
# Unsupported image formats: those of editors, map servers, panoramic cameras and thermal camera software.
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | _parse_suffixes(
    "jxl jxr psd exr hdr ecw sid insv 360 seq csq fff is2 is3 irb bmt ravi"
)
# Thumbnails and proxy videos that cameras save beside an image or video.
PREVIEW_SUFFIXES = _parse_suffixes("thm scr lrv lrf")
# Labels, logs and similar files, which are never probed for image content.
DOCUMENT_SUFFIXES = _parse_suffixes(
    "txt xml json jsonl csv yaml yml md html xmp srt log kml gpx mrk obs nav wav mp3 pdf zip"
)


def get_suffix(path: str | os.PathLike[str]) -> str:
    """Return the lower-case suffix of `path`, including the dot."""
    return os.path.splitext(path)[1].lower()


def find_redundant_raw_files(paths: Collection[str]) -> set[str]:
    """Return the RAW files that have a JPEG, HEIF or TIFF with the same stem in the same directory.

    Example:
        >>> find_redundant_raw_files(["a.DNG", "a.JPG", "b.DNG"])
        {'a.DNG'}
    """
    raw_paths = [path for path in paths if get_suffix(path) in RAW_SUFFIXES]
    if not raw_paths:
        return set()
    processed_stems = {_get_capture_key(path) for path in paths if get_suffix(path) in _PROCESSED_SUFFIXES}
    return {path for path in raw_paths if _get_capture_key(path) in processed_stems}


def _get_capture_key(path: str) -> str:
    return os.path.splitext(os.path.abspath(path))[0].casefold()
