"""Convert a region's area to square metres, by projecting it onto a plane."""

import math
from typing import Literal, NamedTuple

import numpy as np

from sa_yolo.inspection.area.region import Z_SCORE, Area, Region, orient_homography, project_geometry

ScaleKind = Literal["marked", "georeferenced", "rangefinder", "triangulated", "on the ground"]
_MAX_ERROR = 1.0  # a factor of 7 either way, as near the horizon


class PlaneScale(NamedTuple):
    """A map from an image's pixels to metres on the plane in which a defect lies.

    Args:
        homographies: (n, 3, 3). The first is the map, whose homogeneous coordinate is positive below the horizon. Each
            other one has one input of it displaced by one standard deviation.
        error: A further relative error of every area.
        min_factor: The factor by which areas shrink if the defect is nearer or faces the camera more than assumed.
        is_lower_bound: Whether the plane faces the camera, because the surface's orientation is unknown.
    """

    kind: ScaleKind
    homographies: np.ndarray
    error: float = 0.0
    min_factor: float = 1.0
    is_lower_bound: bool = False

    def transfer_to_image(self, homography: np.ndarray, registration_error: float = 0.0) -> "PlaneScale":
        """Return the scale of another image. `homography` maps that image's pixels to this scale's."""
        homographies = self.homographies @ orient_homography(homography)
        return self._replace(homographies=homographies, error=math.hypot(self.error, registration_error))

    def measure_area(self, region: Region) -> Area | None:
        """Return the area of `region` in square metres, or None if it is beyond or too near the plane's horizon."""
        geometry = region.geometry
        projections = (project_geometry(geometry, homography) for homography in self.homographies)
        value, *displaced = areas = [0 if projection is None else projection.area for projection in projections]
        if not min(areas) > 0:
            return None
        error = math.hypot(self.error, *(math.log(area / value) for area in displaced))
        if error > _MAX_ERROR:
            return None
        margin = math.exp(Z_SCORE * math.hypot(error, region.error))
        low = value / margin * self.min_factor if region.is_mask else None
        return Area(value, low, None if region.is_cut or self.is_lower_bound else value * margin)
