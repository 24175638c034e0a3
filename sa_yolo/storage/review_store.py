"""The queries on review.sqlite, which stores reviewers' decisions on boxes and images.

The decision tables are append-only. The latest row of a box or an image is its state, and earlier rows are its history.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from sa_yolo.storage.review_database import ReviewDatabase
from sa_yolo.storage.review_records import (
    BoxDecision,
    ImageCheck,
    ImageKey,
    ImageReview,
    PortablePath,
    ReviewIndex,
    ReviewSubject,
)

STORE_FILE_NAME = "review.sqlite"


def read_decisions(directory: Path) -> dict[ImageKey, ImageReview]:
    """Return the state of each reviewed image, without modifying the store. Empty if `directory` has none.

    If several files were reviewed under one path, the latest is returned. Its `content_id` identifies the file.

    Example:
        >>> review = read_decisions(Path("found"))[ImageKey("flight/a.jpg")]  # doctest: +SKIP
        >>> review.get_decision("broken", [10, 20, 90, 60]).status  # doctest: +SKIP
        'accepted'
    """
    if not (directory / STORE_FILE_NAME).is_file():
        return {}
    with open_for_reading(directory) as store:
        return {review.key: review for review in store.read_reviews()}


def read_image_directories(directory: Path) -> list[Path]:
    """Return the existing directories that `review --images` recorded in the store of `directory`, latest first."""
    if not (directory / STORE_FILE_NAME).is_file():
        return []
    with open_for_reading(directory) as store:
        return store.read_image_directories()


@contextmanager
def open_for_reading(directory: Path) -> Iterator["ReviewStore"]:
    """Yield a read-only snapshot of the store in `directory`."""
    with closing(ReviewStore(directory)) as store, store.read_transaction():
        yield store


class ReviewStore(ReviewDatabase):
    """The queries on review.sqlite.

    Args:
        directory: The results directory.
        create: Whether to create or migrate the file and allow writes. Otherwise the file is never modified.
    """

    def __init__(self, directory: Path, create: bool = False) -> None:
        super().__init__(directory / STORE_FILE_NAME, create)
        self._directory = directory
        self._reviews = ReviewIndex()
        self._checked_reviews: dict[int, ImageReview] = {}  # by check id
        self._last_row_ids: dict[str, int] = {}  # by table

    def read_class_names(self) -> list[str]:
        return [name for (name,) in self._database.execute("SELECT name FROM classes ORDER BY rowid")]

    def add_classes(self, names: Sequence[str]) -> None:
        """Add classes. A check that lists no classes is first limited to the existing ones."""
        existing_names = self.read_class_names()
        if existing_names and set(names) - set(existing_names):
            self._database.execute(
                "INSERT INTO check_classes SELECT NULL, id, ? FROM checks "
                "WHERE id NOT IN (SELECT check_id FROM check_classes)",
                (json.dumps(existing_names),),
            )
        self._database.executemany("INSERT OR IGNORE INTO classes VALUES (?)", [(name,) for name in names])

    def replace_class(self, name: str, new_name: str | None) -> None:
        """Rename a class, merge it into the existing class `new_name`, or remove it if `new_name` is None.

        The affected boxes and checks get new rows, which keep their reviewer and time.
        """
        for review in self.read_reviews():
            for box in review.boxes.values():
                if box.class_name == name and new_name:
                    self._insert_box(review.row_id, replace(box, class_name=new_name))
            if review.check and review.check.class_names and name in review.check.class_names:
                names = (new_name if covered == name else covered for covered in review.check.class_names)
                class_names = tuple(dict.fromkeys(filter(None, names)))
                self._insert_check(review.row_id, replace(review.check, class_names=class_names))
        if new_name is None or new_name in self.read_class_names():
            self._database.execute("DELETE FROM classes WHERE name = ?", (name,))
        else:
            self._database.execute("UPDATE classes SET name = ? WHERE name = ?", (new_name, name))

    def read_subject(self) -> ReviewSubject | None:
        row = self._database.execute("SELECT kind, relative_path, absolute_path FROM subject").fetchone()
        return ReviewSubject(row[0], PortablePath(*map(os.fsdecode, row[1:]))) if row else None

    def set_subject(self, subject: ReviewSubject) -> None:
        self._database.execute("DELETE FROM subject")
        self._database.execute(
            "INSERT INTO subject VALUES (?, ?, ?)", (subject.kind, *map(os.fsencode, subject.location))
        )

    def read_image_directories(self) -> list[Path]:
        """Return the recorded image directories that exist, latest first."""
        rows = self._database.execute("SELECT relative_path, absolute_path FROM image_directories ORDER BY rowid DESC")
        locations = (PortablePath(*map(os.fsdecode, row)) for row in rows)
        paths = (path for location in locations for path in location.find_existing_paths(self._directory))
        return list(dict.fromkeys(paths))

    def add_image_directories(self, directories: Iterable[Path]) -> None:
        locations = (PortablePath.from_path(directory, self._directory) for directory in directories)
        self._database.executemany(
            "INSERT OR REPLACE INTO image_directories VALUES (?, ?)",
            [tuple(map(os.fsencode, location)) for location in locations],
        )

    def read_reviews(self) -> ReviewIndex:
        """Return the state of each image that has any rows. A later call updates the same objects with the new rows.

        In a write transaction, call it only before the first write, because the index cannot be rolled back.
        """
        reviews = self._reviews
        image_columns = "source, frame, page, width, height, (SELECT content_id FROM image_contents WHERE image = t.id)"
        for row_id, source, frame, page, width, height, content_id in self._read_new_rows("images", image_columns):
            key = ImageKey(os.fsdecode(source), frame, page)
            reviews.add_image_row(row_id, ImageReview(width, height, content_id=content_id, key=key, row_id=row_id))
        for _, row_id, content_id in self._read_new_rows("image_contents", "image, content_id"):
            reviews.set_content_id(row_id, content_id)
        self._read_new_boxes()
        self._read_new_checks()
        return reviews

    def add_decisions(
        self,
        image_key: ImageKey,
        size: tuple[int, int],
        boxes: Sequence[BoxDecision],
        check: ImageCheck | None,
        reviewer: str,
        content_id: str | None = None,
    ) -> None:
        """Append new states of an image's `boxes`, and optionally its `check`, with `reviewer` and the current time."""
        row_id = self._get_or_insert_image(image_key, size, content_id)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        for box in boxes:
            self._insert_box(row_id, replace(box, who=reviewer, time=time))
        if check:
            self._insert_check(row_id, replace(check, who=reviewer, time=time))

    def set_content_id(self, row_id: int | None, content_id: str) -> None:
        """Record the content id of a row of `images`, unless it has one."""
        self._database.execute("INSERT OR IGNORE INTO image_contents VALUES (NULL, ?, ?)", (row_id, content_id))

    def _read_new_rows(self, table: str, columns: str, join: str = "") -> list[tuple]:
        """Return the id and `columns` of each row that was added since the last call."""
        query = f"SELECT id, {columns} FROM {table} AS t {join} WHERE id > ? ORDER BY id"
        rows = self._database.execute(query, (self._last_row_ids.get(table, 0),)).fetchall()
        if rows:
            self._last_row_ids[table] = rows[-1][0]
        return rows

    def _read_new_boxes(self) -> None:
        columns = "image, key, status, class, x1, y1, x2, y2, origin, t.made_by, severity, note, who, time"
        rows = self._read_new_rows("boxes", f"{columns}, rings, p.made_by", "LEFT JOIN box_polygons AS p ON box = id")
        for revision, row_id, key, status, name, x1, y1, x2, y2, *values, rings, polygons_made_by in rows:
            if review := self._reviews.by_row_id.get(row_id):
                values += [revision, rings and json.loads(rings), polygons_made_by]
                review.boxes[key] = BoxDecision(key, status, name, (x1, y1, x2, y2), *values)
                review.status_times.setdefault((key, status), review.boxes[key].time)

    def _read_new_checks(self) -> None:
        columns = "image, checked, relative_path, absolute_path, file_bytes, who, time"
        for revision, row_id, checked, relative, absolute, *values in self._read_new_rows("checks", columns):
            if review := self._reviews.by_row_id.get(row_id):
                file = PortablePath(os.fsdecode(relative), os.fsdecode(absolute))
                review.check = ImageCheck(bool(checked), file, *[*values, revision])
                self._checked_reviews[revision] = review
        for _, revision, class_names in self._read_new_rows("check_classes", "check_id, class_names"):
            review = self._checked_reviews.get(revision)
            if review and review.check and review.check.revision == revision:
                review.check = replace(review.check, class_names=tuple(json.loads(class_names)))

    def _get_or_insert_image(self, image_key: ImageKey, size: tuple[int, int], content_id: str | None) -> int:
        key_values = (os.fsencode(image_key.source), *image_key[1:])  # a file name may not be valid UTF-8
        query = (
            "SELECT images.id FROM images LEFT JOIN image_contents ON image = images.id "
            "WHERE source = ? AND frame IS ? AND page IS ? AND content_id IS ? ORDER BY images.id"
        )
        if existing_row := self._database.execute(query, (*key_values, content_id)).fetchone():
            return existing_row[0]
        row_id = self._insert_row("images", (*key_values, *size))
        if content_id is not None:
            self.set_content_id(row_id, content_id)
        return row_id

    def _insert_box(self, row_id: int | None, box: BoxDecision) -> None:
        state = (box.key, box.status, box.class_name, *box.xyxy, box.origin, box.made_by, box.severity, box.note)
        box_id = self._insert_row("boxes", (row_id, *state, box.who, box.time))
        if box.polygons is not None:
            values = (box_id, json.dumps(box.polygons, separators=(",", ":")), box.polygons_made_by)
            self._database.execute("INSERT INTO box_polygons VALUES (?, ?, ?)", values)

    def _insert_check(self, row_id: int | None, check: ImageCheck) -> None:
        state = (check.checked, *map(os.fsencode, check.file), check.file_bytes)
        check_id = self._insert_row("checks", (row_id, *state, check.who, check.time))
        if check.class_names is not None:
            self._insert_row("check_classes", (check_id, json.dumps(check.class_names)))

    def _insert_row(self, table: str, values: tuple) -> int:
        placeholders = ", ".join("?" * len(values))
        return self._database.execute(f"INSERT INTO {table} VALUES (NULL, {placeholders})", values).lastrowid or 0
