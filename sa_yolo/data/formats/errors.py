"""The exceptions with which readers reject a label file or a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.data.detection_dataset import DatasetProblem, summarize_problems

# A location within a file: a line number, or text such as "annotation 7".
FileLocation = int | str


class LabelFileError(Exception):
    """A label file is invalid or ambiguous. The message gives the location and the cause."""

    def __init__(self, message: str, location: FileLocation | None = None) -> None:
        super().__init__(message if location is None else format_located_message(location, message))


class InvalidDatasetError(UserError):
    """A dataset has invalid files. The message has three examples per cause, and `errors` has the complete list."""

    def __init__(self, root: Path, errors: list[DatasetProblem]) -> None:
        file_count = len({error.path for error in errors})
        file_phrase = "this file" if file_count == 1 else f"these {file_count} files"
        self.errors = errors
        self.heading = f"Cannot use {root}. Fix {file_phrase}:"
        super().__init__("\n  ".join([self.heading, *summarize_problems(errors)]))


def format_located_message(location: FileLocation, message: str) -> str:
    """Prefix `message` with a location in a file."""
    return f"line {location}: {message}" if isinstance(location, int) else f"{location}: {message}"


@contextmanager
def translate_parse_errors(location: FileLocation) -> Iterator[None]:
    """Convert a missing field or a wrongly typed value into a `LabelFileError` at `location`."""
    try:
        yield
    except KeyError as error:
        raise LabelFileError(f"{error} is missing", location) from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise LabelFileError(f"a value has an unexpected type or format ({str(error)[:80]})", location) from None
