"""JPEG decoding that scales across threads.

Pillow holds the GIL while it converts an image to an array, which would stall the threads that feed a GPU. OpenCV
uses the same libjpeg-turbo, and releases the GIL throughout.
"""

from pathlib import Path

import cv2
import numpy as np

from sa_yolo.io.image_loading import open_image
from sa_yolo.io.images import decode_image, read_header


def decode_without_gil(path: str | Path, long_side: int) -> np.ndarray:
    """Decode like `io.images`. Only an unrotated RGB JPEG that is needed at full size goes through OpenCV."""
    header = read_header(path)  # which rejects a truncated file
    if header.orientation == 1 and 2 * long_side > max(header.width, header.height):
        with open_image(path) as image:
            if image.format in ("JPEG", "MPO") and image.mode == "RGB":
                pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
                if pixels is not None:
                    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
    return decode_image(path, long_side)
