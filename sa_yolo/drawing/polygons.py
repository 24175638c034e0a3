"""Draw an instance's polygon as a translucent region."""

import numpy as np
from PIL import Image, ImageDraw

from sa_yolo.core.polygons import Rings, compute_polygon_bounds, fill_polygons, transform_polygons

_FILL_ALPHA = np.uint8(72)  # of 255, low enough for a stain to stay visible


def draw_polygon(image: Image.Image, rings: Rings, color: str, line_width: int) -> None:
    """Fill the region in place, except its holes, and stroke each ring."""
    bounds = compute_polygon_bounds(rings).reshape(2, 2).clip(0, image.size)
    start, end = np.floor(bounds[0]).astype(int), np.ceil(bounds[1]).astype(int)
    alpha = fill_polygons(transform_polygons(rings, shift=-start), *(end - start).tolist()) * _FILL_ALPHA
    if alpha.size:
        image.paste(color, tuple(start.tolist()), Image.fromarray(alpha))
    draw = ImageDraw.Draw(image)
    for ring in rings:
        draw.line(np.vstack([ring, ring[:1]]).ravel().tolist(), color, line_width)
