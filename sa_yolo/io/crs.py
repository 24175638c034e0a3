"""Coordinate reference systems. PROJ uses only its installed database, and never downloads a datum grid."""

from functools import lru_cache

import numpy as np

from sa_yolo.core.geodesy import unwrap_longitudes


class CoordinateSystem:
    """A geographic or projected system. The first axis is the longitude or the easting, whatever EPSG defines.

    Args:
        definition: A code such as `EPSG:27700`, or WKT.

    Raises:
        ValueError: If `definition` is unknown, or has no relation to the Earth.
    """

    def __init__(self, definition: str) -> None:
        import pyproj  # slow, and most surveys do not need it

        pyproj.network.set_network_enabled(False)
        try:
            crs = pyproj.CRS.from_user_input(definition).to_2d()
            if not (crs.is_projected or crs.is_geographic):
                raise ValueError("the coordinate system is neither geographic nor projected")
            self._transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
        except pyproj.exceptions.ProjError:
            raise ValueError("the coordinate system is unknown") from None
        self.name: str = crs.name
        self.is_projected: bool = crs.is_projected
        self.metres_per_unit: float = crs.axis_info[0].unit_conversion_factor  # if it is projected
        self._bounds = crs.area_of_use.bounds if crs.area_of_use else (-180, -90, 180, 90)

    def convert_to_wgs84(self, points: np.ndarray) -> np.ndarray:
        """Return the longitudes and latitudes of (N, 2) `points`. A point outside the projection becomes infinite."""
        return np.column_stack(self._transformer.transform(*points.T.tolist()))

    def is_in_area(self, points: np.ndarray, margin: float) -> np.ndarray:
        """Return whether each (longitude, latitude) is within `margin` degrees of the system's area of use."""
        west, south, east, north = self._bounds
        half_width = ((east - west) % 360 or 360) / 2
        with np.errstate(invalid="ignore"):
            longitude_offsets = np.abs(unwrap_longitudes(points[:, 0] - west - half_width, 0))
        latitudes = points[:, 1]
        is_in_band = (latitudes >= max(south - margin, -90)) & (latitudes <= min(north + margin, 90))
        return is_in_band & (longitude_offsets <= half_width + margin)


@lru_cache(maxsize=16)
def load_coordinate_system(definition: str) -> CoordinateSystem:
    return CoordinateSystem(definition)
