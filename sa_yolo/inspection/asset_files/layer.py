"""The common form of every asset format: layers of records, each with text cells and an optional geometry."""

import math
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import shapely

MAX_FILE_BYTES = 64 * 2**20
_MAX_CELL_COUNT = 20_000_000
_MAX_COLUMN_COUNT = 1000


class AssetFileError(Exception):
    """An invalid asset file. The message states the cause and the remedy, and the caller adds the path."""


class MissingColumnError(AssetFileError):
    """A layer lacks a required column, so it is not a list of assets. Other layers of the file may be."""


class Record(NamedTuple):
    """A row or a feature."""

    label: str  # for messages, such as "line 3"
    cells: list[str]  # one per header
    geometry: "shapely.Geometry | None" = None


class Layer(NamedTuple):
    """A CSV file, a worksheet or a GIS layer."""

    name: str  # empty if the file can have only one
    headers: list[str]
    records: list[Record]
    crs: str | None = None  # as the file declares it
    is_table: bool = True

    @classmethod
    def from_features(
        cls, name: str, features: Iterable[tuple[Mapping[str, Any], "shapely.Geometry | None"]], crs: str | None = None
    ) -> "Layer":
        """Create a layer from each feature's properties and geometry. Features may have different properties."""
        features = list(features)
        headers = list(dict.fromkeys(header for properties, _ in features for header in properties))
        check_dimensions(len(features), len(headers))
        records = [
            Record(f"feature {ordinal}", [format_cell(properties.get(header)) for header in headers], geometry)
            for ordinal, (properties, geometry) in enumerate(features, 1)
        ]
        return cls(name, headers, records, crs, is_table=False)

    def get_values(self, column: int) -> list[str]:
        """Return the non-empty cells of `column`."""
        return [record.cells[column] for record in self.records if record.cells[column]]

    def format_headers(self, columns: Iterable[int] | None = None) -> str:
        """Quote the headers of `columns`, or all headers, for a message."""
        headers = self.headers if columns is None else [self.headers[column] for column in columns]
        return ", ".join(repr(header[:40]) for header in headers[:30])


def format_cell(value: Any) -> str:
    """Return `value` as NFC text with single spaces. A whole number has no decimal point, and NaN is empty."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else unicodedata.normalize("NFC", " ".join(str(value).replace("\0", "").split()))


def check_dimensions(row_count: int, column_count: int) -> None:
    if column_count > _MAX_COLUMN_COUNT or row_count * column_count > _MAX_CELL_COUNT:
        raise AssetFileError(
            f"a table of {row_count:,} rows and {column_count:,} columns is over the limit of "
            f"{_MAX_COLUMN_COUNT:,} columns or {_MAX_CELL_COUNT:,} cells. Export only the columns that are needed."
        )


def check_size(byte_count: int, max_bytes: int = MAX_FILE_BYTES) -> None:
    if byte_count > max_bytes:
        raise AssetFileError(f"its content is larger than {max_bytes >> 20} MB. Export only the inspected line.")
