"""The images and boxes under review, from prediction results, unlabelled images or a labelled dataset."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from sa_yolo.storage.review_records import Author, Box, BoxDecision, BoxOrigin, ImageKey, JsonRings, format_box_key


class BoxProposal(NamedTuple):
    """A detection or a label, before review."""

    class_name: str
    xyxy: Box
    origin: BoxOrigin
    score: float | None = None
    priority: float | None = None  # triage shows the highest first, and skips None
    reason: str = ""  # why this is a suspected label error
    polygons: JsonRings | None = None
    polygons_made_by: Author = "model"

    @property
    def key(self) -> str:
        return format_box_key(self.class_name, self.xyxy)

    def to_unchecked_decision(self) -> BoxDecision:
        made_by: Author = "person" if self.origin == "label" else "model"
        return self.complete_decision(
            BoxDecision(self.key, "unchecked", self.class_name, self.xyxy, self.origin, made_by)
        )

    def complete_decision(self, decision: BoxDecision) -> BoxDecision:
        """Return a `decision` on this proposal under its current key, and with its polygons if they still apply."""
        if decision.polygons is None and decision.resolve_polygons(self.polygons) is not None:
            return replace(decision, key=self.key, polygons=self.polygons, polygons_made_by=self.polygons_made_by)
        return decision if decision.key == self.key else replace(decision, key=self.key)


@dataclass
class ReviewImage:
    """One image, page or video frame."""

    key: ImageKey
    file: Path | None  # the image or video file; None for a stream, or if it is not at its recorded path
    width: int
    height: int
    proposals: list[BoxProposal] = field(default_factory=list)
    seconds: float | None = None
    descriptor: list[float] | None = None  # from `compute_ood_descriptor`
    ood_score: float = 0.0  # the descriptor's distance from those of the training images
    content_id: str | None = None  # as recorded by `predict`
    recorded_path: Path | None = None  # where `predict` read the file, which may no longer exist

    @property
    def title(self) -> str:
        if self.key.frame is not None:
            return f"{self.key.source}, frame {self.key.frame} at {self.seconds or 0:.1f} s"
        if self.key.page is not None:
            return f"{self.key.source}, page {self.key.page}"
        return self.key.source

    def list_recorded_paths(self) -> list[Path]:
        return [path for path in (self.file, self.recorded_path) if path]


@dataclass
class ReviewDataset:
    """The input of one `sa-yolo review` session.

    Args:
        directory: The directory of review.sqlite.
        thresholds: The model's confidence threshold for each class.
        warnings: Messages to show at start-up, such as unreadable images.
        image_directories: The directories in which to search for an image that was moved.
        report_directory: For prediction results, the directory of the report that is read and updated.
        evidence_revision: For an output directory of `watch`, its `read_evidence_revision` before it was loaded.
    """

    kind: Literal["results", "photos", "labels"]
    directory: Path
    images: list[ReviewImage]
    class_names: list[str]
    thresholds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    image_directories: list[Path] = field(default_factory=list)
    report_directory: Path | None = None
    evidence_revision: int | None = None
