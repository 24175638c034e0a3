"""The state that format readers share: each image's raw annotations, and the problems and errors found so far."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.data.detection_dataset import DatasetProblem
from sa_yolo.data.formats.errors import FileLocation, InvalidDatasetError, LabelFileError, format_located_message
from sa_yolo.data.formats.headers import HeaderCache
from sa_yolo.data.formats.names import ImageFinder
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.io.directory import DirectoryIndex
from sa_yolo.io.images import ImageHeader

MAX_LABEL_BYTES = 16 * 2**20  # for one image's labels
MAX_INDEX_BYTES = 512 * 2**20  # for a file that lists an entire split, or embeds its image
DEFAULT_CLASS = "object"
_FIRST_READ_BYTES = 2**14
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)

DeclaredSize = tuple[float, float]  # width and height; zero where a file omits a value that its format requires


class RawAnnotation(NamedTuple):
    """One image's unvalidated labels, as one file declares them."""

    image: str
    source: str  # the label file
    shapes: list[RawShape]
    split: str | None = None
    size: DeclaredSize | None = None  # the image size, in formats that declare it
    is_normalized: bool = False
    declared_name: str | None = None  # the image name, in a file that lists many images
    image_id: int | str | None = None
    category_ids: Mapping[str, int | str] | None = None


class ReaderContext:
    """The mutable state of reading one dataset. All paths are relative to its directory.

    Attributes:
        display_path: The dataset's path in messages: its zip file, or else its directory.
        via_negatives: Whether VIA images without a region are background images.
        annotations: The raw annotations read so far.
        class_names: The declared classes, in order. Undeclared classes follow alphabetically.
        problems: What was repaired or skipped.
        errors: What makes the dataset unusable.
        opened_files: The files that a reader has opened.
    """

    def __init__(self, directory: DirectoryIndex, via_negatives: bool = False, archive: Path | None = None) -> None:
        self.directory = directory
        self.display_path = archive or directory.root
        self.via_negatives = via_negatives
        self.finder = ImageFinder(directory)
        self.annotations: list[RawAnnotation] = []
        self.class_names: list[str] = []
        self.problems: list[DatasetProblem] = []
        self.errors: list[DatasetProblem] = []
        self.opened_files: set[str] = set()

    @cached_property
    def header_cache(self) -> HeaderCache:
        return HeaderCache(self.directory)

    def try_read_header(self, image: str) -> ImageHeader | None:
        """Return None for an unreadable image, which is reported when its annotation is validated."""
        try:
            return self.header_cache.get_header(image)
        except UserError:
            return None

    def add_problem(self, path: str, message: str) -> None:
        self.problems.append(DatasetProblem(path, message))

    def add_error(self, path: str, message: str) -> None:
        self.errors.append(DatasetProblem(path, message))

    def declare_classes(self, class_names: Iterable[str]) -> None:
        self.class_names = list(dict.fromkeys([*self.class_names, *class_names]))

    def report_zero_area_shape(self, path: str, location: FileLocation, shape_type: str) -> None:
        self.add_problem(
            path,
            format_located_message(location, f"left out, because its shape type has no bounding box ({shape_type})"),
        )

    def report_unlabelled_images(self, cause: str) -> None:
        """Report each image that has neither an annotation nor a problem yet."""
        covered_paths = {annotation.image for annotation in self.annotations} | {
            problem.path for problem in self.problems
        }
        self.problems += [
            DatasetProblem(image, f"left out: {cause}") for image in self.directory.images if image not in covered_paths
        ]

    def find_image(self, label_file: str, declared_name: str, subset: str = "") -> str | None:
        """Return the image that `declared_name` in `label_file` refers to. If there is none, report that."""
        matches = self.finder.match_declared_name(declared_name, label_file, subset)
        if len(matches) > 1:
            raise LabelFileError(
                f"an image name is ambiguous: {declared_name} could be {matches[0]} or {matches[1]}; rename one"
            )
        if not matches:
            self.add_problem(label_file, f"left out: there is no image called {declared_name[:200]}")
            return None
        return matches[0]

    def add_annotations(self, annotations: list[RawAnnotation]) -> None:
        """Add one file's annotations. If none has a class, every instance gets `DEFAULT_CLASS`."""
        names = {shape.name for annotation in annotations for shape in annotation.shapes}
        if names == {""}:
            self.add_problem(annotations[0].source, f"no object has a class, so all are called {DEFAULT_CLASS!r}")
            for annotation in annotations:
                annotation.shapes[:] = [shape._replace(name=DEFAULT_CLASS) for shape in annotation.shapes]
        self.annotations += annotations

    @contextmanager
    def collect_errors(self, path: str) -> Iterator[None]:
        """Record a `LabelFileError` against `path` and continue, so that all invalid files are reported together."""
        try:
            yield
        except LabelFileError as error:
            self.add_error(path, str(error))

    def raise_on_errors(self) -> None:
        if self.errors:
            raise InvalidDatasetError(self.display_path, sorted(set(self.errors)))

    def read_bytes(self, path: str, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
        self.opened_files.add(path)
        try:
            # A dataset has thousands of tiny files, and a raw descriptor reads one in half the time of `open`.
            descriptor = os.open(self.directory.get_absolute_path(path), _READ_FLAGS)
            try:
                return _read_descriptor(descriptor, max_bytes)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise LabelFileError(f"cannot be read ({error.strerror})") from None

    def read_text(self, path: str, max_bytes: int = MAX_LABEL_BYTES) -> str:
        return decode_text(self.read_bytes(path, max_bytes))


def _read_descriptor(descriptor: int, max_bytes: int) -> bytes:
    first_chunk = os.read(descriptor, _FIRST_READ_BYTES)
    next_byte = os.read(descriptor, 1)
    if not next_byte:
        return first_chunk
    if os.fstat(descriptor).st_size > max_bytes:
        raise LabelFileError(f"the file is over the limit of {max_bytes // 2**20} MB for its file type")
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        return file.readall()


def decode_text(content: bytes, encoding: str = "utf-8") -> str:
    """Decode `content`, and strip its byte-order mark."""
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise LabelFileError(f"the text is not valid {error.encoding.upper()}; save it as UTF-8", line_number) from None


def normalize_class_name(value: object) -> str:
    """Strip surrounding whitespace, and apply NFC so that macOS's decomposed accents compare equal."""
    return unicodedata.normalize("NFC", "" if value is None else str(value).strip())


def parse_declared_size(width: Any, height: Any) -> DeclaredSize:
    """Return (width, height), with 0 for an unknown side. Tools write that as nothing, 0 or -1."""
    return max(float(width or 0), 0), max(float(height or 0), 0)


def parse_flag(flag: Any) -> bool:
    """Parse a boolean as JSON or XML may write it."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")
