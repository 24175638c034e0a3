"""Find the columns of a table that hold each coordinate: its value, minutes, seconds and hemisphere."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sa_yolo.inspection.asset_files import headers as vocabulary
from sa_yolo.inspection.asset_files.headers import AXES, Axis, get_axis, split_words
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer, MissingColumnError
from sa_yolo.inspection.asset_files.numbers import HEMISPHERES

AXIS_HEMISPHERES = {"latitude": {"N", "S"}, "longitude": {"E", "W"}}
_COLUMNS_OPTION = "--asset-columns latitude=COLUMN,longitude=COLUMN"


class AxisColumns(NamedTuple):
    """The source of one coordinate."""

    parts: list[int]  # the value, followed by any separate minutes and seconds
    header_hemisphere: str = ""  # the hemisphere that the header states, as in `Longitude (°W)`


class CoordinateColumns(NamedTuple):
    latitude: AxisColumns
    longitude: AxisColumns
    hemispheres: list[int]  # columns of letters, for either axis

    @property
    def indices(self) -> list[int]:
        return [*self.latitude.parts, *self.longitude.parts, *self.hemispheres]


def find_coordinate_columns(layer: Layer, requested: Mapping[str, int], is_projected: bool) -> CoordinateColumns:
    """Return the coordinate columns of `layer`.

    Args:
        layer: A table.
        requested: The columns that the user named, by field.
        is_projected: Whether an easting and a northing are preferred to a latitude and a longitude.
    """
    hemisphere_columns = [column for column in range(len(layer.headers)) if _is_hemisphere_column(layer, column)]
    latitude, longitude = (
        _describe_axis(
            layer,
            axis,
            requested[axis] if axis in requested else _select_column(layer, axis, hemisphere_columns, is_projected),
            is_projected,
        )
        for axis in AXES
    )
    if latitude.parts[0] == longitude.parts[0]:
        raise AssetFileError("the latitude and the longitude are the same column. Split it into two.")
    adjacent_columns = [axis.parts[-1] + 1 for axis in (latitude, longitude)]
    if all(_has_hemispheres(layer, column, axis) for column, axis in zip(adjacent_columns, AXES, strict=True)):
        hemisphere_columns = sorted({*hemisphere_columns, *adjacent_columns})  # whatever their headers are
    return CoordinateColumns(latitude, longitude, hemisphere_columns)


def parse_hemispheres(cell: str) -> list[str]:
    """Return the hemispheres in a cell such as `S`, `West` or `NW`. Return [] for any other text."""
    text = cell.casefold()
    words = [text] if text in HEMISPHERES else re.findall(r"[^\s/,.]", text)
    return [HEMISPHERES[word] for word in words] if len(words) <= 2 and set(words) <= HEMISPHERES.keys() else []


def _select_column(layer: Layer, axis: Axis, hemisphere_columns: list[int], is_projected: bool) -> int:
    columns = [column for column, header in enumerate(layer.headers) if get_axis(header) == axis]
    part_columns = {part for column in columns for part in _find_part_columns(layer, axis, column)}
    ranks = {
        column: _rank_column(layer, axis, column, is_projected)
        for column in columns
        if column not in part_columns and column not in hemisphere_columns
    }
    if not ranks:
        raise MissingColumnError(
            f"it has no latitude and longitude columns among {layer.format_headers()}. "
            f"Name them with {_COLUMNS_OPTION}."
        )
    best_columns = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    if len({tuple(layer.get_values(column)) for column in best_columns}) > 1:
        raise AssetFileError(
            f"the {axis} may be any of the columns {layer.format_headers(best_columns)}. Choose with {_COLUMNS_OPTION}."
        )
    return best_columns[0]


def _rank_column(layer: Layer, axis: Axis, column: int, is_projected: bool) -> tuple[bool, ...]:
    """Return a sort key that is lowest for the most probable column."""
    words = set(split_words(layer.headers[column]))
    geographic_words = words & vocabulary.GEOGRAPHIC_WORDS[axis]
    other_words = words - geographic_words - vocabulary.PROJECTED_WORDS[axis] - vocabulary.NEUTRAL_WORDS
    return (
        not layer.get_values(column),
        bool(other_words - HEMISPHERES.keys() - {"m"}),
        bool(geographic_words) == is_projected,
        bool(words & {"breite", "länge"}),  # also a width and a length
        bool(_find_part_columns(layer, axis, column)),
    )


def _find_part_columns(layer: Layer, axis: Axis, degree_column: int) -> list[int]:
    """Return the minute and second columns that belong to `degree_column`."""
    parts: list[int] = []
    if vocabulary.PROJECTED_WORDS[axis].intersection(split_words(layer.headers[degree_column])):
        return parts  # in `X, Y, M`, the last is a measure
    for unit_words in (vocabulary.MINUTE_WORDS, vocabulary.SECOND_WORDS):
        previous = parts[-1] if parts else degree_column
        for column in range(previous + 1, len(layer.headers)):
            header = layer.headers[column]
            words = set(split_words(header))
            is_part = bool(words & unit_words) and not words & vocabulary.DEGREE_WORDS
            if get_axis(header) == axis:
                if is_part and words & vocabulary.GEOGRAPHIC_WORDS[axis]:
                    parts.append(column)
                break
            if column == previous + 1 and is_part and words <= unit_words:
                parts.append(column)
                break
        if not parts:
            break
    return parts


def _describe_axis(layer: Layer, axis: Axis, column: int, is_projected: bool) -> AxisColumns:
    if is_projected:
        return AxisColumns([column])
    header = layer.headers[column]
    words = split_words(header)
    parts = [column, *_find_part_columns(layer, axis, column)]
    values = layer.get_values(column)
    if values and all(re.fullmatch(r"-?\d+", value) for value in values) and _has_unused_minutes(layer, parts):
        raise AssetFileError(
            f"column {header!r} has whole degrees, and its minutes or seconds cannot be identified. "
            "Use headers in the order Lat Deg, Lat Min, Lat Sec."
        )
    is_packed = len(parts) == 1 and any(re.fullmatch(r"dms|d*mm+s*", word) for word in words)
    if is_packed and any(re.fullmatch(r"-?\d+[.,]\d+", value) for value in values):
        raise AssetFileError(
            f"column {header!r} names minutes, but has decimal numbers. "
            "Write angles such as 46°50'33\", or rename the column if they are decimal degrees."
        )
    if {"m", "s"} <= set(words):  # units, as in `Lat (d m s)`
        return AxisColumns(parts)
    hemispheres = {HEMISPHERES[word] for word in words if word in HEMISPHERES}
    if len(hemispheres) == 1 and not hemispheres <= AXIS_HEMISPHERES[axis]:
        raise AssetFileError(
            f"the {axis} column {header!r} names a hemisphere of the other axis. Correct the header, "
            f"or name the columns with {_COLUMNS_OPTION}."
        )
    return AxisColumns(parts, hemispheres.pop() if len(hemispheres) == 1 else "")


def _has_unused_minutes(layer: Layer, parts: list[int]) -> bool:
    next_column = parts[-1] + 1
    if len(parts) < 3 and layer.headers[next_column : next_column + 1] == [""]:
        return any(value[0].isdigit() for value in layer.get_values(next_column))
    minute_words = vocabulary.MINUTE_WORDS - {"m"}
    next_axes = [get_axis(header) for header in layer.headers[parts[0] : parts[0] + 2]]
    has_second_column = len(next_axes) == 2 and next_axes[0] is not None and next_axes[0] == next_axes[1]
    return len(parts) == 1 and (
        (has_second_column and not _is_hemisphere_column(layer, next_column))
        or any(minute_words.intersection(split_words(header)) for header in layer.headers)
    )


def _is_hemisphere_column(layer: Layer, column: int) -> bool:
    """Return whether the header announces hemispheres. A line called North is not one, so values do not suffice."""
    header = layer.headers[column]
    words = set(split_words(header))
    if get_axis(header):
        values = layer.get_values(column)
        return bool(words & vocabulary.HEMISPHERE_COLUMN_WORDS) or (
            bool(values) and all(map(parse_hemispheres, values))
        )
    unambiguous_words = vocabulary.HEMISPHERE_COLUMN_WORDS - {"ref", "dir", "direction"}
    return bool(words & unambiguous_words) or words - {"or"} in ({"n", "s"}, {"e", "w"})


def _has_hemispheres(layer: Layer, column: int, axis: Axis) -> bool:
    values = set(layer.get_values(column)) if column < len(layer.headers) else set()
    return bool(values) and all(HEMISPHERES.get(value.casefold()) in AXIS_HEMISPHERES[axis] for value in values)
