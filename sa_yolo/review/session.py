"""Review state and rules: an image's current boxes, edit validation, and optimistic concurrency control."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.review.dataset import ReviewDataset, ReviewImage
from sa_yolo.review.defects import DefectContext, DefectIndex
from sa_yolo.review.identity import ImageResolver
from sa_yolo.review.images import ReviewImageLoader
from sa_yolo.review.polygons import update_polygons
from sa_yolo.storage.review_records import (
    Author,
    Box,
    BoxDecision,
    DecisionStatus,
    ImageCheck,
    ImageReview,
    JsonRings,
    PortablePath,
)
from sa_yolo.storage.review_store import ReviewStore

MAX_CLASS_COUNT = 200
MAX_CLASS_NAME_LENGTH = 100


class EditConflictError(UserError):
    """Another reviewer changed the state that an edit was based on. No part of the edit was saved."""


class BoxEdit(NamedTuple):
    """A box's new state. `revision` is the one that the reviewer saw, or 0 for a new box."""

    key: str
    revision: int
    status: DecisionStatus
    class_name: str
    xyxy: Box
    severity: str | None = None
    note: str = ""
    polygons: JsonRings | None = None  # None keeps the current ones, which follow the box; [] removes them
    polygons_made_by: Author | None = None


class CheckEdit(NamedTuple):
    """Marks an image as checked, with the `file` that contains its pixels. A `file` of None removes the mark."""

    revision: int  # the image's revision that the reviewer saw
    file: Path | None
    class_names: Sequence[str] | None = None  # the classes that the reviewer saw; by default all


