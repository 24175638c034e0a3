"""The record types of review.sqlite: decisions on boxes, checks of images, and their index."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from sa_yolo.core.polygons import Rings, deserialize_polygons

_LABEL_ROUNDING = 0.001  # of an image's side: the error of a YOLO row with three decimals
SEVERITIES = ("low", "medium", "high")
MAX_NOTE_LENGTH = 2000

DecisionStatus = Literal["unchecked", "accepted", "rejected"]
# The source of a box: detections.json's `boxes` or `near_misses`, a reviewer's drawing, or a dataset's labels.
BoxOrigin = Literal["finding", "near miss", "drawn", "label"]
Box = tuple[float, float, float, float]
JsonRings = list[list[list[float]]]  # as `serialize_polygons` returns them
Author = Literal["model", "person"]


class ImageKey(NamedTuple):
    """Identifies one image, page or video frame. `source` is its path exactly as detections.json stores it."""

    source: str
    frame: int | None = None
    page: int | None = None

    @property
    def has_own_file(self) -> bool:
        return self.frame is None and self.page is None


class PortablePath(NamedTuple):
    """A path that still resolves after the results directory is moved, with or without the path's target."""

    relative: str  # to the results directory
    absolute: str

    @classmethod
    def from_path(cls, path: Path, directory: Path) -> "PortablePath":
        """Record `path` both relative to the results `directory` and as an absolute path."""
        absolute = os.path.normpath(path.parent.resolve() / path.name)
        try:
            return cls(Path(os.path.relpath(absolute, directory.resolve())).as_posix(), absolute)
        except ValueError:  # on another drive
            return cls(absolute, absolute)

    def list_paths(self, directory: Path) -> list[Path]:
        """Return the relative path, resolved against the results `directory`, and the absolute path."""
        return [Path(os.path.normpath(directory.resolve() / self.relative)), Path(self.absolute)]

    def find_existing_paths(self, directory: Path) -> list[Path]:
        return [path for path in self.list_paths(directory) if path.exists()]


class ReviewSubject(NamedTuple):
    """The image directory or dataset under review, if that is not the results in the store's own directory."""

    kind: Literal["photos", "labels"]
    location: PortablePath


@dataclass(frozen=True, slots=True)
class BoxDecision:
    """The reviewed state of one box.

    Args:
        key: Identifies the box within its image. For a detection, `format_box_key` of its original class and corners.
        class_name: The current class, which a reviewer may have changed.
        xyxy: The current corners, which a reviewer may have changed.
        made_by: "model" while the class and the corners are as predicted, and otherwise "person".
        who: The reviewer's name.
        time: In UTC, as ISO 8601.
        revision: The row id, or 0 if the decision is not stored yet.
        polygons: The current region, inside `xyxy`. It is empty if a reviewer removed it, and None if the decision
            records none, as in format version 2. `resolve_polygons` handles both.
        polygons_made_by: "model" while `polygons` are as a detector or the segmenter returned them.
    """

    key: str
    status: DecisionStatus
    class_name: str
    xyxy: Box
    origin: BoxOrigin
    made_by: Author
    severity: str | None = None
    note: str = ""
    who: str = ""
    time: str = ""
    revision: int = 0
    polygons: JsonRings | None = None
    polygons_made_by: Author | None = None

    @property
    def current_key(self) -> str:
        """The `format_box_key` of the current class and corners."""
        return format_box_key(self.class_name, self.xyxy)

    def parse_polygons(self) -> Rings | None:
        """Return the recorded `polygons` as arrays, or None if there are none."""
        return deserialize_polygons(self.polygons) if self.polygons else None

    def resolve_polygons[Original](self, original: Original | None) -> JsonRings | Original | None:
        """Return the current region, or None for a box only. `original` is that of the detection or the label."""
        if self.polygons is not None:
            return self.polygons or None
        return original if self.key.endswith(format_box_key("", self.xyxy)) else None


@dataclass(frozen=True, slots=True)
class ImageCheck:
    """Whether a reviewer has checked an entire image, and which file contains the reviewed pixels.

    Args:
        file: The image file. For a video frame or a page, a still image saved in the results directory.
        file_bytes: The file's size, which detects its replacement if the image has no content id.
        class_names: The classes that the reviewer looked for. None means every class of the store.
    """

    checked: bool
    file: PortablePath
    file_bytes: int
    who: str = ""
    time: str = ""
    revision: int = 0
    class_names: tuple[str, ...] | None = None

    def matches_size(self, file: Path) -> bool:
        return file.stat().st_size == self.file_bytes


