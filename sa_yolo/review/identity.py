"""Identify the images under review by content, each when it is first needed, and find their files."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.io.content_id import ContentLocator, compute_content_id
from sa_yolo.review.dataset import ReviewDataset, ReviewImage
from sa_yolo.storage.review_matching import (
    MISSING_IMAGE_REMEDY,
    ReviewMatcher,
    find_checked_file,
    iterate_namesakes,
)
from sa_yolo.storage.review_records import ImageKey, ImageReview, ReviewIndex


class ImageIdentity(NamedTuple):
    """What an image is for the rest of the session, even if its file is replaced meanwhile."""

    stored_key: ImageKey  # the path that its decisions are stored under, which differs after a rename
    content_id: str | None  # None for a stream, and for a missing file whose content was never recorded
    is_path_trusted: bool = True  # whether decisions without a content id at `stored_key` belong to this image
    # The check that has no content id and another file size, so that it may be of another image.
    unverified_check_revision: int | None = None


class ImageResolver:
    """Resolves images to their identities, reviews and files. Thread-safe.

    Args:
        dataset: The images under review.
        reviews: The stored reviews, which another thread may extend.
    """

    def __init__(self, dataset: ReviewDataset, reviews: ReviewIndex) -> None:
        self._dataset = dataset
        self._reviews = reviews
        self._identities: dict[ImageKey, ImageIdentity] = {}
        self._content_ids: dict[tuple[object, ...], str] = {}  # by path and stat signature
        self._locator = ContentLocator(dataset.image_directories)
        self._locator_lock = threading.Lock()
        files = {image.key: image.file for image in dataset.images if image.file}
        self._matcher = ReviewMatcher(reviews, files, self._get_content_id)

    def identify_image(self, image: ReviewImage) -> ImageIdentity:
        """Return the identity of `image`. The first call may read its file."""
        if image.key in self._identities:
            return self._identities[image.key]
        identity = self._identify_result(image) if self._dataset.kind == "results" else self._identify_file(image)
        return identity if identity.content_id is None else self._identities.setdefault(image.key, identity)

    def identify_reviewed_images(self) -> Iterator[ImageIdentity]:
        """Identify each image that may have a review, one per step."""
        images = {image.key: image for image in self._dataset.images}
        if self._dataset.kind == "results":
            return (self.identify_image(images[key]) for key in list(self._reviews.by_key) if key in images)
        return (self.identify_image(images[key]) for key in self._matcher.iterate_candidate_keys())

    def get_identity(self, image: ReviewImage) -> ImageIdentity | None:
        """Return the identity of `image` if it is already known."""
        return self._identities.get(image.key)

    def find_review(self, image: ReviewImage) -> ImageReview | None:
        """Return the review of `image`, without reading files. Until it is identified, that is its path's latest."""
        identity = self._identities.get(image.key)
        if identity is None:
            if image.key not in self._reviews.by_key:
                return None
            if image.content_id is None:
                return self._reviews.by_key[image.key][-1]
            identity = ImageIdentity(image.key, image.content_id)
        review = self._reviews.find_review(identity.stored_key, identity.content_id)
        return review or (self._reviews.find_review(image.key, None) if identity.is_path_trusted else None)

    def find_file(self, image: ReviewImage) -> Path:
        """Return the file that has the content of `image` now. Raise UserError if there is none."""
        content_id = self.identify_image(image).content_id
        if content_id is None:
            file = self._find_namesake(image)
        elif image.file and self._get_content_id(image.file) == content_id:
            file = image.file
        else:
            review = self.find_review(image) if image.key.has_own_file else None
            checked_paths = review.check.file.list_paths(self._dataset.directory) if review and review.check else []
            file = self._search_content(content_id, [*image.list_recorded_paths(), *checked_paths])
        if file is None:
            state = "now holds another image" if image.file and image.file.exists() else "is missing, or was a stream"
            raise UserError(f"the file {state}. {MISSING_IMAGE_REMEDY}")
        return file

    def _identify_file(self, image: ReviewImage) -> ImageIdentity:
        assert image.file is not None
        review = self._matcher.match_review(image.key)
        if review and review.content_id is None and (review.width, review.height) != (image.width, image.height):
            review = None
        content_id = self._get_content_id(image.file)
        return ImageIdentity(review.key if review else image.key, content_id, is_path_trusted=review is not None)

    def _identify_result(self, image: ReviewImage) -> ImageIdentity:
        """Use the content id that `predict` recorded, or else the store's, or else that of the current file."""
        review = self.find_review(image)
        if content_id := image.content_id or (review and review.content_id):
            return ImageIdentity(image.key, content_id)
        file = self._find_namesake(image)
        unverified_check_revision = None
        if review and review.check and image.key.has_own_file:
            with self._locator_lock:
                checked_file = find_checked_file(review, self._dataset.directory, self._locator)
            if checked_file is None and not (file and review.check.matches_size(file)):
                unverified_check_revision = review.check.revision
            file = checked_file or file
        content_id = self._get_content_id(file) if file else None
        return ImageIdentity(image.key, content_id, unverified_check_revision=unverified_check_revision)

    def _find_namesake(self, image: ReviewImage) -> Path | None:
        if image.file and image.file.exists():
            return image.file
        with self._locator_lock:
            return next(iterate_namesakes(image.list_recorded_paths(), self._locator), None)

    def _search_content(self, content_id: str, recorded_paths: list[Path]) -> Path | None:
        with self._locator_lock:
            file = self._locator.find_file(content_id, recorded_paths)
            if file and self._get_content_id(file) != content_id:  # it has changed since the locator read it
                self._locator = ContentLocator(self._dataset.image_directories)
                return self._locator.find_file(content_id, recorded_paths)
            return file

    def _get_content_id(self, file: Path) -> str | None:
        try:
            stat = file.stat()
            signature = (file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if signature not in self._content_ids:
                self._content_ids[signature] = compute_content_id(file)
        except (OSError, UserError):
            return None
        return self._content_ids[signature]
