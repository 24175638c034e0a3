"""Find the assets that an orthomosaic shows. Its rectangle also covers ground that was never photographed."""

from collections.abc import Sequence

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.geodesy import LatLon, compute_offset
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.survey import SurveyImage

_LONG_SIDE = 2048  # pixels, of the copy that is examined
_PATCH_RADIUS = 2  # pixels


def remove_uncovered_assets(image: SurveyImage, footprint: Sequence[LatLon], assets: list[Asset]) -> list[Asset]:
    """Return `assets` without those whose points all lie in the black or white fill around the mosaic.

    Args:
        image: A georeferenced image.
        footprint: The result of `compute_footprint` for `image`.
        assets: The assets that intersect `footprint`.
    """
    if not (assets and image.has_pixels):
        return assets
    try:
        pixels = image.load_pixels(_LONG_SIDE)
    except UserError:  # the report warns about it when it writes the crops
        return assets
    origin, top_right, _, bottom_left = footprint
    axes = np.column_stack([compute_offset(origin, top_right), compute_offset(origin, bottom_left)])
    to_pixels = np.diag(pixels.shape[1::-1]) @ np.linalg.pinv(axes)

    def is_in_fill(location: LatLon) -> bool:
        centre = (to_pixels @ compute_offset(origin, location)).clip(0, np.subtract(pixels.shape[1::-1], 1))
        column, row = np.maximum(centre - _PATCH_RADIUS, 0).astype(int)
        patch = pixels[row : row + 2 * _PATCH_RADIUS + 1, column : column + 2 * _PATCH_RADIUS + 1]
        return bool((patch == 0).all() or (patch == 255).all())

    return [asset for asset in assets if not all(map(is_in_fill, _list_points(asset)))]


def _list_points(asset: Asset) -> list[LatLon]:
    assert asset.location is not None
    return [asset.location, *asset.points, *(corner for ring in asset.rings for corner in ring)]
