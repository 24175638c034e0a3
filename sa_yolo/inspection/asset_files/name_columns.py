"""Find the column that identifies each asset."""

import re
from collections.abc import Collection

from sa_yolo.inspection.asset_files.headers import get_axis, split_words
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer

# In order of preference.
_STRUCTURE_WORDS = (
    *("asset", "tower", "structure", "struct", "str", "pole", "pylon", "mast", "support", "bay", "transformer"),
    *("facility", "equipment", "torre", "poste", "apoyo", "estructura", "estrutura", "pylône", "опора", "杆塔"),
)
_NAME_WORDS = ("name", "nom", "nombre", "nome", "bezeichnung", "название", "名称")
_LABEL_WORDS = ("label", "title", "tag", "designation", "identifier")
_NUMBER_WORDS = ("id", "no", "nr", "num", "nbr", "number", "nummer", "numero", "número", "code", "ref", "号")
_IDENTIFIER = "|".join((*_NAME_WORDS, *_LABEL_WORDS, *_NUMBER_WORDS))
# `STRUCTURE_NO`, `Pole ID`, `FACILITYID` or `No. de torre`, without separators.
_STRUCTURE_HEADER = re.compile(rf"(?:(?:{_IDENTIFIER})(?:of|de|du)?)?({'|'.join(_STRUCTURE_WORDS)})(?:{_IDENTIFIER})?")
_QUALIFIED_HEADER = re.compile(rf"(?:{'|'.join(_STRUCTURE_WORDS)})(?:{_IDENTIFIER})$")  # `Line Structure No`
_SURROGATE_KEYS = ("featureid", "objectid", "fid", "oid", "ogcfid", "gid", "globalid", "index", "unnamed")
_LINE_WORDS = {"line", "circuit", "feeder", "route", "substation", "leitung", "ligne", "línea", "linha"}
_ATTRIBUTE_WORDS = {
    *("voltage", "kv", "type", "material", "owner", "status", "region", "date", "year", "installed", "height"),
    *("altitude", "elevation", "z", "length", "leng", "area", "span", "note", "notes", "comment", "comments"),
    *("remarks", "stroke", "fill", "marker", "zone"),
    *_LINE_WORDS,
}
_MIN_DISTINCT_FRACTION = 0.9  # of a column's values, for it to identify the assets


def find_name_columns(layer: Layer, used_columns: Collection[int]) -> list[int]:
    """Return the columns that may name an asset, best first. A later one applies where the earlier are empty.

    Raises:
        AssetFileError: If the headers and the values do not determine the column.
    """
    keys = {
        column: "".join(split_words(re.sub(r"[(\[].*", "", header)))
        for column, header in enumerate(layer.headers)
        if column not in used_columns and not get_axis(header) and layer.get_values(column)
    }
    ranks = {column: rank for column, key in keys.items() if (rank := _rank_header(key)) is not None}
    surrogates = [column for column, key in keys.items() if _is_surrogate_key(layer, column, key)]
    others = [
        column
        for column in keys
        if column not in (*ranks, *surrogates) and _ATTRIBUTE_WORDS.isdisjoint(split_words(layer.headers[column]))
    ]
    distinct_others = [column for column in others if _is_distinct(layer, column)]
    if ranks:
        line_column = find_line_column(layer)
        named = sorted(ranks, key=lambda column: (not _is_distinct(layer, column, line_column), ranks[column]))
        if _is_distinct(layer, named[0], line_column) or not distinct_others:
            return named
    elif not distinct_others:
        if surrogates or not others:
            return surrogates
    else:
        numbers = [column for column in keys if keys[column] in _NUMBER_WORDS]
        if len(numbers) == 1 and numbers[0] in distinct_others:
            return numbers
        has_letters = all(any(map(str.isalpha, value)) for value in layer.get_values(others[0]))
        if not numbers and distinct_others == others[:1] and has_letters:
            return distinct_others
    raise AssetFileError(
        f"it is unclear which column names the assets, among {layer.format_headers(keys)}. "
        "Choose with --asset-columns name=COLUMN."
    )


def find_line_column(layer: Layer) -> int | None:
    """Return the column that names the line or the substation, within which numbers are unique."""
    for column, header in enumerate(layer.headers):
        words = set(split_words(header))
        if words & _LINE_WORDS and words <= {*_LINE_WORDS, *_NAME_WORDS, *_NUMBER_WORDS}:
            return column
    return None


def _rank_header(key: str) -> int | None:
    """Return a rank that is lowest for the most probable name, or None if `key` does not announce a name."""
    if key in _NAME_WORDS:
        return 0
    if match := _STRUCTURE_HEADER.fullmatch(key):
        return 1 + 2 * _STRUCTURE_WORDS.index(match[1]) + (not key.endswith(_NAME_WORDS))
    return 1 + 2 * len(_STRUCTURE_WORDS) if key in _LABEL_WORDS or _QUALIFIED_HEADER.search(key) else None


def _is_surrogate_key(layer: Layer, column: int, key: str) -> bool:
    """Return whether `column` is a database's own key, or only numbers the rows."""
    if key and key not in _NUMBER_WORDS:
        return key in _SURROGATE_KEYS
    values = layer.get_values(column)
    return any(values == [str(number) for number in range(start, start + len(values))] for start in (0, 1))


def _is_distinct(layer: Layer, column: int, group_column: int | None = None) -> bool:
    """Return whether the values of `column` rarely repeat, within each value of `group_column` if there is one."""
    values = [
        (record.cells[column], group_column is not None and record.cells[group_column])
        for record in layer.records
        if record.cells[column]
    ]
    return len(set(values)) >= _MIN_DISTINCT_FRACTION * len(values)
