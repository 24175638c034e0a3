"""The object instances in an image, either ground truth or detections. Boxes are always xyxy pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sa_yolo.core.polygons import compute_polygon_area


def _create_unset_column() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True, eq=False)
class Instances:
    """The object instances in one image, one row for each. Detections are sorted by descending score.

    Args:
        boxes: (n, 4) float32 xyxy pixels.
        labels: (n,) int64 class indices.
        scores: (n,) float32 from 0 to 1. The default is 1, as for ground truth.
        ignored: (n,) bool. An ignored region, such as a crowd, is neither a positive nor background.
        polygons: (n,) of dtype object: each instance's list of (points, 2) rings in pixels, filled by the even-odd
            rule, or None if it has only a box.
        oriented: (n,) bool. The polygon of an oriented box keeps its box tight under rotation, but is not a mask.

    Example:
        >>> instances = Instances(np.float32([[0, 0, 4, 4], [2, 2, 9, 9]]), np.int64([0, 1]))
        >>> len(instances.select(instances.labels == 1))
        1
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray = field(default_factory=_create_unset_column)
    ignored: np.ndarray = field(default_factory=_create_unset_column, repr=False)
    polygons: np.ndarray = field(default_factory=_create_unset_column, repr=False)
    oriented: np.ndarray = field(default_factory=_create_unset_column, repr=False)

    def __post_init__(self) -> None:
        count = len(self.labels)
        for name, default, dtype in _OPTIONAL_COLUMNS:
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(count, default, dtype))
        if any(len(getattr(self, name)) != count for name in _COLUMNS):
            lengths = {name: len(getattr(self, name)) for name in _COLUMNS}
            raise ValueError(f"Every field requires one row for each instance, got the lengths {lengths}.")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_polygons(self) -> np.ndarray:
        """(n,) bool: whether each instance has a polygon."""
        return np.array([rings is not None for rings in self.polygons], bool)

    @property
    def has_masks(self) -> np.ndarray:
        """(n,) bool: whether each instance is ground truth for a mask: no oriented box, and no ignored region."""
        return self.has_polygons & ~self.oriented & ~self.ignored

    @property
    def area_px(self) -> np.ndarray:
        """(n,) float64: each polygon's area in pixels, or NaN for an instance that has only a box."""
        return np.array([np.nan if rings is None else compute_polygon_area(rings) for rings in self.polygons])

    def select(self, selection: np.ndarray) -> Self:
        """Return the rows selected by a boolean mask or an array of indices."""
        return replace(self, **{name: getattr(self, name)[selection] for name in _COLUMNS})

    @staticmethod
    def create_empty() -> "Instances":
        return Instances(np.zeros((0, 4), np.float32), np.zeros(0, np.int64))

    @staticmethod
    def concatenate(parts: Sequence["Instances"]) -> "Instances":
        return Instances(*(np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS))

    @staticmethod
    def from_table(rows: Any) -> "Instances":
        """Build instances from (n, 6) rows of x1, y1, x2, y2, score and label."""
        table = np.asarray(rows, np.float32).reshape(-1, 6)
        return Instances(table[:, :4], table[:, 5].astype(np.int64), table[:, 4])

    def to_table(self) -> np.ndarray:
        """Return the (n, 6) float32 rows that `from_table` accepts."""
        return np.column_stack([self.boxes, self.scores, self.labels]).astype(np.float32)

    def to_json_entries(self, class_names: list[str]) -> list[dict[str, Any]]:
        """Return the boxes in the JSON format of `check --json` and detections.json."""
        corners = self.boxes.astype(float).round(3).tolist()
        names = [class_names[label] for label in self.labels.tolist()]
        return [{"class": name, "xyxy": box} for name, box in zip(names, corners, strict=True)]


_OPTIONAL_COLUMNS = (  # name, default and dtype
    ("scores", 1, np.float32),
    ("ignored", False, bool),
    ("polygons", None, object),
    ("oriented", False, bool),
)
_COLUMNS = ("boxes", "labels", *(name for name, _, _ in _OPTIONAL_COLUMNS))


@dataclass(frozen=True, slots=True, eq=False)
class LabelledImage:
    """One labelled image. Its size and instances refer to the EXIF-transposed original."""

    path: Path
    width: int
    height: int
    instances: Instances
    # The ids from a COCO source, which the result files reuse.
    image_id: int | str | None = None
    category_ids: Mapping[str, int | str] | None = None  # by class name
    # In merged datasets, the classes that this image's source does not label. Their absence is no negative label.
    unlabelled_classes: tuple[int, ...] = ()