class ReviewSession:
    """A review dataset with its store, to which other processes may also write.

    Args:
        dataset: The images and boxes to review.
        reviewer: The name that is stored with each decision.

    Example:
        >>> session = ReviewSession(load_review_dataset(Path("found")), "ana")  # doctest: +SKIP
        >>> image = session.dataset.images[0]  # doctest: +SKIP
        >>> box = session.list_boxes(image)[0]  # doctest: +SKIP
        >>> edit = BoxEdit(box.key, box.revision, "accepted", box.class_name, box.xyxy)  # doctest: +SKIP
        >>> session.apply_edits(image, [edit])  # doctest: +SKIP
    """

    def __init__(self, dataset: ReviewDataset, reviewer: str) -> None:
        self.dataset = dataset
        self.reviewer = reviewer
        self._store = ReviewStore(dataset.directory, create=True)
        with self._store.write_transaction():
            self.reviews = self._store.read_reviews()
            self._store.add_classes(dataset.class_names)
            self.class_names = self._store.read_class_names()
        self.resolver = ImageResolver(dataset, self.reviews)
        self.image_loader = ReviewImageLoader(dataset.directory, self.resolver)
        self._defects = DefectIndex(dataset.report_directory or dataset.directory, dataset.images)
        self.reload_decisions()

    def close(self) -> None:
        self._store.close()

    def reload_decisions(self) -> None:
        """Read the rows that were added since the last call, including those of other processes."""
        with self._store.read_transaction():
            self._read_updates()

    def merge_evidence(self, latest: ReviewDataset) -> None:
        """Apply the result of `load_updated_evidence`. Images keep their indices, because open pages use them."""
        images = {image.key: image for image in self.dataset.images}
        for image in latest.images:
            images.setdefault(image.key, image).proposals = image.proposals
        self.dataset.images[:] = images.values()
        self.dataset.class_names, self.dataset.evidence_revision = latest.class_names, latest.evidence_revision
        self._defects.reload_report(force=True)
        with self._edit_store():
            self._store.add_classes(latest.class_names)

    def identify_reviewed_images(self) -> None:
        """Match every stored review with its image. This reads the reviewed files, and all files after a rename."""
        list(self.resolver.identify_reviewed_images())
        self.record_content_ids()

    def record_content_ids(self) -> None:
        """Add the content ids of the identified images to reviews that lack one, as those of format version 1 do."""
        with self._edit_store():
            for image in self.dataset.images:
                self._record_content_id(image)

    def get_review(self, image: ReviewImage) -> ImageReview:
        review = self.resolver.find_review(image) or ImageReview(image.width, image.height)
        if review.check and self._has_unverified_check(image, review):
            return replace(review, check=replace(review.check, checked=False))
        return review

    def count_checked_images(self) -> int:
        reviewed_images = filter(self.resolver.find_review, self.dataset.images)
        return sum(self.get_review(image).is_checked for image in reviewed_images)

    def get_defect_context(self, image: ReviewImage, box: BoxDecision) -> DefectContext | None:
        """Return the defect that the report assigns to `box`, with the current decisions on its other views."""
        defect = self._defects.find_defect(image, box)
        if defect is None:
            return None
        other_decisions = []
        is_status_inherited = defect.status != "unchecked"
        for view_image, box_key in defect.views:
            review = self.resolver.find_review(view_image)
            if review is None or (decision := review.find_decision(box_key)) is None:
                continue
            status_time = review.status_times.get((decision.key, defect.status))
            if status_time and status_time <= defect.review_time:
                is_status_inherited = False  # it came from this store, whose current state supersedes it
            if (view_image.key, decision.key) != (image.key, box.key):
                other_decisions.append((view_image, decision))
        return DefectContext(defect, other_decisions, defect.status if is_status_inherited else None)

    def list_boxes(self, image: ReviewImage) -> list[BoxDecision]:
        """Return the current state of an image's boxes: first the proposals, then the drawn boxes."""
        proposals = {proposal.key: proposal for proposal in image.proposals}
        review = self.get_review(image)
        label_keys = {key for key, proposal in proposals.items() if proposal.origin == "label"}
        decisions = review.boxes | review.match_label_decisions(label_keys)
        boxes = [
            proposal.complete_decision(decisions[key]) if key in decisions else proposal.to_unchecked_decision()
            for key, proposal in proposals.items()
        ]
        # Drop decisions on labels that another tool has since changed or deleted.
        return boxes + [box for key, box in decisions.items() if key not in proposals and box.origin != "label"]

    def get_revision(self, image: ReviewImage) -> int:
        """Return a number that increases with every change to the image."""
        review = self.get_review(image)
        return sum(box.revision for box in review.boxes.values()) + review.check_revision

    def add_class(self, raw_name: str) -> str:
        """Add a class, and return its stored name. No existing check covers it."""
        name = _normalize_class_name(raw_name)
        with self._edit_store():
            if name not in self.class_names and len(self.class_names) >= MAX_CLASS_COUNT:
                raise UserError(f"Cannot add class {name!r}: the limit is {MAX_CLASS_COUNT} classes.")
            self._store.add_classes([name])
        return name

    def rename_class(self, name: str, raw_new_name: str) -> str:
        """Rename a class that a reviewer added, and return its stored name. An existing name merges the two."""
        new_name = _normalize_class_name(raw_new_name)
        with self._edit_store():
            self._require_editable_class(name)
            if new_name != name:
                self._store.replace_class(name, new_name)
        return new_name

    def remove_class(self, name: str) -> None:
        """Remove a class that a reviewer added and that no box has."""
        with self._edit_store():
            self._require_editable_class(name)
            boxes = (box for review in self.reviews for box in review.boxes.values() if box.class_name == name)
            if box_count := sum((box.origin, box.status) != ("drawn", "rejected") for box in boxes):
                raise UserError(
                    f"Cannot remove class {name!r}, because {box_count:,} box(es) have it. "
                    "Rename it to the class that they should have."
                )
            self._store.replace_class(name, None)

    def apply_edits(
        self,
        image: ReviewImage,
        edits: Sequence[BoxEdit],
        check: CheckEdit | None = None,
        check_revision: int | None = None,
    ) -> None:
        """Save box `edits` and an optional `check` for one image, in one transaction.

        Args:
            image: The edited image.
            edits: The new states of boxes.
            check: The new state of the checked mark.
            check_revision: If given, the revision that the checked mark must still have, or 0 for no mark.

        Raises:
            EditConflictError: If the revision of a box, of the mark, or for a check that of the image, is stale.
            UserError: If a class is unknown, a box is invalid, or a checked image would have undecided boxes.
        """
        stored_key, content_id, *_ = self.resolver.identify_image(image)
        with self._edit_store():
            review = self.get_review(image)
            boxes = {box.key: box for box in self.list_boxes(image)}
            if check_revision not in (None, review.check_revision):
                raise _create_conflict_error("this image's checked mark", [*filter(None, [review.check])])
            if check and check.revision != self.get_revision(image):
                raise _create_conflict_error("this image", [*review.boxes.values(), *filter(None, [review.check])])
            edited_boxes = [self._apply_box_edit(image, boxes.get(edit.key), edit) for edit in edits]
            if check and check.file:
                self._require_no_reversed_rejection(image, boxes, edited_boxes)
            boxes |= {box.key: box for box in edited_boxes}
            new_check = self._build_check(review, check, has_undecided=any(map(is_undecided, boxes.values())))
            if review.row_id is not None and not self._record_content_id(image, is_checked_again=bool(new_check)):
                content_id = review.content_id
            size = (image.width, image.height)
            self._store.add_decisions(stored_key, size, edited_boxes, new_check, self.reviewer, content_id)

    @contextmanager
    def _edit_store(self) -> Iterator[None]:
        """Run the block in a write transaction on the latest state, and then read what it wrote."""
        with self._store.write_transaction():
            self._read_updates()
            yield
        self.reload_decisions()

    def _read_updates(self) -> None:
        self._store.read_reviews()
        self.class_names = self._store.read_class_names()
        self._defects.reload_report()

    def _has_unverified_check(self, image: ReviewImage, review: ImageReview) -> bool:
        identity = self.resolver.get_identity(image)
        return identity is not None and identity.unverified_check_revision == review.check_revision

    def _record_content_id(self, image: ReviewImage, is_checked_again: bool = False) -> bool:
        """Give the image's review a content id if it lacks one and its file is verified. Return whether it did."""
        identity = self.resolver.get_identity(image)
        review = self.resolver.find_review(image)
        if not (identity and identity.content_id and review) or review.content_id:
            return False
        if self._has_unverified_check(image, review) and not is_checked_again:
            return False
        self._store.set_content_id(review.row_id, identity.content_id)
        return True

    def _require_editable_class(self, name: str) -> None:
        if name not in self.class_names:
            raise UserError(f"There is no class {name!r}.")
        if name in self.dataset.class_names:
            raise UserError(
                f"Class {name!r} comes from the model or the dataset. To change it, train with --data.rename OLD=NEW."
            )

    def _require_no_reversed_rejection(
        self, image: ReviewImage, boxes: dict[str, BoxDecision], edited_boxes: list[BoxDecision]
    ) -> None:
        for box in edited_boxes:
            if box.status == "accepted" and box.key in boxes and is_undecided(boxes[box.key]):
                context = self.get_defect_context(image, boxes[box.key])
                if context and context.implied_status != "accepted":
                    raise EditConflictError(
                        f"The {box.class_name} in this image is rejected elsewhere, so the mark was not saved. "
                        "Look at the box, and then mark the image again."
                    )

    def _apply_box_edit(self, image: ReviewImage, box: BoxDecision | None, edit: BoxEdit) -> BoxDecision:
        if box is None:
            box = BoxDecision(edit.key, edit.status, edit.class_name, edit.xyxy, "drawn", "person")
        if edit.revision != box.revision:
            raise _create_conflict_error("this box", [box])
        if edit.class_name not in self.class_names:
            raise UserError(f"There is no class {edit.class_name!r}; another tab may have renamed it. Choose another.")
        x1, y1, x2, y2 = edit.xyxy
        is_inside = 0 <= x1 < x2 <= image.width and 0 <= y1 < y2 <= image.height
        is_unchanged = box.origin != "drawn" and edit.xyxy == box.xyxy
        if not (is_inside or is_unchanged):
            raise UserError(
                f"A box needs a positive area inside the {image.width}x{image.height} image, got {edit.xyxy}."
            )
        proposals = [proposal for proposal in image.proposals if proposal.key == box.key]
        original_states = [(proposal.class_name, proposal.xyxy) for proposal in proposals]
        is_model_box = box.origin != "label" and (edit.class_name, edit.xyxy) in original_states
        edited_box = replace(box, made_by="model" if is_model_box else "person", **edit._asdict())
        return update_polygons(box, edited_box, proposals[-1] if proposals else None)

    def _build_check(self, review: ImageReview, edit: CheckEdit | None, has_undecided: bool) -> ImageCheck | None:
        """Return the check row to add, if any. An image with an undecided box is never checked."""
        if edit and edit.file:
            if has_undecided:
                raise UserError("Accept or reject every box before marking the image as wholly checked.")
            file = PortablePath.from_path(edit.file, self.dataset.directory)
            seen_names = self.class_names if edit.class_names is None else edit.class_names
            class_names = tuple(name for name in self.class_names if name in seen_names)
            return ImageCheck(True, file, edit.file.stat().st_size, class_names=class_names)
        if review.check and review.is_checked and (edit or has_undecided):
            return replace(review.check, checked=False)
        return None


def is_undecided(box: BoxDecision) -> bool:
    """Return whether `box` still requires a decision. A near miss does not: it is background unless accepted."""
    return box.status == "unchecked" and box.origin != "near miss"


def _normalize_class_name(raw_name: str) -> str:
    """Normalize a name as the dataset readers do."""
    name = unicodedata.normalize("NFC", raw_name.strip())
    if not (0 < len(name) <= MAX_CLASS_NAME_LENGTH and name.isprintable()):
        raise UserError(f"A class name requires 1 to {MAX_CLASS_NAME_LENGTH} printable characters, got {name!r}.")
    return name


def _create_conflict_error(subject: str, states: Sequence[BoxDecision | ImageCheck]) -> EditConflictError:
    latest = max(states, key=lambda state: state.time, default=None)
    reviewer = latest.who if latest and latest.who else "Someone"
    return EditConflictError(
        f"{reviewer} changed {subject} in another tab, so your change was not saved. The saved version is shown."
    )
