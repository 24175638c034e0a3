"""Parse JSON, CSV and XML, and report syntax errors with their line numbers."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree import ElementTree

from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.reader import MAX_INDEX_BYTES, MAX_LABEL_BYTES, ReaderContext, decode_text

_DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]*encoding\s*=\s*['\"]([\w.-]+)")
# A declaration that is readable as ASCII cannot be UTF-16, and Windows declares GBK text as its subset GB2312.
_ACTUAL_ENCODINGS = {"utf-16": "utf-8", "gb2312": "gb18030"}


def load_json(context: ReaderContext, path: str) -> Any:
    try:
        return json.loads(context.read_text(path, MAX_INDEX_BYTES))
    except json.JSONDecodeError as error:
        raise LabelFileError(f"not valid JSON ({error.msg})", error.lineno) from None
    except (RecursionError, ValueError):
        raise LabelFileError(
            "not usable JSON: it is nested too deeply, or contains a number with too many digits"
        ) from None


def get_aliased_field[Value](record: dict[str, Value], keys: tuple[str, ...]) -> Value:
    """Return the value of the first of `keys` that `record` has. If it has none, raise KeyError for `keys[0]`."""
    return record[next((key for key in keys if key in record), keys[0])]


def iterate_csv_rows(
    context: ReaderContext, path: str, required_column: str, normalize_name: Callable[[str], str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each non-empty row's line number and its cells by column name. A header is a row with `required_column`."""
    text = context.read_text(path, MAX_INDEX_BYTES)
    header = next((line for line in text.splitlines() if required_column in normalize_name(line)), "")
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=max(",;\t", key=header.count), skipinitialspace=True)
    columns: list[str] = []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if required_column in map(normalize_name, cells):
                columns = list(map(normalize_name, cells))
            elif columns and any(cells):
                yield rows.line_num, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise LabelFileError(f"not valid CSV ({error})", rows.line_num) from None
    if not columns:
        raise LabelFileError(f"it has no column called {required_column}")


def load_xml(context: ReaderContext, path: str, max_bytes: int = MAX_LABEL_BYTES) -> ElementTree.Element:
    """Return the root element, with namespaces stripped from all tags."""
    text = _decode_xml(context.read_bytes(path, max_bytes))
    if "<!ENTITY" in text:
        raise LabelFileError("it declares XML entities, which no labelling tool writes and which are never expanded")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise LabelFileError(f"not valid XML ({str(error).partition(':')[0]})", error.position[0]) from None
    if "xmlns" in text:
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    return root


def _decode_xml(content: bytes) -> str:
    """Select the encoding as XML specifies: the byte-order mark, else the declaration, else UTF-8."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return decode_text(content, "utf-16")
    declaration = _DECLARED_ENCODING.match(content)
    encoding = declaration[1].decode().lower() if declaration else "utf-8"
    try:
        return decode_text(content, _ACTUAL_ENCODINGS.get(encoding, encoding))
    except LookupError:
        raise LabelFileError(f"unknown encoding {encoding!r}; save it as UTF-8", 1) from None
