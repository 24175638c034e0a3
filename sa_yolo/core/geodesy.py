"""Conversions between WGS 84 coordinates and local distances in metres, and spatial indexing."""

import itertools
import math
from collections import defaultdict

import numpy as np

LatLon = tuple[float, float]  # in degrees

# At the equator. It defines the boundaries of `compute_grid_cell`, so another value would change dataset splits.
NOMINAL_METRES_PER_DEGREE = 111_320
_EQUATORIAL_RADIUS = 6_378_137.0
_ECCENTRICITY_SQUARED = 0.00669438
_MEAN_RADIUS = 6_371_000.0


def compute_offset(origin: LatLon, location: LatLon) -> np.ndarray:
    """Return the (east, north) offset of a nearby `location` from `origin`, in metres."""
    degrees_east = (location[1] - origin[1] + 180) % 360 - 180
    return np.array([degrees_east, location[0] - origin[0]]) * compute_metres_per_degree(origin[0])


def apply_offset(origin: LatLon, east_north: np.ndarray) -> LatLon:
    """Return the location `east_north` metres from `origin`. This is the inverse of `compute_offset`."""
    east, north = (east_north[:2] / compute_metres_per_degree(origin[0])).tolist()
    return origin[0] + north, (origin[1] + east + 180) % 360 - 180


def compute_distance(first: LatLon, second: LatLon) -> float:
    """Return the distance between two nearby locations, in metres."""
    return math.hypot(*compute_offset(first, second))


def compute_great_circle_distances(origin: LatLon, locations: np.ndarray) -> np.ndarray:
    """Return the haversine distances in metres from `origin` to (N, 2) `locations`, which may be far away."""
    latitude_term, longitude_term = (np.sin(np.radians(locations - origin) / 2) ** 2).T
    haversine = latitude_term + math.cos(math.radians(origin[0])) * np.cos(np.radians(locations[:, 0])) * longitude_term
    return 2 * _MEAN_RADIUS * np.arcsin(np.sqrt(haversine.clip(0, 1)))


def unwrap_longitudes(longitudes: np.ndarray, reference: float) -> np.ndarray:
    """Shift `longitudes` by whole turns to within 180 degrees of `reference`."""
    return longitudes - 360 * np.round((longitudes - reference) / 360)


def compute_grid_cell(
    location: LatLon, cell_size: float, north_offset: float = 0, east_offset: float = 0
) -> tuple[int, int]:
    """Return the row and the column of `location` in a global grid of approximately square cells.

    Args:
        location: The latitude and the longitude.
        cell_size: The side of a cell, in metres.
        north_offset: Added to the row before rounding down, as a fraction of a cell.
        east_offset: Added to the column before rounding down, as a fraction of a cell.
    """
    latitude, longitude = location
    cells_per_degree = NOMINAL_METRES_PER_DEGREE / cell_size
    row = math.floor(latitude * cells_per_degree + north_offset)
    longitude_scale = math.cos(math.radians(row / cells_per_degree))  # degrees of longitude shrink towards the poles
    return row, math.floor(longitude * cells_per_degree * longitude_scale + east_offset)


class SpatialIndex:
    """A spatial hash for queries within `radius` metres. Query time is independent of the more distant locations."""

    def __init__(self, radius: float) -> None:
        self._radius = radius
        self._cells: dict[tuple[int, ...], list[tuple[int, tuple[float, ...]]]] = defaultdict(list)

    def add_location(self, location_id: int, location: LatLon) -> None:
        point = _convert_to_cartesian(location)
        self._cells[self._get_cell(point)].append((location_id, point))

    def find_neighbours(self, location: LatLon) -> list[int]:
        """Return the ids of the locations within the radius, nearest first."""
        point = _convert_to_cartesian(location)
        cells = itertools.product(*((index - 1, index, index + 1) for index in self._get_cell(point)))
        candidates = sorted(
            (math.dist(point, candidate), location_id)
            for cell in cells
            for location_id, candidate in self._cells.get(cell, ())
        )
        return [location_id for distance, location_id in candidates if distance <= self._radius]

    def _get_cell(self, point: tuple[float, ...]) -> tuple[int, ...]:
        return tuple(math.floor(value / self._radius) for value in point)


def _convert_to_cartesian(location: LatLon) -> tuple[float, ...]:
    """Return Earth-centred coordinates on a sphere, in metres."""
    latitude, longitude = map(math.radians, location)
    axis_distance = _MEAN_RADIUS * math.cos(latitude)
    return axis_distance * math.cos(longitude), axis_distance * math.sin(longitude), _MEAN_RADIUS * math.sin(latitude)


def compute_metres_per_degree(latitude: float) -> np.ndarray:
    """Return the (east, north) length of one degree on the WGS 84 ellipsoid."""
    angle = math.radians(latitude)
    curvature_term = 1 - _ECCENTRICITY_SQUARED * math.sin(angle) ** 2
    east = _EQUATORIAL_RADIUS * math.cos(angle) / math.sqrt(curvature_term)
    north = _EQUATORIAL_RADIUS * (1 - _ECCENTRICITY_SQUARED) / curvature_term**1.5
    return np.radians([east, north])
