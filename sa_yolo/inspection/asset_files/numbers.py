"""Parse angles and lengths as people and spreadsheets write them. An ambiguous value raises ValueError."""

import re
import unicodedata
from typing import NamedTuple

HEMISPHERES = {
    **dict.fromkeys(("n", "north", "nord", "norte"), "N"),
    **dict.fromkeys(("s", "south", "sud", "süd", "sur", "sul"), "S"),
    **dict.fromkeys(("e", "east", "est", "este", "ost"), "E"),
    **dict.fromkeys(("w", "west", "ouest", "oeste", "ovest"), "W"),
}
_MAX_LENGTH = 60
_NOT_AN_ANGLE = "is not an angle. Write degrees such as 46.8426 or 46°50'33\"N"
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2014", "-")
    | dict.fromkeys("º\u02da", "°")
    | dict.fromkeys("\u2032\u2018\u2019\u00b4", "'")
    | dict.fromkeys("\u2033\u201c\u201d", '"')
)
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_FLOAT = re.compile(rf"{_DECIMAL}(?:e[+-]?\d{{1,2}})?")
_HEMISPHERE = "|".join(sorted(HEMISPHERES, key=len, reverse=True))
_SIGNED_ANGLE = re.compile(rf"(?:({_HEMISPHERE}) ?)?([+-]?) ?([\d.].*?) ?(-?) ?({_HEMISPHERE})?")
_SEXAGESIMAL = re.compile(rf"""({_DECIMAL})(?:(?:[°: ]+|-| - )({_DECIMAL})(?:(?:[': ]+|-| - )({_DECIMAL}))?)?[°'" ]*""")
_LETTER_UNITS = re.compile(rf"(\d) ?(?:deg|d|°) ?({_DECIMAL}) ?m(?: ?({_DECIMAL}) ?s)?")  # 46d30m15s
_GROUPED_NUMBER = re.compile(r"(-?\d{1,3}([,.' ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")


class Angle(NamedTuple):
    degrees: float  # with the sign that was written; the hemisphere is not applied
    hemisphere: str = ""  # N, S, E, W or empty


def parse_angle(cell: str) -> Angle:
    """Parse a value such as 46.84, `46,84`, 4.684E+01, `91.99-`, `(91.99)`, `N46 50.4` or `46°50'24"N`."""
    if _FLOAT.fullmatch(cell.removeprefix("-")):
        return Angle(float(cell))
    text = _normalize_text(cell).replace(",", ".")
    text = _LETTER_UNITS.sub(lambda match: f"{match[1]}°{match[2]}'{match[3] or ''}", text).replace("deg", "°")
    match = _SIGNED_ANGLE.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", text))
    if match is None or (match[1] and match[5]) or (match[2] and match[4]):
        raise ValueError(_NOT_AN_ANGLE)
    prefix, sign, body, trailing_sign, suffix = match.groups()
    magnitude = _parse_magnitude(body)
    return Angle(-magnitude if "-" in sign + trailing_sign else magnitude, HEMISPHERES.get(prefix or suffix, ""))


def parse_length(cell: str) -> float:
    """Parse a projected coordinate such as 5187654.3, `5187654,3`, `5,187,654.3` or `5 187 654`."""
    text = _normalize_text(cell).removesuffix("m").strip()
    match = _GROUPED_NUMBER.fullmatch(text)
    if match:
        if match[2] in ",." and text.count(match[2]) == 1 and not match[3]:
            raise ValueError("may have a decimal mark or a thousands separator. Write it without the separator")
        text = f"{match[1].replace(match[2], '')}.{match[3] or 0}"
    text = text.replace(",", ".")
    if not _FLOAT.fullmatch(text.removeprefix("-")):
        raise ValueError("is not a number. Write a projected coordinate such as 512345.6")
    return float(text)


def _normalize_text(cell: str) -> str:
    if len(cell) > _MAX_LENGTH:
        raise ValueError(f"is longer than {_MAX_LENGTH} characters. Write one coordinate in each cell")
    return unicodedata.normalize("NFKC", cell.translate(_PUNCTUATION)).casefold().lstrip("'").strip()


def _parse_magnitude(text: str) -> float:
    if _FLOAT.fullmatch(text):
        return float(text)
    match = _SEXAGESIMAL.fullmatch(text)
    if match is None:
        if re.fullmatch(r"\d+(\.\d+){2,}", text):
            raise ValueError(
                "has several decimal marks, as if a spreadsheet added thousands separators. "
                "Write degrees such as 46.84262, or name a projected system with --asset-crs EPSG:N"
            )
        raise ValueError(_NOT_AN_ANGLE)
    parts = [float(part) for part in match.groups() if part]
    if any(part > 60 for part in parts[1:]):
        raise ValueError("has minutes or seconds above 60. Write decimal degrees such as 46.8426")
    if any(not part.is_integer() and any(parts[index + 1 :]) for index, part in enumerate(parts)):
        raise ValueError("has a fraction before its minutes or seconds. Write decimal degrees such as 46.8426")
    return sum(part / 60**index for index, part in enumerate(parts))
