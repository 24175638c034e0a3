"""Interpret column headers."""

import re
import string
import unicodedata
from collections.abc import Sequence
from typing import Literal

Axis = Literal["latitude", "longitude"]  # in a projected system, the northing and the easting

AXES: tuple[Axis, Axis] = ("latitude", "longitude")
GEOGRAPHIC_WORDS = {
    "latitude": {"latitude", "lat", "latitud", "latitudine", "breitengrad", "breite", "широта", "纬度", "緯度"},
    "longitude": {
        *("longitude", "lon", "lng", "long", "longitud", "longitudine", "längengrad", "länge"),
        *("долгота", "经度", "経度"),
    },
}
PROJECTED_WORDS = {
    "latitude": {"y", "northing", "northings", "hochwert"},
    "longitude": {"x", "easting", "eastings", "rechtswert"},
}
DEGREE_WORDS = {"d", "deg", "degree", "degrees", "grad", "grados"}
MINUTE_WORDS = {"m", "min", "mins", "minute", "minutes", "minuten", "minutos"}
SECOND_WORDS = {"s", "sec", "secs", "second", "seconds", "sek", "sekunden", "segundos"}
HEMISPHERE_COLUMN_WORDS = {"hemisphere", "hem", "hemi", "ref", "dir", "direction", "ns", "ew", "we"}
# Words that do not change which coordinate a header names.
NEUTRAL_WORDS = {
    *("gps", "wgs", "utm", "point", "coord", "coords", "coordinate", "coordinates"),
    *("dd", "dec", "decimal", "metres", "meters", "ft", "feet"),
    *DEGREE_WORDS,
}
_WKT_HEADERS = (["wkt"], ["geometry"], ["geom"], ["the", "geom"], ["wkt", "geom"], ["shape"])
_GLUED_COORDINATE = re.compile(
    r"(gps|point|coord|utm)?(lat(?:itude)?|lon(?:g|gitude)?|x|y)(deg|min|sec|dd|dms|dec|coord|wgs|ref|hem|dir|x|y)?"
)
_SYMBOL_WORDS = str.maketrans({"#": " no ", "°": " deg ", "º": " deg ", "\u2032": " min ", "\u2033": " sec "})


def split_words(header: str) -> list[str]:
    """Return the lower-case words of a header such as `POINT_X`, `LatDeg`, `XCOORD` or `Pole #`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\b[Nn]\.?[°º]", "no ", header).translate(_SYMBOL_WORDS))
    text = re.sub(r"(?<![a-z])'|'(?![a-z])", " min ", text).replace('"', " sec ")
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", text).casefold()):
        match = _GLUED_COORDINATE.fullmatch(word)
        words += filter(None, match.groups()) if match else [word]
    return words


def get_axis(header: str) -> Axis | None:
    """Return the axis that `header` names, if it names exactly one."""
    words = set(split_words(header))
    for vocabulary in (GEOGRAPHIC_WORDS, PROJECTED_WORDS):
        axes = [axis for axis in AXES if words & vocabulary[axis]]
        if axes:
            return axes[0] if len(axes) == 1 else None
    return None


def is_wkt_header(header: str) -> bool:
    return split_words(header) in _WKT_HEADERS


def find_header(headers: Sequence[str], name: str) -> int | None:
    """Return the index of the header `name`, ignoring case unless there is an exact match."""
    if name in headers:
        return headers.index(name)
    return next((index for index, header in enumerate(headers) if header.casefold() == name.casefold()), None)


def parse_column_letter(name: str) -> int | None:
    """Return the index of a spreadsheet's column A to Z."""
    return string.ascii_uppercase.index(name) if re.fullmatch("[A-Z]", name) else None
