"""Convert one layer to assets, and log which columns were used."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import shapely

from sa_yolo.inspection.asset_files import coordinates
from sa_yolo.inspection.asset_files.asset import Asset
from sa_yolo.inspection.asset_files.coordinate_columns import find_coordinate_columns
from sa_yolo.inspection.asset_files.criticality import LEVELS, find_criticality_column, parse_criticality
from sa_yolo.inspection.asset_files.headers import AXES, find_header, get_axis, is_wkt_header, parse_column_letter
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer, MissingColumnError, Record, format_cell
from sa_yolo.inspection.asset_files.name_columns import find_line_column, find_name_columns
from sa_yolo.inspection.asset_files.projection import locate_features, split_geometry
from sa_yolo.io.crs import CoordinateSystem, load_coordinate_system

_LOGGER = logging.getLogger(__name__)
_TOTAL_ROW = re.compile(r"((grand )?totals?|sum|summe)\b[\s:=]*\d*", re.IGNORECASE)


class ListedAsset(NamedTuple):
    asset: Asset
    group: str  # its line, or else its layer; distinguishes assets of the same name


class _Geometries(NamedTuple):
    values: Iterable[shapely.Geometry | None]  # one per record
    columns: list[int]
    description: str


def read_layer(layer: Layer, columns: Mapping[str, str], system: CoordinateSystem | None) -> list[ListedAsset]:
    """Return the assets of `layer`. Lines are skipped.

    Args:
        layer: A table or a GIS layer.
        columns: The headers that the user named, by field.
        system: The coordinate system that the user named, which overrides the layer's.
    """
    requested = {field: _resolve_column(layer, field, name) for field, name in columns.items()}
    has_total_row = layer.is_table and len(layer.records) > 1 and _is_total_row(layer.records[-1])
    records = layer.records[:-1] if has_total_row else layer.records
    layer = layer._replace(records=records)
    system = system or _load_declared_system(layer)
    geometries = _find_geometries(layer, requested, system)
    features = []
    for record, geometry in zip(records, geometries.values, strict=True):
        parts = split_geometry(geometry)
        selected_parts = [part for part in parts if not isinstance(part, shapely.LineString)]
        if selected_parts or not parts:
            features.append((record, selected_parts))
    if not features:
        return []
    layer = layer._replace(records=[record for record, _ in features])

    criticality_column = requested.get("criticality", find_criticality_column(layer))
    criticalities = _read_criticalities(layer, criticality_column, "criticality" in requested)
    used_columns = geometries.columns + ([] if criticality_column is None else [criticality_column])
    name_columns = [requested["name"]] if "name" in requested else find_name_columns(layer, used_columns)
    line_column = find_line_column(layer)
    assets = []
    located_assets = locate_features(
        [parts for _, parts in features], [record.label for record in layer.records], system
    )
    for record, asset, criticality in zip(layer.records, located_assets, criticalities, strict=True):
        name = next(filter(None, (record.cells[column] for column in name_columns)), f"Unnamed ({record.label})")
        group = "" if line_column is None else record.cells[line_column]
        assets.append(ListedAsset(asset._replace(name=name, criticality=criticality), group or layer.name))

    sources = [f"name from {layer.format_headers(name_columns[:1])}" if name_columns else "no name column"]
    sources.append(f"{geometries.description}, in {system.name if system else 'WGS 84'}")
    if criticality_column is not None:
        sources.append(f"criticality from {layer.format_headers([criticality_column])}")
    if len(features) < len(records):
        sources.append(f"{len(records) - len(features):,} line feature(s) skipped")
    _LOGGER.info("Read %d asset(s)%s: %s.", len(assets), layer.name and f" from {layer.name!r}", "; ".join(sources))
    return assets


def _resolve_column(layer: Layer, field: str, name: str) -> int:
    column = find_header(layer.headers, format_cell(name))
    if column is None:  # a unit row extends the header
        column = next((index for index, header in enumerate(layer.headers) if header.startswith(f"{name} ")), None)
        column = column if field in AXES else None
    if column is None:
        column = parse_column_letter(name)
    if column is None or column >= len(layer.headers):
        raise MissingColumnError(f"--asset-columns {field}={name} is not one of its columns: {layer.format_headers()}.")
    return column


def _is_total_row(record: Record) -> bool:
    return bool(_TOTAL_ROW.fullmatch(next(filter(None, record.cells), "")))


def _load_declared_system(layer: Layer) -> CoordinateSystem | None:
    try:
        return None if layer.crs in (None, "EPSG:4326") else load_coordinate_system(layer.crs)
    except ValueError:
        raise AssetFileError("its coordinate system is not recognized. Name it with --asset-crs EPSG:N.") from None


def _find_geometries(layer: Layer, requested: Mapping[str, int], system: CoordinateSystem | None) -> _Geometries:
    if requested.keys().isdisjoint(AXES):
        has_coordinate_headers = set(map(get_axis, layer.headers)).issuperset(AXES)
        if any(record.geometry is not None for record in layer.records) or not (
            layer.is_table or has_coordinate_headers
        ):
            return _Geometries([record.geometry for record in layer.records], [], "position from the geometry")
        wkt_column = next((column for column, header in enumerate(layer.headers) if is_wkt_header(header)), None)
        if wkt_column is not None and not has_coordinate_headers:
            description = f"position from {layer.format_headers([wkt_column])}"
            return _Geometries(coordinates.parse_wkt(layer, wkt_column), [wkt_column], description)
    is_projected = system is not None and system.is_projected
    columns = find_coordinate_columns(layer, requested, is_projected)
    if system is None:
        coordinates.check_datum(layer, columns)
    if is_projected:
        coordinates.check_single_zone(layer)
    labels = ("northing", "easting") if is_projected else AXES
    sources = [
        f"{label} from {layer.format_headers(axis.parts)}"
        for label, axis in zip(labels, (columns.latitude, columns.longitude), strict=True)
    ]
    if columns.hemispheres:
        sources.append(f"hemisphere from {layer.format_headers(columns.hemispheres)}")
    return _Geometries(coordinates.parse_points(layer, columns, is_projected), columns.indices, "; ".join(sources))


def _read_criticalities(layer: Layer, column: int | None, is_requested: bool) -> list[float | None]:
    if column is None:
        return [None] * len(layer.records)
    values: list[float | None] = []
    invalid_records = []
    for record in layer.records:
        try:
            values.append(parse_criticality(record.cells[column]))
        except ValueError:
            values.append(None)
            invalid_records.append(record)
    if invalid_records:
        first = invalid_records[0]
        message = f"{first.label} has the criticality {first.cells[column]!r}; expected a number or {'/'.join(LEVELS)}."
        if is_requested:
            raise AssetFileError(message)
        _LOGGER.warning("--assets: %s %d such value(s) do not affect priority.", message, len(invalid_records))
    return values
