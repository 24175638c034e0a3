"""Spatial queries on a list of assets. Longitudes may cross the antimeridian."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import shapely

from sa_yolo.core.geodesy import LatLon, compute_metres_per_degree, unwrap_longitudes
from sa_yolo.inspection.asset_files import Asset


class AssetLocator:
    """An R-tree of the assets that have a position."""

    def __init__(self, assets: Sequence[Asset]) -> None:
        self._assets = [asset for asset in assets if asset.location]
        self._geometries = shapely.points(np.reshape([asset.location or () for asset in self._assets], (-1, 2)))
        for index, asset in enumerate(self._assets):
            if asset.rings or asset.points:
                self._geometries[index] = _build_geometry(asset)
        self._geometries_by_name = dict(zip((asset.name for asset in self._assets), self._geometries, strict=True))
        self._tree = shapely.STRtree(self._geometries)

    def find_within(self, location: LatLon, radius: float) -> list[tuple[float, Asset]]:
        """Return the distance in metres of each asset within `radius` of `location`, nearest first.

        The distance is 0 inside a polygon. Among assets at the same distance, the smallest is first.
        """
        scale = compute_metres_per_degree(location[0])[::-1]
        centres = np.add(location, [(0, 0), (0, -360), (0, 360)])
        boxes = shapely.box(*(centres - radius / scale).T, *(centres + radius / scale).T)
        matches: dict[int, tuple[float, float]] = {}
        for centre_index, index in self._tree.query(boxes).T.tolist():
            centre = centres[centre_index]
            geometry = shapely.transform(self._geometries[index], lambda points: (points - centre) * scale)  # noqa: B023
            distance = geometry.distance(shapely.Point(0, 0))
            if distance <= radius:
                matches[index] = (distance, geometry.area)
        return [(matches[index][0], self._assets[index]) for index in sorted(sorted(matches), key=matches.__getitem__)]

    def find_in_polygon(self, corners: Sequence[LatLon]) -> list[Asset]:
        """Return the assets that intersect the convex hull of `corners`, in list order."""
        points = _unwrap_locations(corners, corners[0])
        hulls = [shapely.MultiPoint(np.add(points, (0, shift))).convex_hull for shift in (0, -360, 360)]
        return [self._assets[index] for index in np.unique(self._tree.query(hulls, "intersects")[1])]

    def remove_containers(self, assets: Sequence[Asset]) -> list[Asset]:
        """Return `assets` without those that contain another of them, such as a substation around a bay."""
        geometries = np.array([self._geometries_by_name[asset.name] for asset in assets], object)
        return [
            asset
            for asset, geometry in zip(assets, geometries, strict=True)
            if not (
                asset.rings and (shapely.covers(geometry, geometries) & ~shapely.equals(geometry, geometries)).any()
            )
        ]


def _build_geometry(asset: Asset) -> shapely.Geometry:
    """Return the asset's polygons and points, with (latitude, longitude) as the axes."""
    assert asset.location is not None
    polygons = (
        shapely.make_valid(shapely.Polygon(_unwrap_locations(ring, asset.location)), method="structure")
        for ring in asset.rings
    )
    parts = [reduce(shapely.symmetric_difference, polygons)] if asset.rings else []
    if asset.points:
        parts.append(shapely.multipoints(_unwrap_locations(asset.points, asset.location)))
    return reduce(shapely.union, parts)


def _unwrap_locations(locations: Sequence[LatLon], reference: LatLon) -> np.ndarray:
    latitudes, longitudes = np.reshape(locations, (-1, 2)).T
    return np.column_stack([latitudes, unwrap_longitudes(longitudes, reference[1])])
