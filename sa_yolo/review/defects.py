"""Read which boxes show the same defect from the report's CSV files."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from sa_yolo.io.tables import escape_formula
from sa_yolo.reports.tables import FINDINGS_FILE_NAME, OBSERVATIONS_FILE_NAME
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.storage.review_records import BoxDecision, ImageKey, ImageReview, format_box_key


class DefectView(NamedTuple):
    image: ReviewImage
    box_key: str  # `format_box_key` of the class and corners in sightings.csv


@dataclass
class ReportedDefect:
    """One finding of the report.

    Args:
        defect_id: The permanent id. Empty in a report of an earlier release.
        status: The effective status when the report was written, which may be inherited from an earlier survey.
        review_time: When that status was decided.
        has_grown: Whether it has grown, so that a rejection of another view may not apply.
        views: The observations, best first.
    """

    finding_id: str
    defect_id: str
    status: str
    review_time: str
    has_grown: bool
    views: list[DefectView] = field(default_factory=list)


class DefectContext(NamedTuple):
    """What was decided elsewhere about the defect in one box."""

    defect: ReportedDefect
    other_decisions: list[tuple[ReviewImage, BoxDecision]]
    inherited_status: str | None

    @property
    def implied_status(self) -> Literal["accepted", "rejected"] | None:
        """The status that an undecided box gets when its image is checked. None if the other views disagree."""
        statuses = [box.status for _, box in self.other_decisions]
        if "rejected" not in (*statuses, self.inherited_status):
            return "accepted"
        return None if "accepted" in statuses or self.defect.has_grown else "rejected"


class DefectIndex:
    """The defects of the report in `directory`, by box. It is empty if there is no readable report."""

    def __init__(self, directory: Path, images: list[ReviewImage]) -> None:
        self._paths = (directory / FINDINGS_FILE_NAME, directory / OBSERVATIONS_FILE_NAME)
        self._images = images
        self._defects: dict[tuple[ImageKey, str], ReportedDefect] = {}
        self._file_signatures: list[tuple[int, int]] = []

    def reload_report(self, force: bool = False) -> None:
        """Read the report if it has changed, or if `force`. While it is unreadable, keep the last version."""
        try:
            signatures = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._paths)]
            if force or signatures != self._file_signatures:
                self._file_signatures = signatures
                self._defects = self._read_defects()
        except (OSError, KeyError, TypeError, ValueError, csv.Error):
            return

    def find_defect(self, image: ReviewImage, box: BoxDecision) -> ReportedDefect | None:
        """Return the defect of a box, by its detected or else its current class and corners."""
        return self._defects.get((image.key, box.key)) or self._defects.get((image.key, box.current_key))

    def list_repeated_views(
        self, reviews: Mapping[ImageKey, ImageReview], is_report_current: bool
    ) -> set[tuple[ImageKey, str]]:
        """Return the image and box key of every view but one of each defect: a decided one, or else the best.

        If `is_report_current`, an unchecked defect with a decided view has been reopened, so its best view is kept.
        """

        def requires_new_decision(defect: ReportedDefect) -> bool:
            return defect.has_grown or (is_report_current and defect.status == "unchecked")

        def is_decided(view: DefectView) -> bool:
            decision = reviews[view.image.key].boxes.get(view.box_key) if view.image.key in reviews else None
            return decision is not None and decision.status != "unchecked"

        defects = {defect.finding_id: defect for defect in self._defects.values()}
        kept_views = (
            next(filter(is_decided, () if requires_new_decision(defect) else defect.views), defect.views[0])
            for defect in defects.values()
        )
        return self._defects.keys() - {(view.image.key, view.box_key) for view in kept_views}

    def _read_defects(self) -> dict[tuple[ImageKey, str], ReportedDefect]:
        findings_path, observations_path = self._paths
        findings = {
            row["id"]: ReportedDefect(
                row["id"],
                row.get("defect_id", ""),
                row["status"],
                row["reviewed_at"],
                row.get("size_change") == "larger",
            )
            for row in _iterate_rows(findings_path)
        }
        images = {image.key._replace(source=_encode_cell(image.key.source)): image for image in self._images}
        defects = {}
        for row in _iterate_rows(observations_path):
            frame, page = (int(row[name]) if row[name] else None for name in ("frame", "page"))
            image = images.get(ImageKey(row["source"], frame, page))
            if image is not None and row["finding"] in findings:
                unescaped_name = row["class"][1:]
                class_name = unescaped_name if escape_formula(unescaped_name) == row["class"] else row["class"]
                box_key = format_box_key(class_name, [float(row[name]) for name in ("x1", "y1", "x2", "y2")])
                defects[image.key, box_key] = findings[row["finding"]]
                findings[row["finding"]].views.append(DefectView(image, box_key))
        return defects


def _encode_cell(text: str) -> str:
    """Return `text` as `encode_csv_rows` stores it."""
    return escape_formula(text).encode(errors="backslashreplace").decode()


def _iterate_rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        yield from csv.DictReader(file)
