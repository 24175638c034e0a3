"""Read a CSV file or a workbook into layers, and find the header row under any title rows."""

import csv
import io
import itertools
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from sa_yolo.inspection.asset_files import headers as vocabulary
from sa_yolo.inspection.asset_files.headers import AXES, find_header, get_axis, parse_column_letter, split_words
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer, Record, check_dimensions, format_cell
from sa_yolo.inspection.asset_files.numbers import HEMISPHERES, parse_angle

_DELIMITERS = "\t;|,"  # the comma is last, because it may be a decimal mark
_MAX_TITLE_ROW_COUNT = 30
_UNIT_WORDS = {
    *vocabulary.NEUTRAL_WORDS,
    *vocabulary.MINUTE_WORDS,
    *vocabulary.SECOND_WORDS,
    *HEMISPHERES,
    *("dms", "unit", "units"),
}


def read_csv(text: str, columns: Mapping[str, str]) -> Layer:
    """Parse `text` with the first delimiter that yields a header row with coordinates."""
    for delimiter in _DELIMITERS:
        first_rows = list(itertools.islice(_iterate_csv_rows(text, delimiter), _MAX_TITLE_ROW_COUNT))
        if _find_header_row(first_rows, columns) is not None:
            break
    else:
        delimiter = max(_DELIMITERS, key=text[:4096].count)
    return _build_layer("", _iterate_csv_rows(text, delimiter), columns)


def read_workbook(content: bytes, columns: Mapping[str, str]) -> Iterator[Layer]:
    """Yield each visible worksheet of an xlsx, xls or ods file."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for metadata in workbook.sheets_metadata:
            if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                check_dimensions(sheet.total_height + 1, sheet.total_width + 1)
                values: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                rows = (
                    Record(f"row {number}", [format_cell(getattr(value, "value", value)) for value in row])
                    for number, row in enumerate(values, 1)
                )
                yield _build_layer(sheet.name, rows, columns)
    except CalamineError as error:
        raise AssetFileError(f"the workbook cannot be read ({error}). Save it as xlsx, with no password.") from None


def _iterate_csv_rows(text: str, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield Record(f"line {reader.line_num}", [format_cell(cell) for cell in cells])


def _build_layer(name: str, all_rows: Iterable[Record], columns: Mapping[str, str]) -> Layer:
    rows = [row for row in all_rows if any(map(str.isalnum, "".join(row.cells))) or _is_unit_row(row)]
    if not rows:
        return Layer(name, [], [])
    header_index = _find_header_row(rows[:_MAX_TITLE_ROW_COUNT], columns)
    if header_index is None:  # the caller reports the missing columns
        return Layer(name, max((row.cells for row in rows[:_MAX_TITLE_ROW_COUNT]), key=len), [])
    headers = rows[header_index].cells
    rows = rows[header_index:]
    if _has_lettered_coordinates(headers, columns):  # there is no header row
        headers = list(string.ascii_uppercase[: len(headers)])
    rows = [row for row in rows if row.cells != headers]  # a printed table repeats its header
    if rows and _is_unit_row(rows[0]):
        headers = [
            f"{header} {unit}".strip() if get_axis(header) or not header else header
            for header, unit in itertools.zip_longest(headers, rows.pop(0).cells, fillvalue="")
        ]
    check_dimensions(len(rows), len(headers))
    for row in rows:
        if any(row.cells[len(headers) :]):
            raise AssetFileError(f"{row.label} has more cells than the header. Quote any cell with a comma.")
        row.cells.extend([""] * (len(headers) - len(row.cells)))
    return Layer(name, headers, rows)


def _find_header_row(rows: list[Record], columns: Mapping[str, str]) -> int | None:
    """Return the index of the first row that names both coordinates, or else that fills their lettered columns."""
    for index, row in enumerate(rows):
        named_axes = set(map(get_axis, row.cells))
        if all(
            find_header(row.cells, columns[axis]) is not None if axis in columns else axis in named_axes
            for axis in AXES
        ) or (columns.keys().isdisjoint(AXES) and any(map(vocabulary.is_wkt_header, row.cells))):
            return index
    return next((index for index, row in enumerate(rows) if all(_get_lettered_cells(row.cells, columns))), None)


def _get_lettered_cells(cells: list[str], columns: Mapping[str, str]) -> list[str]:
    indices = (parse_column_letter(columns.get(axis, "")) for axis in AXES)
    return ["" if index is None or index >= len(cells) else cells[index] for index in indices]


def _has_lettered_coordinates(cells: list[str], columns: Mapping[str, str]) -> bool:
    try:
        for cell in _get_lettered_cells(cells, columns):
            parse_angle(cell)
    except ValueError:
        return False
    return True


def _is_unit_row(row: Record) -> bool:
    """Return whether `row` continues the header, as `deg, min, sec` or `°N, °W` does."""
    if any(character.isdigit() for character in "".join(row.cells).replace("84", "")):  # WGS 84
        return False
    return sum(bool(words) and _UNIT_WORDS.issuperset(words) for words in map(split_words, row.cells)) >= 2
