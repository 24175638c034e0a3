"""Find the file of each input of a run by its content, and recognise images that a register already has."""

import io
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.survey import FileStamp, SurveyImage
from sa_yolo.io.camera import read_capture_metadata
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.io.directory import match_path_suffix, normalize_case
from sa_yolo.io.images import decode_image, read_header
from sa_yolo.storage.review_records import ImageKey

_VIEW_CELL_SIDE = 8  # in pixels of the view; averaging over a cell removes JPEG noise
_MAX_CELL_DIFFERENCE = 8  # in gray levels


class KnownImages:
    """The images that existing registers recorded for the results that are being read."""

    def __init__(self, images: Iterable[SurveyImage] = ()) -> None:
        self._images_by_key: dict[ImageKey, list[SurveyImage]] = defaultdict(list)
        for image in images:
            self._images_by_key[image.key].append(image)

    def find_records(self, image: SurveyImage) -> list[SurveyImage]:
        """Return the records of `image`. An equal path is not sufficient, because cameras reuse paths."""
        return [record for record in self._images_by_key.get(image.key, ()) if _is_same_image(record, image)]


class InputLocator:
    """Finds the files of inputs.

    Args:
        image_directories: Directories to search for an input that is not at its recorded path.
        later_files: The files of a later survey. An input without a content id that was modified after its run is not
            looked for among these.
    """

    def __init__(self, image_directories: Iterable[Path] = (), later_files: Collection[Path] = ()) -> None:
        self._locator = ContentLocator(image_directories)
        self._later_files = later_files

    def locate_input(
        self, image: SurveyImage, recorded_paths: list[Path], run_file: Path
    ) -> tuple[Path, str | None] | None:
        """Return the file and the content id of the input that `image` is from, or None if it is missing or changed.

        Args:
            image: The input's first page or frame, with what is known of its content: `content_id`, `stamp`,
                `stored_view` and `capture`.
            recorded_paths: Where the run says that the file is, most likely first.
            run_file: The run's detections.json.
        """
        if file := find_unchanged_file(image):
            return file, image.content_id
        if image.content_id:
            paths = [*recorded_paths, *([image.stamp.path] if image.stamp else [])]
            if file := self._locator.find_file(image.content_id, paths):
                return file.resolve(), image.content_id
        for file in self._list_namesakes(image, recorded_paths, run_file):
            if self._is_plausible(image, file, run_file):
                return file, image.content_id or self._locator.get_content_id(file)
        return None

    def _list_namesakes(self, image: SurveyImage, recorded_paths: list[Path], run_file: Path) -> list[Path]:
        """Return the file at a recorded path, and the only one elsewhere whose path ends most like the recorded one.

        A file that was modified after the run comes last, because another image may have taken its path.
        """
        name = image.recorded_path.replace("\\", "/").rpartition("/")[2]
        files = [path.resolve() for path in recorded_paths if os.path.isfile(path)]
        namesakes = [file.as_posix() for file in self._locator.list_files_named(name) if file.resolve() not in files]
        matches = match_path_suffix(image.recorded_path, {normalize_case(name): namesakes})
        files += [Path(matches[0]).resolve()] if len(matches) == 1 else []
        return sorted(files, key=lambda file: _is_newer(file, run_file))

    def _is_plausible(self, image: SurveyImage, file: Path, run_file: Path) -> bool:
        """Return whether `file` is the image, although no content id confirms it. It may have been re-encoded."""
        if image.frame is not None:
            return image.content_id is None
        try:
            header = read_header(file)
            if image.page is None and not math.isclose(
                header.width * image.height, header.height * image.width, rel_tol=0.02
            ):
                return False
            if image.stored_view:
                has_same_time = image.capture.time in (None, read_capture_metadata(file).time)
                return has_same_time and _resembles_view(file, image.page, image.stored_view())
        except UserError:
            return False
        is_overwritten = file in self._later_files and _is_newer(file, run_file)
        return image.content_id is None and not is_overwritten


def find_unchanged_file(image: SurveyImage) -> Path | None:
    """Return the file at `image.stamp`, if its size and modification time are unchanged."""
    stamp = image.stamp
    return stamp.path if stamp and os.path.isfile(stamp.path) and FileStamp.from_path(stamp.path) == stamp else None


def _is_newer(file: Path, other: Path) -> bool:
    return file.stat().st_mtime_ns > other.stat().st_mtime_ns


def _is_same_image(record: SurveyImage, image: SurveyImage) -> bool:
    if record.run_digest == image.run_digest:
        return True
    if image.content_id and record.content_id:
        return record.content_id == image.content_id
    keys = {observation.key for observation in image.observations}
    return record.run_digest is None and any(observation.key in keys for observation in record.observations)


def _resembles_view(file: Path, page: int | None, encoded_view: bytes) -> bool:
    """Return whether every small region of `file` equals that of the view, up to compression artifacts."""
    view = np.asarray(Image.open(io.BytesIO(encoded_view)))
    size = [max(1, side // _VIEW_CELL_SIDE) for side in view.shape[1::-1]]
    first, second = (
        cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
        for pixels in (view, decode_image(file, max(view.shape), page))
    )
    return bool(cv2.absdiff(first, second).max() <= _MAX_CELL_DIFFERENCE)
