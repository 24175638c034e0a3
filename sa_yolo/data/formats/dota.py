"""Read DOTA text, X-AnyLabeling's rotated-box export: four corners in pixels, a class name and a difficult flag."""

import re

from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name
from sa_yolo.data.formats.shapes import make_polygon
from sa_yolo.data.formats.sidecars import Sidecar, read_sidecars

_HEADER_PREFIXES = ("imagesource:", "gsd:")
_NAME_AND_FLAG = re.compile(r"(?P<name>.+?)(\s(?P<difficult>[012]))?")


def read_dota(context: ReaderContext) -> None:
    read_sidecars(context, context.directory.list_files(".txt"), _parse_file)
    context.report_unlabelled_images("no label file")


def _parse_file(context: ReaderContext, path: str) -> Sidecar:
    shapes = []
    for line_number, line in enumerate(context.read_text(path).splitlines(), 1):
        fields = line.strip().split(maxsplit=8)
        if not fields or fields[0].startswith(_HEADER_PREFIXES):
            continue
        name_match = _NAME_AND_FLAG.fullmatch(fields[-1])
        if len(fields) < 9 or name_match is None:
            raise LabelFileError(
                f"a row must be the x and y of four corners and a class name, got {line[:60]!r}", line_number
            )
        with translate_parse_errors(line_number):
            shape = make_polygon(
                normalize_class_name(name_match["name"]), list(map(float, fields[:8])), line_number, oriented=True
            )
        shapes.append(shape._replace(ignored=name_match["difficult"] in ("1", "2")))
    return Sidecar(shapes, None)
