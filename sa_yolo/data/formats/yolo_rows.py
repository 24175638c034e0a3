"""Parse YOLO rows, and infer the meaning of their extra columns.

A row of seven or more numbers can be a polygon, a box with keypoints, or either with a score and a track id. One row
often fits several of these layouts, so the layout is inferred from all of a dataset's rows.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.shapes import RawShape, make_centred_box, make_polygon

_BOX_LENGTH = 4
_MIN_POLYGON_LENGTH = 6
_BOX_MARGIN = 0.1  # the fraction of its side by which a box may exceed the image, or a keypoint its box
_MIN_FITTING_FRACTION = 0.8
_MAX_SAMPLE_COUNT = 200
_MIN_KEYPOINT_COUNT = 2  # with fewer in a dataset, a triangle can fit by chance
_MAX_KEYPOINT_COUNT = 200
_VISIBILITY_FLAGS = (0, 1, 2)


class YoloRow(NamedTuple):
    line_number: int
    class_index: float
    values: list[float]


class RowLayout(NamedTuple):
    """The meaning of the values in a row that has more than a box."""

    is_box: bool = False  # otherwise a polygon
    trailing_count: int = 0  # the number of values after a polygon
    message: str | None = None  # for the user, if the layout was inferred
    has_tracker_rows: bool = False  # whether rows of a triangle's length are boxes, among polygons
    oriented: bool | None = None  # whether polygons are oriented boxes, if the dataset declares it


def parse_rows(text: str) -> list[YoloRow]:
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        try:
            values = list(map(float, line.split()))
        except ValueError:
            values = _parse_row_leniently(line, line_number)
        if values:
            rows.append(YoloRow(line_number, values[0], values[1:]))
    return rows


def _parse_row_leniently(line: str, line_number: int) -> list[float]:
    """Parse a row that has a comment, decimal commas, or comma or semicolon separators."""
    row = line.partition("#")[0].strip()
    fields = re.split(r"[\s;]+", row)
    if "." not in row and len(fields) >= 5 and not any(field.endswith(",") for field in fields):
        fields = [field.replace(",", ".") for field in fields]
    else:
        fields = re.split(r"[\s;,]+", row)
    try:
        return [float(field) for field in fields if field]
    except ValueError:
        raise LabelFileError(f"{line.strip()[:60]!r} is not a row of numbers", line_number) from None


def convert_row(row: YoloRow, names: dict[int, str] | None, layout: RowLayout) -> RawShape:
    """Return the row's shape. Without `names`, its class index is its name."""
    line_number, class_index, values = row
    name = names.get(class_index) if names else None  # type: ignore[call-overload]  # 1.0 finds 1
    if name is None:
        name = _name_unlisted_class(class_index, names, line_number)
    is_box = layout.is_box or (layout.has_tracker_rows and len(values) == _MIN_POLYGON_LENGTH)
    if len(values) == _BOX_LENGTH or (is_box and len(values) > _BOX_LENGTH):
        return make_centred_box(name, values[:_BOX_LENGTH], line_number)
    coordinates = values[: len(values) - layout.trailing_count]
    if not _is_polygon_length(len(coordinates)):
        raise LabelFileError(
            f"{len(values) + 1} numbers; a row is a class and then centre x, centre y, width and height, "
            "or a class and then the x and y of three or more points. Keypoints, a score or a track id may follow "
            "only if the other rows have them too",
            line_number,
        )
    return make_polygon(name, coordinates, line_number, layout.oriented)


def _name_unlisted_class(class_index: float, names: dict[int, str] | None, line_number: int) -> str:
    if class_index < 0 or not class_index.is_integer():
        raise LabelFileError(f"the class must be a non-negative integer, not {class_index:g}", line_number)
    if names is not None:
        raise LabelFileError(f"class {class_index:g} has no name; the dataset names {len(names)} classes", line_number)
    return str(int(class_index))


def infer_row_layout(all_rows: Sequence[YoloRow]) -> RowLayout:
    """Return the layout that fits all of a dataset's rows. The default is polygons."""
    rows = [row.values for row in all_rows if len(row.values) > _BOX_LENGTH]
    if not rows:
        return RowLayout()
    if _has_tracker_columns(rows):
        return RowLayout(is_box=True, message=_describe_layout("boxes with a score or a track id"))
    if _has_keypoints(rows):
        return RowLayout(is_box=True, message=_describe_layout("boxes with keypoints"))
    has_ids = _has_track_ids(rows)
    is_applicable = {1: has_ids or len(rows) > 1, 2: has_ids}  # one row with an odd value could be truncated
    for trailing_count in filter(is_applicable.get, is_applicable):
        if all(_is_polygon_length(len(row) - trailing_count) for row in rows):
            return RowLayout(False, trailing_count, _describe_layout("polygons with a score or a track id"))
    triangles = [row for row in rows if len(row) == _MIN_POLYGON_LENGTH]
    if triangles and all(0 < row[-2] <= 1 <= row[-1] for row in triangles) and _has_tracker_columns(triangles):
        description = "polygons and, where they have seven numbers, as boxes with a score and a track id"
        return RowLayout(message=_describe_layout(description), has_tracker_rows=True)
    return RowLayout()


