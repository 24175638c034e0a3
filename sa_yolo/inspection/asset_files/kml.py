"""Read KML placemarks. GDAL is not used, because it parses the whole file again for each KML folder."""

import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import shapely

from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer


def read_kml(text: str) -> Layer:
    """Parse every placemark. Network links are not followed."""
    features = []
    for ordinal, placemark in enumerate(_parse_xml(text).iter("Placemark"), 1):
        properties = {field.get("name", ""): "".join(field.itertext()) for field in placemark.iter("SimpleData")}
        properties |= {field.get("name", ""): field.findtext("value", "") for field in placemark.iter("Data")}
        properties["name"] = placemark.findtext("name") or properties.get("name", "")
        try:
            features.append((properties, _parse_geometry(placemark)))
        except (ValueError, TypeError, shapely.errors.ShapelyError) as error:
            raise AssetFileError(
                f"placemark {ordinal} has invalid coordinates ({error}). Write longitude,latitude with decimal points."
            ) from None
    return Layer.from_features("", features)


def _parse_xml(text: str) -> Element:
    """Parse without namespace processing, since exporters use prefixes such as `xsi:` without declaring them."""
    if "<!ENTITY" in text:
        raise AssetFileError("it declares XML entities, which are never expanded. Save it again as plain KML.")
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: builder.start(tag.rpartition(":")[2], attributes)
    parser.EndElementHandler = lambda tag: builder.end(tag.rpartition(":")[2])
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(text.strip(), True)
    except expat.ExpatError as error:
        raise ValueError(error) from None
    return builder.close()


def _parse_geometry(placemark: Element) -> shapely.Geometry:
    parts: list[shapely.Geometry] = []
    for polygon in placemark.iter("Polygon"):
        shell = _parse_points(polygon.find("outerBoundaryIs//coordinates"))
        holes = [_parse_points(hole) for hole in polygon.iterfind("innerBoundaryIs//coordinates")]
        parts.append(shapely.Polygon(shell, [hole for hole in holes if hole]))
    parts += [shapely.MultiPoint(_parse_points(point.find("coordinates"))) for point in placemark.iter("Point")]
    parts += [shapely.LineString(_parse_points(line.find("coordinates"))) for line in placemark.iter("LineString")]
    return shapely.GeometryCollection(parts)


def _parse_points(coordinates: Element | None) -> list[tuple[float, float]]:
    text = "" if coordinates is None else re.sub(r" ?, ?", ",", " ".join((coordinates.text or "").split()))
    points = [token.rstrip(",").split(",") for token in text.split()]
    for point in points:
        if len(point) not in (2, 3):
            raise ValueError(f"expected 2 or 3 numbers, got {','.join(point)[:60]!r}")
    return [(float(point[0]), float(point[1])) for point in points]
