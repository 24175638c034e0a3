"""Convert a layer's geometries to assets in WGS 84."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from sa_yolo.core.geodesy import LatLon, unwrap_longitudes
from sa_yolo.inspection.asset_files.asset import Asset
from sa_yolo.inspection.asset_files.layer import AssetFileError
from sa_yolo.io.crs import CoordinateSystem

_AREA_MARGIN = 10.0  # degrees; systems are often used somewhat outside their official area


def split_geometry(geometry: shapely.Geometry | None) -> list[shapely.Geometry]:
    """Return the non-empty points, lines and polygons of `geometry`."""
    if geometry is None or geometry.is_empty:
        return []
    if hasattr(geometry, "geoms"):
        return [part for member in geometry.geoms for part in split_geometry(member)]
    return [geometry]


def locate_features(
    features: Sequence[list[shapely.Geometry]], labels: Sequence[str], system: CoordinateSystem | None
) -> Iterator[Asset]:
    """Yield an asset with an empty name for each feature. All coordinates are converted in one batch.

    Args:
        features: The points and polygons of each record.
        labels: The label of each record, for messages.
        system: Their coordinate system, or None for WGS 84.
    """
    all_parts = [part for parts in features for part in parts]
    coordinates, part_indices = shapely.get_coordinates(all_parts, return_index=True)
    feature_indices = np.repeat(np.arange(len(features)), [len(parts) for parts in features])[part_indices]
    # Databases export (0, 0) for an unknown position.
    has_position = np.bincount(feature_indices[coordinates.any(axis=1)], minlength=len(features)) > 0
    is_used = has_position[feature_indices]
    coordinates, feature_indices = coordinates[is_used], feature_indices[is_used]
    converted = coordinates if system is None else system.convert_to_wgs84(coordinates)
    is_valid = _is_in_range(converted) if system is None else system.is_in_area(converted, _AREA_MARGIN)
    if not is_valid.all():
        index = is_valid.argmin()
        raise AssetFileError(f"{labels[feature_indices[index]]} {_explain_invalid_point(coordinates[index], system)}")
    if system is not None and system.is_projected and len(coordinates) and _is_in_range(coordinates).all():
        raise AssetFileError(f"it seems to be in degrees, but {system.name} is projected. Pass --asset-crs EPSG:4326.")
    bounds = np.searchsorted(feature_indices, np.arange(len(features) + 1)).tolist()
    for parts, (start, end) in zip(features, itertools.pairwise(bounds), strict=True):
        if end - start > 1:
            yield _create_compound_asset(parts, converted[start:end])
        else:
            yield Asset("", next(iter(_list_locations(converted[start:end])), None))


def _create_compound_asset(parts: list[shapely.Geometry], coordinates: np.ndarray) -> Asset:
    """Create an asset from `parts`, with `coordinates` as the longitudes and latitudes of their vertices."""
    coordinates[:, 0] = unwrap_longitudes(coordinates[:, 0], coordinates[0, 0])
    converted_parts = shapely.set_coordinates(shapely.force_2d(parts), coordinates)
    # The union removes overlaps between parts, which the even-odd rule would turn into holes.
    union = shapely.union_all(shapely.make_valid(converted_parts, method="structure"))
    parts = split_geometry(union)
    polygons = [part for part in parts if isinstance(part, shapely.Polygon)]
    others = [part for part in parts if not isinstance(part, shapely.Polygon)]  # includes collapsed polygons
    centre = union.centroid
    if polygons and not union.covers(centre):
        centre = max(polygons, key=lambda polygon: polygon.area).point_on_surface()
    (location,) = _list_locations(shapely.get_coordinates(centre))
    rings = tuple(_list_locations(shapely.get_coordinates(ring)) for ring in shapely.get_rings(polygons or None))
    return Asset("", location, rings, points=_list_locations(shapely.get_coordinates(others)))


def _is_in_range(coordinates: np.ndarray) -> np.ndarray:
    return (coordinates[:, 0] >= -180) & (coordinates[:, 0] <= 360) & (np.abs(coordinates[:, 1]) <= 90)


def _explain_invalid_point(point: np.ndarray, system: CoordinateSystem | None) -> str:
    x, y = point.tolist()
    swapped = np.array([(y, x)])
    if system is not None:
        fits_swapped = system.is_in_area(system.convert_to_wgs84(swapped), _AREA_MARGIN).all()
        remedy = "The axes seem swapped; name the columns with --asset-columns" if fits_swapped else "Check --asset-crs"
        return f"has x={x} and y={y}, outside the area of {system.name}. {remedy}."
    remedy = "Correct it or, if the file is projected, name its system with --asset-crs EPSG:N."
    if abs(x) <= 90 and abs(y) <= 180:
        remedy = "The two seem swapped. Correct the file, or name its columns with --asset-columns."
    return f"requires WGS 84 degrees, such as 46.8426, got latitude {y} and longitude {x}. {remedy}"


def _list_locations(coordinates: np.ndarray) -> tuple[LatLon, ...]:
    return tuple((round(y, 8), round((x + 180) % 360 - 180, 8)) for x, y in coordinates.tolist())
