"""Format, escape and decode user-provided text for terminals and spreadsheets."""

import codecs
import unicodedata
from collections.abc import Sequence


def format_text_table(rows: Sequence[Sequence[object]]) -> str:
    """Format rows for a terminal, with the first column left-aligned and the others right-aligned.

    Example:
        >>> print(format_text_table([("class", "boxes"), ("oil", 7)]))
        class   boxes
        oil         7
    """
    cells = [[escape_control_characters(str(value)) for value in row] for row in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        paddings = [" " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        first_cell = row[0] + paddings[0]
        other_cells = [padding + cell for padding, cell in zip(paddings[1:], row[1:], strict=True)]
        lines.append("   ".join([first_cell, *other_cells]))
    return "\n".join(lines)


def escape_formula(cell: str) -> str:
    """Prefix `'` to a cell that a spreadsheet would evaluate as a formula (CSV injection)."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def decode_text_file(content: bytes) -> str:
    """Decode a file from a spreadsheet or an editor: UTF-16 with a BOM, UTF-8, or else Windows-1252."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal displays them instead of interpreting them."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) == "Cc" else character for character in text
    )


def _get_display_width(text: str) -> int:
    return sum(map(_get_character_width, text))


def _get_character_width(character: str) -> int:
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 2
    return 0 if unicodedata.combining(character) else 1
