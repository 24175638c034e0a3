"""Match stored reviews with image files by content, after the files were renamed, moved, geotagged or replaced."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from sa_yolo.io.content_id import ContentLocator
from sa_yolo.storage.review_records import ImageKey, ImageReview, ReviewIndex

MISSING_IMAGE_REMEDY = "If images were moved, pass their new directory to `sa-yolo review` as --images DIR."


def find_checked_file(review: ImageReview, directory: Path, locator: ContentLocator) -> Path | None:
    """Return the file with a checked image's pixels, or None. Without a content id, its name and size must match.

    Args:
        review: The image's review.
        directory: The directory of review.sqlite.
        locator: Searches the directories that the file may have been moved to.
    """
    if review.check is None:
        return None
    recorded_paths = review.check.file.list_paths(directory)
    if review.content_id is not None and review.key.has_own_file:
        return locator.find_file(review.content_id, recorded_paths)
    return next(filter(review.check.matches_size, iterate_namesakes(recorded_paths, locator)), None)


def iterate_namesakes(recorded_paths: list[Path], locator: ContentLocator) -> Iterator[Path]:
    """Yield the `recorded_paths` that exist, and then the moved file that shares their longest suffix, if unique."""
    yield from filter(Path.is_file, recorded_paths)
    if not recorded_paths:
        return
    recorded_parts = recorded_paths[0].parts
    candidates = locator.list_files_named(recorded_paths[0].name)
    for length in range(1, len(recorded_parts) + 1):
        candidates = [file for file in candidates if file.parts[-length:] == recorded_parts[-length:]]
        if len(candidates) == 1:
            yield candidates[0]
            return


class ReviewMatcher:
    """Finds the reviews of the images in a directory or dataset. It reads only the files that a lookup needs.

    Args:
        reviews: The stored reviews.
        files: The current images.
        get_content_id: Returns a file's cached content id, or None if it is unreadable.
    """

    def __init__(
        self, reviews: ReviewIndex, files: Mapping[ImageKey, Path], get_content_id: Callable[[Path], str | None]
    ) -> None:
        self._reviews = reviews
        self._files = files
        self._get_file_content_id = get_content_id

    def match_review(self, key: ImageKey) -> ImageReview | None:
        """Return the review of the content that is now at `key`. A copy of a reviewed image has a review of its own."""
        content_id = self._get_content_id(key)
        if content_id is None:
            return None
        reviews = self._reviews
        review = reviews.find_review(key, content_id)
        review = review or next(filter(self._is_displaced, reviews.by_content_id.get(content_id, ())), None)
        if review is None and (review := reviews.find_review(key, None)) and review.check:
            return review if review.check.matches_size(self._files[key]) else None
        return review

    def iterate_candidate_keys(self) -> Iterable[ImageKey]:
        """Yield the reviewed paths and then, only if a reviewed image is no longer at its path, every other path."""
        reviewed_keys = dict.fromkeys(key for key in list(self._reviews.by_key) if key in self._files)
        yield from reviewed_keys
        if any(map(self._is_displaced, self._reviews)):
            yield from (key for key in self._files if key not in reviewed_keys)

    def _is_displaced(self, review: ImageReview) -> bool:
        return review.content_id is not None and self._get_content_id(review.key) != review.content_id

    def _get_content_id(self, key: ImageKey) -> str | None:
        return self._get_file_content_id(self._files[key]) if key in self._files else None
