"""Read the GeoTIFFs that Pillow cannot, such as 64-bit floats and temperatures with an alpha band."""

import math
from typing import BinaryIO

import numpy as np
from PIL import Image

from sa_yolo.io.high_bit_depth import GDAL_NO_DATA_TAG, normalize_bands, parse_no_data_value


def open_geotiff(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Return the raster as an 8-bit image without metadata. Raise ValueError, with the cause, if it is unsupported."""
    try:
        import tifffile
    except ImportError:
        raise ValueError("this kind of TIFF needs the package tifffile; install it with pip") from None

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
        if len(pages) != 1 or pages[0].is_dng:
            raise ValueError("it is damaged, or a RAW file, or has several pages of a kind that is read only singly")
        (page,) = pages
        channel_count = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else 1
        if page.samplesperpixel > channel_count + 1:
            raise ValueError(f"it has {page.samplesperpixel} bands; export one of them, or three as RGB")
        if math.prod(page.shaped) > max_pixels * page.samplesperpixel:
            raise Image.DecompressionBombError
        has_alpha = any(page.extrasamples)
        no_data = parse_no_data_value(page.tags.valueof(GDAL_NO_DATA_TAG))
        try:
            samples = page.asarray()
        except ImportError:
            raise ValueError("its compression needs the package imagecodecs; install it with pip") from None
        bands = np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else samples[..., None]

    alpha = bands[..., -1] if has_alpha else None
    pixels = normalize_bands(bands[..., :channel_count], alpha, no_data)
    return Image.fromarray(pixels if channel_count == 3 else pixels[..., 0])
