"""Read GeoJSON. GDAL is not used, because it follows a `crs` link, and is too large for an edge device."""

import json
import re
from typing import Any

import shapely
from shapely.geometry import shape

from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer

FEATURE_ID_HEADER = "feature id"


def read_geojson(text: str) -> Layer:
    """Parse a feature collection, a feature or a list of features."""
    content = json.loads(text)
    if isinstance(content, list):
        content = {"features": content}
    features = []
    for ordinal, feature in enumerate(content.get("features", [content]), 1):
        if not isinstance(feature, dict) or "attributes" in feature or feature.keys().isdisjoint(("geometry", "type")):
            raise AssetFileError(f"item {ordinal} is not a GeoJSON feature. Export the layer as GeoJSON.")
        properties = feature.get("properties") or {}
        if "id" in feature:
            properties[FEATURE_ID_HEADER] = feature["id"]
        features.append((properties, _parse_geometry(feature.get("geometry"), ordinal)))
    return Layer.from_features("", features, _parse_crs(content.get("crs")))


def _parse_geometry(geometry: Any, ordinal: int) -> shapely.Geometry | None:
    try:
        if not (geometry and any(geometry.get(key) for key in ("coordinates", "geometries"))):
            return None
        return None if geometry.get("coordinates") == [None, None] else shape(geometry)
    except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError) as error:
        raise AssetFileError(f"feature {ordinal} has an invalid geometry ({error}). Correct or remove it.") from None


def _parse_crs(member: Any) -> str | None:
    """Return the system that a file from before RFC 7946 names, as in `urn:ogc:def:crs:EPSG::27700`."""
    if not member:
        return None
    properties = member.get("properties") or {}
    name = str(properties.get("name") or f"{member.get('type')}:{properties.get('code')}")
    if name.upper().endswith("CRS84"):
        return "EPSG:4326"
    match = re.search(r"(EPSG|ESRI)\b.*\b(\d{4,6})$", name, re.IGNORECASE)
    return f"{match[1]}:{match[2]}" if match else "unknown"