def _describe_layout(description: str) -> str:
    return (
        f"the label rows are read as {description}, and the extra columns are not used; "
        "if they are plain polygons, add `task: segment` to data.yaml"
    )


def _is_polygon_length(length: int) -> bool:
    return length >= _MIN_POLYGON_LENGTH and length % 2 == 0


def _is_valid_box(values: Sequence[float]) -> bool:
    return all(
        side > 0 and abs(centre - 0.5) + side / 2 <= 0.5 + _BOX_MARGIN * side
        for centre, side in (values[0:3:2], values[1:4:2])
    )


def _has_tracker_columns(rows: list[list[float]]) -> bool:
    """Return whether each row is a box with one more value, or with two of which one is an integer id."""
    extras = [row[_BOX_LENGTH:] for row in rows]
    if any(len(values) > 2 for values in extras):
        return False
    pairs = [values for values in extras if len(values) == 2]
    has_ids = any(all(pair[column].is_integer() for pair in pairs) for column in (0, 1))
    return has_ids and np.mean([_is_valid_box(row) for row in rows]).item() >= _MIN_FITTING_FRACTION


def _has_track_ids(rows: list[list[float]]) -> bool:
    """An id of 0 or 1 is also the coordinate of an image edge, which other vertices of the polygon would share."""
    if not all(row[-1].is_integer() and max(row[:-1]) < 2 for row in rows):
        return False
    return any(row[-1] > 1 for row in rows) or (len(rows) > 1 and all(row[-1] not in row[:-1] for row in rows))


def _has_keypoints(rows: list[list[float]]) -> bool:
    """Return whether the rows are boxes with a fixed number of (x, y) or (x, y, visibility) keypoints."""
    lengths = {len(row) for row in rows}
    if len(lengths) > 1 or max(lengths) > 3 * _MAX_KEYPOINT_COUNT:
        return False
    table = np.array(rows[:: max(1, len(rows) // _MAX_SAMPLE_COUNT)])
    if not np.isfinite(table).all():
        return False
    for trailing_count in range(3):  # a score and a track id
        extras = table[:, _BOX_LENGTH : table.shape[1] - trailing_count]
        for dimension in (3, 2):
            if extras.shape[1] and extras.shape[1] % dimension == 0:
                keypoints = extras.reshape(len(table), -1, dimension)
                if _are_keypoints(table[:, :_BOX_LENGTH], keypoints, has_trailing_values=trailing_count > 0):
                    return True
    return False


def _are_keypoints(boxes: np.ndarray, keypoints: np.ndarray, has_trailing_values: bool) -> bool:
    """Test `keypoints` (rows, points, 2 or 3) against their `boxes` (rows, 4) of centres and sizes."""
    is_valid = np.array([_is_valid_box(box) for box in boxes.tolist()])
    if keypoints.shape[2] == 3 and np.isin(keypoints[..., 2], _VISIBILITY_FLAGS).all():
        return is_valid.mean() >= _MIN_FITTING_FRACTION and (keypoints.shape[1] > 1 or not has_trailing_values)

    centres, sizes, points = boxes[:, None, :2], boxes[:, None, 2:], keypoints[..., :2]
    is_inside = (np.abs(points - centres) <= (0.5 + _BOX_MARGIN) * sizes).all(2)
    is_fitting = is_valid & (is_inside | (points == 0).all(2)).all(1)  # a missing keypoint is at the origin
    if is_fitting.mean() < _MIN_FITTING_FRACTION or (has_trailing_values and len(boxes) == 1):
        return False
    # A small polygon near the image's centre fits too. But its second vertex, which is read as the size here, is near
    # the others, and its edges do not cross.
    max_offset = 1 if is_inside.size < _MIN_KEYPOINT_COUNT else 0.5 + _BOX_MARGIN
    is_size_outside = (np.abs(sizes - centres) > max_offset * sizes).any((1, 2))
    is_crossing = [_has_crossing_edges(ring) for ring in np.concatenate([centres, sizes, points], 1)]
    return (is_size_outside | is_crossing).mean() >= 0.5


def _has_crossing_edges(vertices: np.ndarray) -> bool:
    starts = vertices[:, 0] + 1j * vertices[:, 1]
    ends = np.roll(starts, -1)
    start_sides, end_sides = (
        ((points - starts[:, None]) * (ends - starts).conj()[:, None]).imag for points in (starts, ends)
    )
    is_straddling = start_sides * end_sides < -1e-12
    return bool((is_straddling & is_straddling.T).any())
