"""Read a GeoTIFF's georeference (OGC GeoTIFF 1.1), which maps its pixels to a coordinate system."""

import logging
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sa_yolo.core.geodesy import LatLon, unwrap_longitudes
from sa_yolo.io.crs import load_coordinate_system
from sa_yolo.io.image_loading import DECODING_ERRORS

_LOGGER = logging.getLogger(__name__)
_USER_DEFINED = 32767
_MODEL_TYPE_GEOGRAPHIC = 2
_PIXEL_IS_POINT = 2
_METRES_PER_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG code
_ESRI_PREFIX = "ESRI PE String = "
_UTM_PROJECTION_CODES = (*range(16001, 16061), *range(16101, 16161))  # north, south
_UTM_CODE_OFFSET = 32601 - 16001  # from a UTM projection to its system on WGS 84


class Georeference(NamedTuple):
    """An affine map from (u, v), as fractions of the image's width and height, to (x, y) in `crs`.

    It also holds for a resized copy of the image. The field order is stored in files.
    """

    crs: str
    x_per_u: float
    x_per_v: float
    x_origin: float
    y_per_u: float
    y_per_v: float
    y_origin: float

    def locate_points(self, points: ArrayLike) -> list[LatLon]:
        """Return the WGS 84 locations of (N, 2) `points`, each a (u, v)."""
        matrix = np.reshape(self[1:], (2, 3))
        coordinates = np.asarray(points) @ matrix[:, :2].T + matrix[:, 2]
        longitudes, latitudes = load_coordinate_system(self.crs).convert_to_wgs84(coordinates).T
        if not (np.isfinite(longitudes) & (np.abs(latitudes) <= 90)).all():
            raise ValueError("its coordinates are outside its coordinate system")
        return list(zip(latitudes.tolist(), unwrap_longitudes(longitudes, 0).tolist(), strict=True))


def read_georeference(path: str | os.PathLike[str]) -> Georeference | None:
    """Return the georeference of the TIFF file `path`, or None. Log a warning if it has one that is unusable."""
    import tifffile

    keys = None
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            keys = page.geotiff_tags
            if not keys:
                return None
            crs = _parse_crs(keys)
            matrix = _parse_pixel_transform(keys) * (page.imagewidth, page.imagelength, 1)
        system = load_coordinate_system(crs)
        if system.is_projected and keys.get("ProjLinearUnitsGeoKey") in _METRES_PER_UNIT:
            matrix *= _METRES_PER_UNIT[keys["ProjLinearUnitsGeoKey"]] / system.metres_per_unit
        georeference = Georeference(crs, *matrix.ravel().tolist())
        georeference.locate_points([(0, 0), (1, 0), (1, 1), (0, 1)])
    except DECODING_ERRORS as error:
        if keys:
            _LOGGER.warning("The georeference of %s is not used: %s. Export it with an EPSG code.", path, error)
        return None
    return georeference


def _parse_crs(keys: dict[str, Any]) -> str:
    geographic_code = keys.get("GeographicTypeGeoKey")
    is_geographic = keys.get("GTModelTypeGeoKey") == _MODEL_TYPE_GEOGRAPHIC
    code = geographic_code if is_geographic else keys.get("ProjectedCSTypeGeoKey")
    if code and code != _USER_DEFINED:
        return f"EPSG:{int(code)}"
    for value in keys.values():
        if isinstance(value, str) and _ESRI_PREFIX in value:
            return value.partition(_ESRI_PREFIX)[2].rstrip("|")
    if geographic_code == 4326 and keys.get("ProjectionGeoKey") in _UTM_PROJECTION_CODES:
        return f"EPSG:{keys['ProjectionGeoKey'] + _UTM_CODE_OFFSET}"
    raise ValueError("its coordinate system is local or user-defined")


def _parse_pixel_transform(keys: dict[str, Any]) -> np.ndarray:
    """Return the (2, 3) affine matrix from pixel coordinates, whose origin is the first pixel's outer corner."""
    if "ModelTransformation" in keys:
        matrix = np.reshape(keys["ModelTransformation"], (4, 4))[:2, [0, 1, 3]].astype(float)
    elif "ModelPixelScale" in keys and "ModelTiepoint" in keys:
        x_scale, y_scale = keys["ModelPixelScale"][:2]
        column, row, _, x, y = np.ravel(keys["ModelTiepoint"])[:5]
        matrix = np.array([[x_scale, 0, x - column * x_scale], [0, -y_scale, y + row * y_scale]], float)
    else:
        raise ValueError("it has no affine transform")
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        matrix[:, 2] -= matrix[:, :2].sum(axis=1) / 2
    return matrix
