"""Read an asset's criticality: a number or a level, where a higher value ranks higher."""

import re

from sa_yolo.inspection.asset_files.coordinates import is_missing_value
from sa_yolo.inspection.asset_files.headers import split_words
from sa_yolo.inspection.asset_files.layer import Layer

LEVELS = {"low": 1.0, "medium": 2.0, "high": 3.0, "critical": 4.0}
# A shapefile truncates a header to 10 characters.
_HEADER_WORDS = {"criticality", "criticalit", "criticité", "criticidad", "criticidade", "kritikalität"}


def find_criticality_column(layer: Layer) -> int | None:
    matches = [column for column, header in enumerate(layer.headers) if _HEADER_WORDS.intersection(split_words(header))]
    return min(matches, key=lambda column: len(layer.headers[column]), default=None)


def parse_criticality(cell: str) -> float | None:
    """Return None for a missing value. Raise ValueError for a value that is neither a number nor in `LEVELS`."""
    if is_missing_value(cell):
        return None
    if re.fullmatch(r"-?\d{1,9}([.,]\d+)?", cell):
        return float(cell.replace(",", "."))
    if cell.casefold() not in LEVELS:
        raise ValueError(cell)
    return LEVELS[cell.casefold()]
