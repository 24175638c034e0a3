"""Convert the coordinate cells of a table to geometries, with x as the longitude or the easting."""

import re
from collections.abc import Callable, Iterator

import shapely

from sa_yolo.inspection.asset_files.coordinate_columns import (
    AXIS_HEMISPHERES,
    AxisColumns,
    CoordinateColumns,
    parse_hemispheres,
)
from sa_yolo.inspection.asset_files.headers import AXES, Axis, split_words
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer, Record
from sa_yolo.inspection.asset_files.numbers import Angle, parse_angle, parse_length

_MISSING_VALUES = {"", "-", "?", "n/a", "#n/a", "na", "nan", "none", "null", "<null>", "tbc", "tbd", "unknown"}
_OTHER_DATUM = re.compile(r"nad.?27|ed.?50|osgb|agd.?\d|pulkovo|psad|sad.?69|dhdn", re.IGNORECASE)


def is_missing_value(cell: str) -> bool:
    return cell.casefold() in _MISSING_VALUES


def parse_points(layer: Layer, columns: CoordinateColumns, is_projected: bool) -> Iterator[shapely.Point | None]:
    """Yield each record's point, or None if both of its coordinates are missing."""
    axes = (columns.latitude, columns.longitude)
    if not is_projected:
        for axis_columns in axes:
            _check_signs(layer, axis_columns)
    for record in layer.records:
        if all(is_missing_value(record.cells[axis.parts[0]]) for axis in axes):
            yield None
        elif is_projected:
            northing, easting = (_parse_cells(layer, record, axis, parse_length) for axis in axes)
            yield shapely.Point(easting, northing)
        else:
            latitude, longitude = _parse_location(layer, record, columns)
            yield shapely.Point(longitude, latitude)


def parse_wkt(layer: Layer, column: int) -> Iterator[shapely.Geometry | None]:
    for record in layer.records:
        text = record.cells[column]
        try:
            yield None if is_missing_value(text) else shapely.from_wkt(text)
        except (shapely.errors.ShapelyError, NotImplementedError) as error:
            raise AssetFileError(f"{record.label} has invalid WKT ({error}). Write POINT (x y) or POLYGON.") from None


def check_datum(layer: Layer, columns: CoordinateColumns) -> None:
    """Reject a header that names a datum whose degrees differ from WGS 84's by tens of metres."""
    header = layer.headers[columns.latitude.parts[0]]
    if _OTHER_DATUM.search(header):
        raise AssetFileError(f"column {header!r} is not in WGS 84. Name its system with --asset-crs EPSG:N.")


def check_single_zone(layer: Layer) -> None:
    """Reject projected coordinates from several UTM zones, which no one coordinate system fits."""
    for column, header in enumerate(layer.headers):
        if set(split_words(header)) - {"utm"} == {"zone"}:
            matches = (re.fullmatch(r"0?(\d\d?) ?[A-Za-z]?", value) for value in layer.get_values(column))
            if len(zones := {match[1] for match in matches if match}) > 1:
                raise AssetFileError(
                    f"column {header!r} has the zones {', '.join(sorted(zones))}, and --asset-crs names one. "
                    "Export the list in one system or, if these are not UTM zones, rename the column."
                )


def _check_signs(layer: Layer, columns: AxisColumns) -> None:
    is_negative = {"-" in value[:2] for value in layer.get_values(columns.parts[0]) if not is_missing_value(value)}
    if columns.header_hemisphere in ("S", "W") and len(is_negative) > 1:
        raise AssetFileError(
            f"column {layer.format_headers(columns.parts[:1])} names a hemisphere, but has both signs. "
            "Remove the hemisphere from the header, and write south and west as negative."
        )


def _parse_cells[T](layer: Layer, record: Record, columns: AxisColumns, parse: Callable[[str], T]) -> T:
    cells = [record.cells[column] for column in columns.parts]
    text = " ".join([cells[0], *(cell or "0" for cell in cells[1:])]) if cells[0] else ""
    try:
        if is_missing_value(text):
            raise ValueError("is missing. Give both coordinates, or neither")
        return parse(text)
    except ValueError as error:
        raise AssetFileError(
            f"{record.label}: {text[:60]!r} in {layer.format_headers(columns.parts)} {error}."
        ) from None


def _parse_location(layer: Layer, record: Record, columns: CoordinateColumns) -> tuple[float, float]:
    angles = [_parse_cells(layer, record, axis, parse_angle) for axis in (columns.latitude, columns.longitude)]
    if angles[0].hemisphere in AXIS_HEMISPHERES["longitude"] and angles[1].hemisphere in AXIS_HEMISPHERES["latitude"]:
        angles.reverse()  # the letters show that the cells are swapped
    letters = _read_hemisphere_cells(layer, record, columns)
    latitude, longitude = (
        _apply_hemisphere(record, axis, angle, letters & AXIS_HEMISPHERES[axis], axis_columns.header_hemisphere)
        for axis, angle, axis_columns in zip(AXES, angles, (columns.latitude, columns.longitude), strict=True)
    )
    if 180 < longitude <= 360 and abs(latitude) <= 90:  # only a GIS program writes these on purpose
        raise AssetFileError(f"{record.label} has the longitude {longitude}. Write WGS 84 degrees from -180 to 180.")
    return latitude, longitude


def _read_hemisphere_cells(layer: Layer, record: Record, columns: CoordinateColumns) -> set[str]:
    letters: list[str] = []
    for column in columns.hemispheres:
        cell = record.cells[column]
        hemispheres = parse_hemispheres(cell)
        if cell and (not hemispheres or any({*letters, *hemispheres} >= pair for pair in AXIS_HEMISPHERES.values())):
            raise AssetFileError(
                f"{record.label}: {cell[:60]!r} in {layer.format_headers([column])} is not a hemisphere of its axis. "
                "Write N or S for the latitude, and E or W for the longitude."
            )
        letters += hemispheres
    return set(letters)


def _apply_hemisphere(record: Record, axis: Axis, angle: Angle, letters: set[str], header_hemisphere: str) -> float:
    """Return signed degrees. `letters` are the record's hemisphere cells for `axis`."""
    stated = letters | {angle.hemisphere} - {""}
    if len(stated) > 1 or not stated <= AXIS_HEMISPHERES[axis] or (angle.degrees < 0 and stated & {"N", "E"}):
        raise AssetFileError(
            f"{record.label}: the {axis} {angle.degrees:g} contradicts its hemisphere {'/'.join(sorted(stated))}. "
            "Write N or S for a latitude, E or W for a longitude, or only a sign."
        )
    return -abs(angle.degrees) if (stated or {header_hemisphere}) & {"S", "W"} else angle.degrees