@dataclass
class ImageReview:
    """The current decisions on one image.

    Args:
        content_id: The `compute_content_id` of the reviewed file, or None if it was not recorded.
        key: The image's path when it was first reviewed.
        row_id: The image's id in the `images` table, or None if it is not stored yet.
        status_times: By box key and status, when the box first had that status.
    """

    width: int
    height: int
    boxes: dict[str, BoxDecision] = field(default_factory=dict)  # by key
    check: ImageCheck | None = None
    content_id: str | None = None
    key: ImageKey = field(default=ImageKey(""))
    row_id: int | None = None
    status_times: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def is_checked(self) -> bool:
        return self.check is not None and self.check.checked

    @property
    def check_revision(self) -> int:
        return self.check.revision if self.check else 0

    def list_unchecked_classes(self, class_names: Iterable[str]) -> list[str]:
        """Return those of `class_names` that no check of this image covers."""
        covered_names = self.check.class_names if self.check and self.check.checked else ()
        return [] if covered_names is None else [name for name in class_names if name not in covered_names]

    def get_decision(self, class_name: str, xyxy: Sequence[float]) -> BoxDecision | None:
        """Return the decision on the detection that has this class and these corners in detections.json."""
        return self.boxes.get(format_box_key(class_name, xyxy))

    def match_label_decisions(self, label_keys: Collection[str]) -> dict[str, BoxDecision]:
        """Return the decision on each of a dataset's labels, whose corners a re-export may have rounded differently."""
        matches = {key: self.boxes[key] for key in label_keys if key in self.boxes}
        tolerance = max(1, _LABEL_ROUNDING * max(self.width, self.height))
        for box in sorted(self.boxes.values(), key=lambda box: -box.revision):
            if box.origin == "label" and box.key not in label_keys:
                offsets = {key: _compute_key_offset(key, box.key) for key in label_keys if key not in matches}
                nearest_key = min(offsets, key=offsets.__getitem__, default=None)
                if nearest_key and offsets[nearest_key] <= tolerance:
                    matches[nearest_key] = box
        return matches

    def find_decision(self, box_key: str) -> BoxDecision | None:
        """Return the decision whose `key`, or else whose `current_key`, is `box_key`."""
        return self.boxes.get(box_key) or next((box for box in self.boxes.values() if box.current_key == box_key), None)

    def list_accepted_boxes(self) -> list[BoxDecision]:
        return [box for box in self.boxes.values() if box.status == "accepted"]

    def list_added_boxes(self) -> list[BoxDecision]:
        """Return the accepted boxes that are not among detections.json's `boxes`, such as drawn ones."""
        return [box for box in self.list_accepted_boxes() if box.origin != "finding"]


def format_box_key(class_name: str, xyxy: Sequence[float]) -> str:
    """Return a key derived from a box's class and corners, so that it does not depend on the order of the boxes."""
    return " ".join([class_name, *(f"{value:.1f}" for value in xyxy)])


def _compute_key_offset(first_key: str, second_key: str) -> float:
    """Return the largest difference between the corners of two box keys, or infinity if their classes differ."""
    (first_name, *first_corners), (second_name, *second_corners) = first_key.rsplit(" ", 4), second_key.rsplit(" ", 4)
    offsets = (abs(float(first) - float(second)) for first, second in zip(first_corners, second_corners, strict=True))
    return max(offsets) if first_name == second_name else math.inf


class ReviewIndex:
    """The reviews of a store, oldest first. One path has several if different files were reviewed under it."""

    def __init__(self) -> None:
        self.by_key: dict[ImageKey, list[ImageReview]] = {}
        self.by_content_id: dict[str, list[ImageReview]] = {}
        self.by_row_id: dict[int, ImageReview] = {}

    def __iter__(self) -> Iterator[ImageReview]:
        return (review for reviews in list(self.by_key.values()) for review in reviews)

    def find_review(self, key: ImageKey, content_id: str | None) -> ImageReview | None:
        """Return the review with exactly this path and content id."""
        return next((review for review in self.by_key.get(key, ()) if review.content_id == content_id), None)

    def add_image_row(self, row_id: int, review: ImageReview) -> None:
        """Index a row of `images`. One without a content id, from another program, continues its path's review."""
        if review.content_id is not None or review.key not in self.by_key:
            self.by_key[review.key] = [*self.by_key.get(review.key, ()), review]
        self.by_row_id[row_id] = self.by_key[review.key][-1]

    def set_content_id(self, row_id: int, content_id: str) -> None:
        self.by_row_id[row_id].content_id = content_id
        self.by_content_id.setdefault(content_id, []).append(self.by_row_id[row_id])
